//! Deals jobs to one worker process per device, and replaces the workers that candidates bring down.

mod process;

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use tilehone_core::{Error, Kernel, Problem, Result};

pub use self::process::Launcher;
use self::process::{Death, Process};
use crate::job::{Job, Outcome, Settings, Status, Trial};
use crate::plan::{in_parallel, planning_threads, without_tokens};
use crate::scheduler::{Report, Scheduler, WorkerInfo, batches};
use crate::search::Attempt;

/// The most jobs whose kernels are compiled before the first of them is timed.
const MAX_AHEAD: usize = 256;

/// After this many jobs in a row end workers with no candidate to blame, the others of their weights are not tried.
const MAX_COLLAPSES: usize = 2;

/// Worker processes on this machine. They end when it is dropped.
pub struct Pool {
    workers: Vec<Worker>,
}

impl Pool {
    /// Starts a worker per launcher, and goes on without those that fail, unless all do.
    pub fn start(launchers: &[Launcher]) -> Result<Self> {
        let (mut workers, mut errors) = (Vec::new(), Vec::new());
        for (launcher, started) in launchers.iter().zip(in_parallel(launchers, launchers.len(), Process::start)) {
            match started {
                Ok((process, device)) => {
                    workers.push(Worker { launcher: launcher.clone(), device, process: Some(process), lost: None });
                }
                Err(error) => errors.push(error),
            }
        }
        if workers.is_empty() {
            return Err(errors.pop().unwrap_or_else(|| Error::Unavailable("there is no device to tune on".into())));
        }
        errors.iter().for_each(|error| tracing::warn!("{error}; going on without it"));
        Ok(Self { workers })
    }
}

impl Scheduler for Pool {
    fn devices(&self) -> Vec<WorkerInfo> {
        self.workers.iter().map(|worker| worker.device.clone()).collect()
    }

    fn run(&mut self, jobs: Vec<Job>, settings: &Settings, report: &mut dyn FnMut(Report) -> Result<()>) -> Result<()> {
        let share = jobs.len().div_ceil(self.workers.len());
        let run = Run {
            settings,
            workers: self.workers.len(),
            batches: Mutex::new(batches(jobs, share).into()),
            strikes: Mutex::default(),
            stop: AtomicBool::new(false),
        };
        // A device that is lost hands its jobs back, perhaps after the others have run out of work.
        while !lock(&run.batches).is_empty() {
            if self.workers.iter().all(|worker| worker.lost.is_some()) {
                return Err(self.workers[0].lost.clone().expect("every worker is lost"));
            }
            let (sender, reports) = mpsc::channel();
            thread::scope(|scope| {
                for worker in self.workers.iter_mut().filter(|worker| worker.lost.is_none()) {
                    let (run, sender) = (&run, sender.clone());
                    scope.spawn(move || worker.work(run, &sender));
                }
                drop(sender);
                reports.iter().try_for_each(&mut *report).inspect_err(|_| run.stop.store(true, Ordering::Relaxed))
            })?;
        }
        Ok(())
    }
}

/// What the workers of one run share.
struct Run<'a> {
    settings: &'a Settings,
    workers: usize,
    batches: Mutex<VecDeque<Vec<Job>>>,
    /// The problems on which each kernel has ended a worker.
    strikes: Mutex<HashMap<Kernel, Vec<Problem>>>,
    stop: AtomicBool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Run<'_> {
    /// Kernels that have ended a worker on these weights, or on two others. Each try could cost a whole timeout.
    fn quarantined(&self, problem: &Problem) -> Vec<Trial> {
        let strikes = lock(&self.strikes);
        let barred = |on: &[Problem]| on.len() > 1 || without_tokens(&on[0]) == without_tokens(problem);
        let trial = |kernel: &Kernel, on| Trial::new(kernel.clone(), Status::Quarantined, format!("it failed on {on}"));
        strikes.iter().filter(|(_, on)| barred(on)).map(|(kernel, on)| trial(kernel, on[0])).collect()
    }
}

struct Worker {
    launcher: Launcher,
    device: WorkerInfo,
    process: Option<Process>,
    /// Why the device takes no more work.
    lost: Option<Error>,
}

impl Worker {
    fn work(&mut self, run: &Run<'_>, reports: &Sender<Report>) {
        loop {
            let Some(batch) = lock(&run.batches).pop_front() else { return };
            let mut ahead = batch[1..].to_vec();
            if run.workers == 1 {
                ahead.extend(lock(&run.batches).iter().flatten().take(MAX_AHEAD).cloned());
            }
            let mut collapses = 0;
            for (index, job) in batch.iter().enumerate() {
                let settled = if collapses < MAX_COLLAPSES {
                    let settled = self.settle(job, std::mem::take(&mut ahead), run, reports);
                    collapses = if self.process.is_none() { collapses + 1 } else { 0 };
                    settled
                } else {
                    Ok(self.failed(job, Vec::new(), "not tried, since the shapes before it ended every worker".into()))
                };
                match settled {
                    _ if run.stop.load(Ordering::Relaxed) => return,
                    Ok(outcome) => drop(reports.send(Report::Done(Box::new(outcome)))),
                    Err(error) => {
                        tracing::warn!("{error}");
                        lock(&run.batches).push_front(batch[index..].to_vec());
                        self.lost = Some(error);
                        return;
                    }
                }
            }
        }
    }

    fn failed(&self, job: &Job, trials: Vec<Trial>, why: String) -> Outcome {
        Outcome { trials, failure: Some(why), ..Outcome::empty(job.problem, self.device.info.clone()) }
    }

    /// Tries a job until it has an outcome. Each death bars a candidate or makes the next try careful, so it ends.
    fn settle(&mut self, job: &Job, ahead: Vec<Job>, run: &Run<'_>, reports: &Sender<Report>) -> Result<Outcome> {
        let first = Attempt::first(job.clone(), run.settings, ahead, (planning_threads() / run.workers).max(2));
        let mut attempt = Attempt { barred: run.quarantined(&job.problem), ..first };
        loop {
            let process = match &mut self.process {
                Some(process) => process,
                None => self.process.insert(Process::start(&self.launcher)?.0),
            };
            let compiled = |done, of| drop(reports.send(Report::Compiled(done, of)));
            let Death { suspect, status, detail } = match process.attempt(&attempt, &run.stop, &compiled) {
                Ok(outcome) => return Ok(outcome),
                Err(death) => death,
            };
            self.process = None;
            attempt.ahead.clear();
            let suspect = suspect.filter(|suspect| attempt.barred.iter().all(|trial| trial.kernel != *suspect));
            match suspect.filter(|_| !run.stop.load(Ordering::Relaxed)) {
                Some(kernel) => {
                    lock(&run.strikes).entry(kernel.clone()).or_default().push(job.problem);
                    attempt.barred.push(Trial::new(kernel, status, detail));
                    attempt.careful = false;
                }
                None if attempt.careful || run.stop.load(Ordering::Relaxed) => {
                    return Ok(self.failed(job, attempt.barred, detail));
                }
                None => {
                    tracing::warn!("{}: {detail}; trying its candidates one at a time", job.problem);
                    attempt.careful = true;
                }
            }
        }
    }
}
