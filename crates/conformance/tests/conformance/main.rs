//! Every operator, on every kernel library of one device. The crate's documentation lists the settings.

mod gemm;
mod harness;
mod moe;
mod moe_exact;
mod operands;
mod ordering;
mod quantize;
mod support;
mod vectors;
