//! The tilehone command.
