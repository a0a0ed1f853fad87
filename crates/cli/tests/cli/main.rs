//! Runs the `tilehone` binary as its users do.

mod coverage;
mod frame;
mod shapes;
mod support;
mod tuner;
