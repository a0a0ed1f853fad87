//! Runs the `tilehone` binary as its users do.

mod aiter;
mod coverage;
mod frame;
mod hub;
mod released;
mod server_logs;
mod shapes;
mod support;
mod tables;
mod tuner;
