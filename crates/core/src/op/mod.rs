//! The operators. Each has a problem, a spec and operands; the enums here let all other code carry any of them.

pub mod gemm;
pub mod moe;
pub mod operator;
pub mod quantize;
pub mod route;

use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Serialize};

use self::gemm::{GemmArgs, GemmProblem, GemmSpec};
use self::moe::{ExpertLayout, MoeArgs, MoeProblem, MoeSpec, Stages};
use self::operator::Operator;
use crate::{Error, Mem, MemMut, Result, Stream};

/// The key that the tuner, the lookup, `shapes` and `coverage` share. It dereferences to its [`Operator`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Problem {
    /// A GEMM.
    Gemm(GemmProblem),
    /// A fused MoE.
    Moe(MoeProblem),
}

impl Problem {
    /// The names of every operator's [`Operator::sizes`], in the order in which outputs have them.
    pub const SIZE_COLUMNS: [&str; 8] = ["M", "N", "K", "token", "model_dim", "inter_dim", "expert", "topk"];

    /// M, or the token count.
    pub const fn tokens(&self) -> usize {
        match self {
            Self::Gemm(gemm) => gemm.m,
            Self::Moe(moe) => moe.token,
        }
    }

    /// The same shape at another token count.
    #[must_use]
    pub const fn with_tokens(self, tokens: usize) -> Self {
        match self {
            Self::Gemm(gemm) => Self::Gemm(GemmProblem { m: tokens, ..gemm }),
            Self::Moe(moe) => Self::Moe(MoeProblem { token: tokens, ..moe }),
        }
    }

    /// The size in the column called `name`, if this operator has one.
    pub fn size(&self, name: &str) -> Option<usize> {
        self.sizes().into_iter().find(|(column, _)| *column == name).map(|(_, size)| size)
    }

    /// The call that this problem's rows are timed on. There is none if it needs packed experts, and `experts` is not
    /// their layout.
    pub fn timed_call(&self, experts: Option<ExpertLayout>) -> Option<Spec> {
        match *self {
            Self::Gemm(problem) => Some(Spec::Gemm(GemmSpec::timed(problem))),
            Self::Moe(problem) => {
                let layout = experts.filter(|layout| problem.runs_on(&layout.shape))?;
                Some(Spec::Moe(MoeSpec::timed(problem, layout)))
            }
        }
    }
}

impl Deref for Problem {
    type Target = dyn Operator;

    fn deref(&self) -> &Self::Target {
        match self {
            Self::Gemm(gemm) => gemm,
            Self::Moe(moe) => moe,
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// All that a plan depends on.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Spec {
    /// A GEMM call.
    Gemm(GemmSpec),
    /// A MoE call.
    Moe(MoeSpec),
}

impl Spec {
    /// The table key.
    pub const fn problem(&self) -> Problem {
        match self {
            Self::Gemm(spec) => Problem::Gemm(spec.problem),
            Self::Moe(spec) => Problem::Moe(spec.problem),
        }
    }

    /// Refuses what no kernel runs.
    pub fn validate(&self) -> Result<()> {
        match self {
            Self::Gemm(spec) => spec.validate(),
            Self::Moe(spec) => spec.validate(),
        }
    }
}

/// The operands of one run.
#[derive(Debug)]
pub enum Args<'a> {
    /// A GEMM's.
    Gemm(GemmArgs<'a>),
    /// A MoE's; the scales of its tokens if they arrive quantised, or their padding if it routes; and how much to run.
    Moe(MoeArgs<'a>, Option<Mem<'a>>, Stages),
}

impl<'a> Args<'a> {
    /// Where the result goes.
    pub fn out(&mut self) -> &mut MemMut<'a> {
        match self {
            Self::Gemm(args) => &mut args.out,
            Self::Moe(args, ..) => &mut args.out,
        }
    }

    /// The error of a plan that is given another operator's operands.
    pub fn mismatch(&self) -> Error {
        Error::Unsupported("the operands are not of the operator that was planned".into())
    }
}

/// A call that is ready to run, from any thread and on any stream.
pub trait Plan: Send + Sync {
    /// Scratch bytes that a run needs: at most 64 MB for a GEMM, and under 2 GB for a MoE at any token count.
    fn workspace_bytes(&self) -> usize;

    /// Checks the operands and enqueues the work. Never compiles, allocates on a GPU, waits or reads back.
    fn run(&self, stream: Stream, args: Args<'_>) -> Result<()>;
}
