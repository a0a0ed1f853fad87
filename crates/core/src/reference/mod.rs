//! What every operator must compute, written to be obviously right.
//!
//! All arithmetic is f32 on dequantised values. The references take the matrix product as a closure, so that big
//! weights can stay on a device and use [`Lab::product`](crate::Lab::product); on the host, pass `&`[`product`].
//! Tokens are independent, so to check some rows of a large call, pass only those.

mod gemm;
mod moe;
mod quantize;

pub use gemm::{Product, gemm, product};
pub use moe::{Moe, activate, local_expert};
pub use quantize::{Quantized, quantize, round_trip};
