//! The key of a table row.

use std::fmt;

use serde::{Deserialize, Serialize};
use tilehone_core::{self as general, Result};

use super::gemm::GemmProblem;
use super::moe::MoeProblem;

/// A key of either operator.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Problem {
    /// A block-scale GEMM.
    Gemm(GemmProblem),
    /// A fused MoE.
    Moe(MoeProblem),
}

impl Problem {
    /// M, or the token count.
    pub const fn tokens(&self) -> usize {
        self.general().tokens()
    }

    /// The same shape at another token count.
    #[must_use]
    pub const fn with_tokens(self, tokens: usize) -> Self {
        match self {
            Self::Gemm(gemm) => Self::Gemm(GemmProblem { m: tokens, ..gemm }),
            Self::Moe(moe) => Self::Moe(MoeProblem { token: tokens, ..moe }),
        }
    }

    /// Floating-point operations in one call.
    pub fn flops(&self) -> f64 {
        self.general().flops()
    }

    /// Refuses what no kernel runs.
    pub fn validate(&self) -> Result<()> {
        self.general().validate()
    }

    pub(super) const fn general(&self) -> general::Problem {
        match self {
            Self::Gemm(gemm) => general::Problem::Gemm(gemm.general()),
            Self::Moe(moe) => general::Problem::Moe(moe.general()),
        }
    }

    /// The released form of `problem`, if it has one that loses nothing.
    pub(super) fn of(problem: &general::Problem) -> Option<Self> {
        let released = match problem {
            general::Problem::Gemm(gemm) => {
                Self::Gemm(GemmProblem { m: gemm.m, n: gemm.n, k: gemm.k, layout: gemm.layout })
            }
            general::Problem::Moe(moe) => Self::Moe(MoeProblem::of(moe)?),
        };
        (released.general() == *problem).then_some(released)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.general().fmt(f)
    }
}
