//! Layers in every format, with batches, routing and the inputs of an all-to-all.
//!
//! The types at the crate's root describe FP8 linear layers and FP8 or MX experts, and cannot gain a field. These are
//! built by methods instead. They give the same [`GemmPlan`](crate::GemmPlan) and [`MoePlan`](crate::MoePlan), which
//! take the same operands.
//!
//! ```
#![doc = include_str!("../../examples/experts.rs")]
//! ```

mod experts;
mod format;
mod linear;
mod moe;
mod routing;

pub use experts::{Experts, PackedExperts};
pub use format::Format;
pub use linear::{FoldedLinear, Linear};
pub use moe::{Gating, Moe};
pub use routing::Routing;
pub use tilehone_core::{RouteArgs, Score};
