//! What runs a tuning's jobs, and the simplest such thing: the caller's own process.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilehone_core::{Backend, DeviceInfo, Libtype, Result};

use crate::job::{Job, Outcome, Settings};
use crate::plan::{group_by_weights, planning_threads};
use crate::search::{Attempt, Tuner};

/// A device that is ready to tune.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerInfo {
    /// What it is.
    pub info: DeviceInfo,
    /// The libtypes that it can run.
    pub libtypes: Vec<Libtype>,
}

impl WorkerInfo {
    pub(crate) fn of(backend: &dyn Backend) -> Self {
        Self { info: backend.info().clone(), libtypes: backend.libtypes() }
    }
}

/// News from a run.
#[derive(Debug)]
pub enum Report {
    /// This many of that many kernels are compiled.
    Compiled(usize, usize),
    /// A job is over.
    Done(Box<Outcome>),
}

/// Runs jobs on devices: this machine's, or a cluster's.
pub trait Scheduler {
    /// The devices.
    fn devices(&self) -> Vec<WorkerInfo>;

    /// Runs every job, reporting each as it ends. An error from `report` stops the run.
    fn run(&mut self, jobs: Vec<Job>, settings: &Settings, report: &mut dyn FnMut(Report) -> Result<()>) -> Result<()>;
}

/// Groups jobs that share their weights, in batches of up to `most`.
pub(crate) fn batches(jobs: Vec<Job>, most: usize) -> Vec<Vec<Job>> {
    let groups = group_by_weights(jobs, |job| job.problem);
    groups.iter().flat_map(|group| group.chunks(most.max(1)).map(<[Job]>::to_vec)).collect()
}

/// One device in this process. A candidate that faults ends the run, and one that hangs is waited for.
pub struct InProcess(pub Arc<dyn Backend>);

impl Scheduler for InProcess {
    fn devices(&self) -> Vec<WorkerInfo> {
        vec![WorkerInfo::of(&*self.0)]
    }

    fn run(&mut self, jobs: Vec<Job>, settings: &Settings, report: &mut dyn FnMut(Report) -> Result<()>) -> Result<()> {
        let mut tuner = Tuner::new(&*self.0);
        for batch in batches(jobs, usize::MAX) {
            let mut ahead = batch[1..].to_vec();
            for job in batch {
                let attempt = Attempt::first(job, settings, std::mem::take(&mut ahead), planning_threads());
                report(Report::Done(Box::new(tuner.tune(&attempt, &|_| {})?)))?;
            }
        }
        Ok(())
    }
}
