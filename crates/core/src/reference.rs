//! What every operator must compute, written to be obviously right.
//!
//! All arithmetic is f32 on dequantised values. The references take the matrix product as a closure, so that big
//! weights can stay on a device and use [`Harness::product`](crate::Harness::product); on the host, pass `&`[`product`].
//! Tokens are independent, so to check some rows of a large call, pass only those.

pub use crate::op::gemm::reference::{Product, gate, gemm, product};
pub use crate::op::moe::reference::{Moe, activate, local_expert, silu_in_bf16};
pub use crate::op::quantize::reference::{Quantized, quantize, round_trip};
pub use crate::op::route::reference::{route, scores};
