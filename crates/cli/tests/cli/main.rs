//! Runs the `tilehone` binary as its users do.

mod aiter;
mod coverage;
mod frame;
mod released;
mod shapes;
mod support;
mod tables;
mod tuner;
