//! What one rank runs.

use std::fmt;

use tilehone_core::Problem;

/// From this token count up, the largest tuned row serves every larger count.
const TOP_ROW_TOKENS: usize = 8192;

/// The kinds of layer in a model, each once.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Model {
    /// Linear layers and experts, whatever their precision.
    pub layers: Vec<Layer>,
    /// The layers that never run on these operators, each with the reason.
    pub left_out: Vec<(&'static str, &'static str)>,
    /// Assumptions that the user should know of.
    pub notes: Vec<String>,
}

/// A linear layer or a set of experts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layer {
    /// Such as `attn.qkv_proj`, `shared.down_proj` or `experts`.
    pub name: &'static str,
    /// Its sizes on one rank.
    pub shape: Shape,
    /// Its problem at one token, or why tilehone does not run it.
    pub problem: Result<Problem, String>,
    /// Rows of input for each token in the batch.
    pub rows_per_token: usize,
}

impl Layer {
    /// The problems whose tuning covers every batch up to `max_tokens`: M at each power of two.
    pub fn problems(&self, max_tokens: usize) -> Vec<Problem> {
        let Ok(problem) = self.problem else { return Vec::new() };
        let most = max_tokens.saturating_mul(self.rows_per_token).min(TOP_ROW_TOKENS).max(max_tokens);
        std::iter::successors(Some(1_usize), |&m| m.checked_mul(2).filter(|_| m < most))
            .map(|m| problem.with_tokens(m))
            .collect()
    }
}

/// A layer's sizes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// A weight of `n` rows and `k` columns.
    Gemm {
        /// Outputs.
        n: usize,
        /// Inputs.
        k: usize,
    },
    /// Routed experts.
    Moe {
        /// The hidden size.
        model_dim: usize,
        /// An expert's width.
        inter_dim: usize,
        /// Local experts.
        expert: usize,
        /// Experts per token.
        topk: usize,
    },
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gemm { n, k } => write!(f, "N={n} K={k}"),
            Self::Moe { model_dim, inter_dim, expert, topk } => {
                write!(f, "model_dim={model_dim} inter_dim={inter_dim} expert={expert} topk={topk}")
            }
        }
    }
}
