//! Routing.

use tilehone_core::{Dtype, Result, RouteArgs, Router, Score, Stream};

use crate::Device;

/// How tokens choose their experts. Ties go to the lower index.
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct Routing(pub(super) Router);

impl Routing {
    /// `topk` of `experts`, from logits of `dtype`, with weights that are renormalised.
    pub const fn new(score: Score, experts: usize, topk: usize, dtype: Dtype) -> Self {
        Self(Router { score, dtype, ..Router::new(experts, topk) })
    }

    /// Adds an f32 bias to the scores in order to choose. The weights do not include it.
    pub const fn biased(self) -> Self {
        Self(Router { biased: true, ..self.0 })
    }

    /// Chooses among the best `topk_groups` of `groups`. One ranks by its best expert, or with a bias by its best two.
    pub const fn grouped(self, groups: usize, topk_groups: usize) -> Self {
        Self(Router { groups, topk_groups, ..self.0 })
    }

    /// Whether a token's weights are divided by their sum, and what they are then multiplied by.
    pub const fn weights(self, renormalize: bool, scale: f32) -> Self {
        Self(Router { renormalize, scale, ..self.0 })
    }
}

impl Device {
    /// Enqueues the routing of `tokens`. The first call for a routing may compile; it can still be captured in a graph.
    ///
    /// # Errors
    /// If the routing is impossible, or an operand's size or device is wrong.
    pub fn route(&self, stream: Stream, routing: &Routing, tokens: usize, args: RouteArgs<'_>) -> Result<()> {
        self.backend().route(stream, &Router { padded: args.padding.is_some(), ..routing.0 }, tokens, args)
    }
}
