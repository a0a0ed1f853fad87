//! What every operator's problem can say about itself.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::accuracy::Tolerance;
use crate::{Dtype, Error, Result, WeightFormat};

/// The longest axis. It keeps every index within 31 bits and every operand's size within 64.
pub(crate) const MAX_AXIS: usize = 1 << 24;

/// A problem of one operator. The tuner, the tables and the commands go by this, and not by which operator it is.
pub trait Operator: Display {
    /// The operator's name in outputs: `gemm`, `moe`.
    fn name(&self) -> &'static str;

    /// The kernels that a table row names, in the order in which they run.
    fn roles(&self) -> &'static [Role];

    /// The sizes under their columns' names, the token count first.
    fn sizes(&self) -> Vec<(&'static str, usize)>;

    /// The rest of the key in a few words, such as `w=mxfp4 a=mxfp8 silu bf16`. It may be empty.
    fn options(&self) -> String;

    /// The weights. Problems that agree on this can run on the same ones.
    fn weight_shape(&self) -> WeightShape;

    /// The columns in a row of the result, and their type in the call that the tuner times.
    fn output(&self) -> (usize, Dtype);

    /// Floating-point operations in one call.
    fn flops(&self) -> f64;

    /// How far a result may be from the reference.
    fn tolerance(&self) -> Tolerance;

    /// Refuses what no kernel runs.
    fn validate(&self) -> Result<()>;

    /// Whether tokens choose among experts, so that a call's time depends on its routing.
    fn is_routed(&self) -> bool {
        self.weight_shape().experts.is_some()
    }
}

/// The weights of a problem.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct WeightShape {
    /// How they are stored.
    pub format: WeightFormat,
    /// The rows of the first matrix that a token meets.
    pub n: usize,
    /// The columns of that matrix.
    pub k: usize,
    /// The experts, if there are any.
    pub experts: Option<usize>,
    /// Bytes of all the codes, roughly.
    pub bytes: usize,
}

/// The column that a kernel's name belongs in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Role {
    /// `kernelName`.
    Gemm,
    /// `kernelName1`.
    MoeStage1,
    /// `kernelName2`.
    MoeStage2,
}

impl Role {
    /// The name that `tilehone kernels` prints.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Gemm => "gemm",
            Self::MoeStage1 => "moe_stage1",
            Self::MoeStage2 => "moe_stage2",
        }
    }
}

pub(crate) fn check_axis(name: &str, size: usize, least: usize, most: usize) -> Result<()> {
    if (least..=most).contains(&size) {
        return Ok(());
    }
    Err(Error::Unsupported(format!("{name} is {size}, but must be from {least} to {most}")))
}

/// The error for an optional operand that a call and its plan disagree on.
pub(crate) fn presence(name: &'static str, given: bool) -> Error {
    Error::operand(name, if given { "was given, but the plan has none" } else { "is missing, but the plan has one" })
}
