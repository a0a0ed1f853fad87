//! What a tuning is asked for, and what it gives back. These types cross process and machine boundaries as JSON.

use std::fmt;

use serde::{Deserialize, Serialize};
use tilehone_core::{DeviceInfo, Error, Kernel, Libtype, Problem, Target};

use crate::timing::Gain;

/// What holds for every shape of a run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The libtypes to choose from.
    pub libtypes: Vec<Libtype>,
    /// The share of its time that an incumbent must lose to be replaced.
    pub min_improvement: f64,
    /// The largest `errRatio` of an eligible candidate, which must also keep the accuracy limits.
    pub max_err_ratio: Option<f64>,
    /// Untimed calls of each candidate.
    pub warmup: usize,
    /// Timed calls of each finalist, at least.
    pub iters: usize,
    /// Seconds that a step may overrun its estimate before its worker counts as hung.
    pub timeout_s: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            libtypes: Libtype::ALL.to_vec(),
            min_improvement: 0.03,
            max_err_ratio: None,
            warmup: 1,
            iters: 1,
            timeout_s: 120.0,
        }
    }
}

/// What serves a shape on one kind of device before the tuning.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Incumbent {
    /// The kind of device.
    pub target: Target,
    /// The kernel that a new winner must beat beyond noise.
    pub winner: Option<Kernel>,
    /// The same, for the fallback row.
    pub fallback: Option<Kernel>,
}

/// One shape to tune.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// The shape.
    pub problem: Problem,
    /// Whether to find the best kernel outside the winner's libtype too.
    pub fallback: bool,
    /// Whether an incumbent winner is challenged. If not, only the fallback row is looked for.
    pub challenge: bool,
    /// Whether, without an incumbent, the default kernel is treated as one.
    pub compare: bool,
    /// At most one for each kind of device.
    pub incumbents: Vec<Incumbent>,
}

impl Job {
    /// A shape that has no row yet.
    pub fn new(problem: Problem) -> Self {
        Self { problem, fallback: problem.is_routed(), challenge: true, compare: false, incumbents: Vec::new() }
    }
}

/// How a candidate fared.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    /// It is the shape's best kernel.
    Winner,
    /// It is the best outside the winner's libtype.
    Fallback,
    /// It was timed, and lost.
    Lost,
    /// The cost model gave its libtype no chance.
    Pruned,
    /// It ended workers on other shapes of this run.
    Quarantined,
    /// It does not serve this problem here.
    Unfit,
    /// It did not compile.
    CompileError,
    /// It needed more memory than there is.
    OutOfMemory,
    /// Its result broke the accuracy limits.
    Wrong,
    /// It faulted, or killed its worker.
    Fault,
    /// It did not finish in time.
    Hang,
}

impl Status {
    /// Whether the kernel or the machine is at fault, as opposed to the kernel being slow or not applying.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::CompileError | Self::OutOfMemory | Self::Wrong | Self::Fault | Self::Hang)
    }

    pub(crate) fn of(error: &Error) -> Self {
        match error {
            Error::Unsupported(_) | Error::Unavailable(_) => Self::Unfit,
            Error::Compile(_) => Self::CompileError,
            Error::OutOfMemory(_) => Self::OutOfMemory,
            _ => Self::Fault,
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Winner => "winner",
            Self::Fallback => "fallback",
            Self::Lost => "lost",
            Self::Pruned => "pruned",
            Self::Quarantined => "quarantined",
            Self::Unfit => "unfit",
            Self::CompileError => "compile_error",
            Self::OutOfMemory => "out_of_memory",
            Self::Wrong => "wrong",
            Self::Fault => "fault",
            Self::Hang => "hang",
        })
    }
}

/// The record of one candidate on one shape. Times are microseconds per call.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    /// The candidate.
    pub kernel: Kernel,
    /// How it fared.
    pub status: Status,
    /// The cost model's estimate.
    pub predicted_us: Option<f64>,
    /// Its time in the short race of all candidates.
    pub screened_us: Option<f64>,
    /// Its time among the finalists.
    pub final_us: Option<f64>,
    /// Its time under skewed routing.
    pub skewed_us: Option<f64>,
    /// What went wrong, if anything did.
    pub detail: String,
}

impl Trial {
    pub(crate) fn new(kernel: Kernel, status: Status, detail: impl Into<String>) -> Self {
        let detail = detail.into();
        Self { kernel, status, predicted_us: None, screened_us: None, final_us: None, skewed_us: None, detail }
    }
}

/// How far a result that keeps the limits is from the reference, over the sampled rows.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Deviation {
    /// The largest relative L2 error of a row.
    pub worst_row: f64,
    /// AITER's `errRatio`.
    pub err_ratio: f64,
    /// The cosine error.
    pub cosine: f64,
}

impl Deviation {
    pub(crate) fn max(self, other: Self) -> Self {
        Self {
            worst_row: self.worst_row.max(other.worst_row),
            err_ratio: self.err_ratio.max(other.err_ratio),
            cosine: self.cosine.max(other.cosine),
        }
    }
}

/// A kernel that was checked and timed: the makings of a row.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Choice {
    /// The kernel.
    pub kernel: Kernel,
    /// Microseconds for the whole operator.
    pub us: f64,
    /// Microseconds to the end of a MoE's first stage.
    pub us1: Option<f64>,
    /// Bytes that a timed call had to move.
    pub bytes: f64,
    /// Its distance from the reference.
    pub deviation: Deviation,
    /// AITER's `err1` and `err2`, if the operator has two stages.
    pub stage_errors: Option<[f64; 2]>,
}

/// An incumbent and a new winner, timed in turn.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Duel {
    /// The incumbent.
    pub old: Kernel,
    /// The times, or why the incumbent could not be timed.
    pub gain: Result<Gain, Status>,
    /// Whether the new winner is enough of an improvement.
    pub improved: bool,
}

/// The result of one contest.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pick {
    /// The best kernel.
    pub best: Choice,
    /// How it compares with the incumbent, if there is one.
    pub duel: Option<Duel>,
}

impl Pick {
    /// The kernel that serves from now on: the best, unless the incumbent held.
    pub fn serving(&self) -> &Kernel {
        self.duel.as_ref().filter(|duel| !duel.improved).map_or(&self.best.kernel, |duel| &duel.old)
    }
}

/// All that came of one [`Job`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// The shape.
    pub problem: Problem,
    /// The one device that all its candidates ran on.
    pub device: DeviceInfo,
    /// The winner, unless the job left it unchallenged or failed.
    pub winner: Option<Pick>,
    /// The best outside the serving kernel's libtype.
    pub fallback: Option<Pick>,
    /// Every candidate.
    pub trials: Vec<Trial>,
    /// Why the shape has no winner.
    pub failure: Option<String>,
}

impl Outcome {
    pub(crate) fn empty(problem: Problem, device: DeviceInfo) -> Self {
        Self { problem, device, winner: None, fallback: None, trials: Vec::new(), failure: None }
    }
}
