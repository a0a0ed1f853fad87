//! Reads, checks, merges, looks up and writes tuning tables.
