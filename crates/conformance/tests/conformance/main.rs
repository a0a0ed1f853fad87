//! Every operator, on every kernel library of one device. The crate's documentation lists the settings.

mod expert_scales;
mod experts;
mod fp8_tokens;
mod gemm;
mod harness;
mod linear;
mod masked;
mod moe;
mod moe_exact;
mod operands;
mod ordering;
mod packing;
mod quantize;
mod support;
mod vectors;
