//! Turns a model's config or a server log into problems.
