//! Tunes one shape at a time on one device.

mod contest;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};

use serde::{Deserialize, Serialize};
use tilehone_core::{Backend, Candidate, Error, Kernel, Libtype, Problem, Result};

use self::contest::{Contest, Effort};
use crate::plan::{self, in_parallel, scatter};
use crate::testbed::Testbed;
use crate::{Job, Outcome, Plan, Settings, Spec, Status, Trial, weight_shape};

/// A libtype whose best estimate is this many times the best of all is timed only if the others fail.
const HOPELESS: f64 = 2.0;
/// Candidates for a fallback row.
const FALLBACK_CANDIDATES: usize = 6;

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

/// A device's tuner, which keeps its weights from one shape to the next.
pub(crate) struct Tuner<'a> {
    backend: &'a dyn Backend,
    testbed: Testbed<'a>,
    /// Kernels that were compiled ahead for a weight shape, with the error of any that did not compile.
    compiled: HashMap<(Problem, Kernel), Option<Error>>,
}

impl<'a> Tuner<'a> {
    pub fn new(backend: &'a dyn Backend) -> Self {
        Self { backend, testbed: Testbed::for_timing(backend), compiled: HashMap::new() }
    }

    /// An error means that the process is not to be trusted; a shape that merely fails has an outcome.
    pub fn tune(&mut self, attempt: &Attempt, watch: Watch<'_>) -> Result<Outcome> {
        let Attempt { job, settings, barred, .. } = attempt;
        let backend = self.backend;
        let mut outcome = Outcome::empty(job.problem, backend.info().clone());
        let incumbent = job.incumbents.iter().find(|incumbent| incumbent.target == backend.info().target);
        let (old, old_fallback) = incumbent.map_or((None, None), |old| (old.winner.clone(), old.fallback.clone()));
        let kept = old.clone().filter(|_| !job.challenge);
        let candidates = allowed(backend, &job.problem, settings);
        if kept.as_ref().is_some_and(|kept| outside(&candidates, kept.libtype).is_empty()) {
            return Ok(outcome);
        }

        watch(Activity::Running { suspect: None, expected_us: set_up_us(backend, &job.problem) });
        let spec = self.testbed.spec(&job.problem).inspect(|spec| self.compile_ahead(attempt, spec, watch));
        watch(Activity::Running { suspect: None, expected_us: set_up_us(backend, &job.problem) });
        let prepared = spec.and_then(|_| self.testbed.case(&job.problem));
        let case = match prepared.and_then(|mut case| case.prepare_reference().map(|()| case)) {
            Ok(case) => case,
            Err(error @ Error::Device(_)) => return Err(error),
            Err(error) => return Ok(Outcome { failure: Some(error.to_string()), ..outcome }),
        };

        let mut contest = Contest::new(backend, case, attempt, watch, &candidates);
        barred.iter().for_each(|trial| contest.bar(&trial.kernel, trial.status, &trial.detail));
        for Candidate { kernel, .. } in &candidates {
            if let Some(Some(error)) = self.compiled.get(&(weight_shape(&job.problem), kernel.clone())) {
                contest.bar(kernel, Status::CompileError, &error.to_string());
            }
        }
        let serving = if let Some(kept) = kept {
            Some(kept.libtype)
        } else {
            let default = || Plan::default(backend, &contest.spec()).ok().map(|(kernel, _)| kernel);
            let old = old.or_else(|| job.compare.then(default).flatten());
            outcome.winner = contest.pick(candidates.clone(), old, Effort::Full)?;
            outcome.winner.as_ref().map(|winner| winner.serving().libtype)
        };
        if let Some(serving) = serving.filter(|_| job.fallback) {
            let old = old_fallback.filter(|old| old.libtype != serving);
            outcome.fallback = contest.pick(outside(&candidates, serving), old, Effort::Fallback)?;
        }
        outcome.trials = contest.into_trials();
        // A kernel that is wrong may have written anywhere, so the next shape gets new weights.
        if outcome.trials.iter().any(|trial| trial.status == Status::Wrong) {
            self.testbed = Testbed::for_timing(backend);
        }
        outcome.failure = serving.is_none().then(|| no_winner(&outcome.trials));
        Ok(outcome)
    }

    /// Plans each kernel of this job and those ahead once per weight shape. Nothing is timed meanwhile.
    fn compile_ahead(&mut self, attempt: &Attempt, current: &Spec, watch: Watch<'_>) {
        if attempt.careful {
            return;
        }
        let (mut work, mut seen) = (Vec::new(), HashSet::new());
        for job in std::iter::once(&attempt.job).chain(&attempt.ahead) {
            let spec = match (job.problem, *current) {
                (Problem::Gemm(gemm), _) => Spec::Gemm(Spec::gemm(gemm)),
                (Problem::Moe(problem), Spec::Moe(spec)) if problem.expert_shape() == spec.layout.shape => {
                    Spec::Moe(tilehone_core::MoeSpec { problem, ..spec })
                }
                _ => continue,
            };
            for Candidate { kernel, .. } in likely(&allowed(self.backend, &job.problem, &attempt.settings), job) {
                let key = (weight_shape(&job.problem), kernel);
                let barred = attempt.barred.iter().any(|trial| trial.kernel == key.1);
                if !barred && !self.compiled.contains_key(&key) && seen.insert(key.clone()) {
                    work.push((key, spec));
                }
            }
        }
        scatter(&mut work, |((_, kernel), _)| kernel.clone());
        let done = AtomicUsize::new(0);
        let progress = |done| watch(Activity::Compiling { suspect: None, done, of: work.len() });
        progress(0);
        let errors = in_parallel(&work, attempt.threads, |((_, kernel), spec)| {
            let error = Plan::new(self.backend, spec, kernel).err().filter(|error| matches!(error, Error::Compile(_)));
            progress(done.fetch_add(1, Ordering::Relaxed) + 1);
            error
        });
        self.compiled.extend(work.into_iter().map(|(key, _)| key).zip(errors));
    }
}

fn allowed(backend: &dyn Backend, problem: &Problem, settings: &Settings) -> Vec<Candidate> {
    let mut candidates = plan::candidates(backend, problem);
    candidates.retain(|candidate| settings.libtypes.contains(&candidate.kernel.libtype));
    candidates
}

fn outside(candidates: &[Candidate], libtype: Libtype) -> Vec<Candidate> {
    candidates.iter().filter(|candidate| candidate.kernel.libtype != libtype).cloned().collect()
}

/// Splits candidates into those to time now, which include the first, and those to time if all of these fail.
fn next_tier(candidates: Vec<Candidate>, effort: Effort) -> (Vec<Candidate>, Vec<Candidate>) {
    let bar = candidates.first().map_or(0.0, |first| first.predicted_us * HOPELESS);
    let hopeful = candidates.iter().filter(|candidate| candidate.predicted_us <= bar);
    let libtypes: HashSet<Libtype> = hopeful.chain(candidates.first()).map(|hope| hope.kernel.libtype).collect();
    let mut places = if effort == Effort::Fallback { FALLBACK_CANDIDATES } else { usize::MAX };
    candidates.into_iter().partition(|candidate| {
        let taken = places > 0 && libtypes.contains(&candidate.kernel.libtype);
        places -= usize::from(taken);
        taken
    })
}

/// The candidates that a job times if the cost model has the winner's libtype right.
fn likely(candidates: &[Candidate], job: &Job) -> Vec<Candidate> {
    let mut likely = if job.challenge { next_tier(candidates.to_vec(), Effort::Full).0 } else { Vec::new() };
    if let Some(first) = candidates.first().filter(|_| job.fallback) {
        likely.extend(next_tier(outside(candidates, first.kernel.libtype), Effort::Fallback).0);
    }
    likely
}

/// A generous estimate of the time to make a problem's operands and its reference.
fn set_up_us(backend: &dyn Backend, problem: &Problem) -> f64 {
    let (weights, activations) = match problem {
        Problem::Gemm(gemm) => (gemm.n * gemm.k + (400 << 20), gemm.m * (gemm.k + gemm.n)),
        Problem::Moe(moe) => (moe.expert * moe.expert_shape().expert_bytes(), 4 * moe.token * moe.model_dim),
    };
    let bytes_per_us = if backend.place() == tilehone_core::Place::Host { 100.0 } else { 1000.0 };
    (weights + activations) as f64 / bytes_per_us
}

fn no_winner(trials: &[Trial]) -> String {
    match trials.iter().find(|trial| trial.status.is_failure()).or(trials.first()) {
        Some(Trial { kernel, detail, .. }) => format!("no candidate passed; {kernel}: {detail}"),
        None => "no available kernel runs it".into(),
    }
}
