//! What a worker is asked to do, and what it says while it does so.

use serde::{Deserialize, Serialize};
use tilehone_core::Kernel;

use crate::job::{Job, Settings, Trial};

/// One try at a job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Attempt {
    pub job: Job,
    pub settings: Settings,
    /// Candidates that must not run, and why.
    pub barred: Vec<Trial>,
    /// Whether every candidate is planned and timed alone, since an earlier try died with no one to blame.
    pub careful: bool,
    /// Jobs to come, whose kernels are compiled now so that every core has work.
    pub ahead: Vec<Job>,
    /// Threads to compile on.
    pub threads: usize,
}

impl Attempt {
    pub fn first(job: Job, settings: &Settings, ahead: Vec<Job>, threads: usize) -> Self {
        Self { job, settings: settings.clone(), barred: Vec::new(), careful: false, ahead, threads }
    }
}

/// What a search is about to do.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Activity {
    /// Work of about this many microseconds, for which one candidate may be answerable.
    Running { suspect: Option<Kernel>, expected_us: f64 },
    /// Compiling, with `done` of `of` kernels finished.
    Compiling { suspect: Option<Kernel>, done: usize, of: usize },
}

/// Hears of each activity before it starts.
pub(crate) type Watch<'a> = &'a (dyn Fn(Activity) + Sync);
