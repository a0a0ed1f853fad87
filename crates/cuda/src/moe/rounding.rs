//! The roundings of an engine's own FP8 experts, which ours can follow.

use tilehone_core::{MoeProblem, MoeSpec};

use crate::runtime::Source;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Rounding {
    /// The reference's.
    #[default]
    Plain,
    /// See [`MoeSpec::ue8m0`].
    Vllm,
    /// See [`MoeSpec::as_sglang`].
    Sglang,
}

impl Rounding {
    pub fn of(spec: &MoeSpec) -> Self {
        match (spec.ue8m0, spec.as_sglang && MoeSpec::allows_ue8m0(&spec.problem)) {
            (true, _) => Self::Vllm,
            (false, true) => Self::Sglang,
            (false, false) => Self::Plain,
        }
    }

    /// Those that a call of `problem` may have.
    pub fn all(problem: &MoeProblem) -> &'static [Self] {
        if MoeSpec::allows_ue8m0(problem) { &[Self::Plain, Self::Vllm, Self::Sglang] } else { &[Self::Plain] }
    }

    /// Defines its macros of `tokens.cuh` and `totals.cuh`.
    pub fn define(self, source: Source) -> Source {
        source.define("UE8M0", self == Self::Vllm).define("AS_SGLANG", self == Self::Sglang)
    }
}
