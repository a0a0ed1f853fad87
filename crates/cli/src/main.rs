//! The tilehone command.

fn main() {}
