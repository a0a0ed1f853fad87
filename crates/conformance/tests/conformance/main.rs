//! Every operator, on every kernel library of one device. The crate's documentation lists the settings.

mod expert_scales;
mod experts;
mod few_tokens;
mod fp8_tokens;
mod gemm;
mod harness;
mod linear;
mod many_tokens;
mod masked;
mod moe;
mod moe_exact;
mod operands;
mod ordering;
mod packing;
mod quantize;
mod route;
mod support;
mod vectors;
