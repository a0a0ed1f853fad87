//! Tunes one shape at a time on one device.

mod attempt;
mod contest;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};

use tilehone_core::{Backend, Candidate, Error, Kernel, Libtype, Problem, Result};

use self::attempt::Watch;
pub(crate) use self::attempt::{Activity, Attempt};
use self::contest::{Contest, Effort, next_tier};
use crate::job::{Job, Outcome, Settings, Status, Trial};
use crate::plan::{self, in_parallel, scatter, without_tokens};
use crate::testbed::Testbed;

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
        let spec = self.testbed.spec(&job.problem).inspect(|_| self.compile_ahead(attempt, watch));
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
            if let Some(Some(error)) = self.compiled.get(&(without_tokens(&job.problem), kernel.clone())) {
                contest.bar(kernel, Status::CompileError, &error.to_string());
            }
        }
        let serving = if let Some(kept) = kept {
            Some(kept.libtype)
        } else {
            let default = || plan::default_plan(backend, &contest.spec()).ok().map(|(kernel, _)| kernel);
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
    fn compile_ahead(&mut self, attempt: &Attempt, watch: Watch<'_>) {
        if attempt.careful {
            return;
        }
        let (mut work, mut seen) = (Vec::new(), HashSet::new());
        for job in std::iter::once(&attempt.job).chain(&attempt.ahead) {
            let Some(spec) = self.testbed.known_spec(&job.problem) else { continue };
            for Candidate { kernel, .. } in likely(&allowed(self.backend, &job.problem, &attempt.settings), job) {
                let key = (without_tokens(&job.problem), kernel);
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
            let error = self.backend.plan(spec, kernel).err().filter(|error| matches!(error, Error::Compile(_)));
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
    let shape = problem.weight_shape();
    // Weights with no experts come in copies, so that no timed call finds its own in the cache.
    let weights = shape.bytes + if problem.is_routed() { 0 } else { 400 << 20 };
    let activations = 2 * problem.tokens() * (shape.k + problem.output().0);
    let bytes_per_us = if backend.place() == tilehone_core::Place::Host { 100.0 } else { 1000.0 };
    (weights + activations) as f64 / bytes_per_us
}

fn no_winner(trials: &[Trial]) -> String {
    match trials.iter().find(|trial| trial.status.is_failure()).or(trials.first()) {
        Some(Trial { kernel, detail, .. }) => format!("no candidate passed; {kernel}: {detail}"),
        None => "no available kernel runs it".into(),
    }
}
