//! Runs the `tilehone` binary as its users do.

mod frame;
mod support;
