//! From a problem to the best kernel that can run it here.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};

use tilehone_core::{Backend, Error, ExpertFilter, Kernel, MoeProblem, MoeSpec, Plan, Problem, Result, Spec, Target};
use tilehone_tables::{Key, Lookup, Recorder, Step, Tables, needs_row};

use crate::plan::{Choice, Dispatched};
use crate::settings::Settings;
use crate::stats::Counters;

/// Plans one call on a given kernel.
type Planner<'a> = &'a dyn Fn(&Kernel) -> Result<Box<dyn Plan>>;

/// What dispatch needs to know of a call.
pub(crate) struct Call<'a> {
    pub problem: Problem,
    /// Whether having no tuned row is no miss, even if the problem [`needs_row`].
    pub is_optional: bool,
    /// See [`Catalog::slow_path`](tilehone_core::Catalog::slow_path).
    pub slow_path: Option<&'static str>,
    /// See [`Catalog::suits`](tilehone_core::Catalog::suits).
    pub suits: &'a dyn Fn(&Kernel) -> bool,
    pub plan: Planner<'a>,
    /// See [`local_tokens`].
    pub local_tokens: Option<usize>,
    /// See [`local_part`].
    pub local_part: Option<Problem>,
}

/// Under expert parallelism, the token count that would give this rank's experts as many rows if every slot were local.
/// Rows are tuned that way, so this count chooses the kernel.
pub(crate) fn local_tokens(spec: &Spec) -> Option<usize> {
    let Spec::Moe(moe) = spec else { return None };
    let (ExpertFilter::Mask(all) | ExpertFilter::Map(all)) = moe.filter else { return None };
    Some((moe.problem.token * moe.problem.expert).div_ceil(all)).filter(|&local| local < moe.problem.token)
}

/// Where even one token would give this rank too many slots, the token with fewer of them that the cost model is shown.
pub(crate) fn local_part(spec: &Spec) -> Option<Problem> {
    let Spec::Moe(MoeSpec { problem, filter: ExpertFilter::Mask(all) | ExpertFilter::Map(all), .. }) = *spec else {
        return None;
    };
    let topk = (problem.token * problem.topk * problem.expert).div_ceil(all);
    (1..problem.topk).contains(&topk).then_some(Problem::Moe(MoeProblem { token: 1, topk, ..problem }))
}

pub(crate) struct Dispatcher {
    settings: Settings,
    recorder: Option<Recorder>,
    counters: Arc<Counters>,
    /// The same counts, for the calls whose rows are optional.
    optional_counters: Arc<Counters>,
    reported: Seen<(Problem, Step)>,
    /// The problems, at the token counts to tune, whose misses have had a warning.
    missed: Seen<Problem>,
    /// The shapes whose slow path has had a warning.
    slow: Seen<Problem>,
    unfit: Seen<Kernel>,
}

impl Dispatcher {
    pub(crate) fn new(settings: Settings) -> Self {
        let counters = Counters::default();
        Self {
            recorder: settings.record.clone().map(Recorder::new),
            settings,
            optional_counters: Arc::new(counters.for_optional_rows()),
            counters: Arc::new(counters),
            reported: Seen::new(),
            missed: Seen::new(),
            slow: Seen::new(),
            unfit: Seen::new(),
        }
    }

    fn tables(&self) -> &Tables {
        self.settings.tables.general()
    }

    pub(crate) fn counters(&self) -> &Counters {
        &self.counters
    }

    pub(crate) fn plan(&self, backend: &dyn Backend, call: &Call<'_>) -> Result<Dispatched> {
        let Call { ref problem, suits, plan: planner, .. } = *call;
        let target = &backend.info().target;
        let mut search = Search { backend, planner, refusals: Vec::new(), outcome: None };
        let tables = self.tables();
        let is_available = |kernel: &Kernel| backend.available(kernel.libtype).is_ok();
        let usable = |kernel: &Kernel| is_available(kernel) && self.fits(backend, problem, kernel);
        let has_row = |problem: &Problem| tables.lookup(target, problem, usable).step.is_tuned();
        let local = call.local_tokens.map(|tokens| problem.with_tokens(tokens));
        let sought = local.filter(|local| has_row(local) || !has_row(problem)).unwrap_or(*problem);

        // A row that would be slow on this form of the call gives way to another tuned one, but to nothing less.
        let choosy = tables.lookup(target, &sought, |kernel| suits(kernel) && is_available(kernel)).step.is_tuned();
        let mut found = tables.lookup(target, &sought, |kernel| {
            (!choosy || suits(kernel)) && self.fits(backend, problem, kernel) && search.settles_on(kernel)
        });
        let kernel = match found.row {
            Some(row) => row.kernel.clone(),
            None => {
                let modelled = call.local_part.or(local).unwrap_or(sought);
                let mut candidates = backend.catalog().candidates(target, &modelled).into_iter();
                let first = candidates.find(|candidate| search.settles_on(&candidate.kernel));
                first.ok_or_else(|| search.failure(problem))?.kernel
            }
        };
        let plan = search.outcome.take().expect("the search settled on `kernel`")?;
        let (origin, fallback) = found.row.map_or((None, false), |row| (Some(row.origin.clone()), row.fallback));
        if sought != *problem {
            // Hits and misses go by the call's own key, which is the one that `coverage` checks.
            found = tables.lookup(target, problem, |kernel| usable(kernel) && !search.has_refused(kernel));
        }
        let mut choice = Choice { step: found.step, kernel, origin, fallback };
        if problem.tokens() == 0 {
            return Ok(Dispatched { plan, choice, counters: None });
        }

        let reason = || self.reason(target, problem, &found, &search.refusals);
        let is_optional = call.is_optional || !needs_row(problem);
        let is_only_slow = call.slow_path.is_some() && choice.step.is_tuned();
        if !is_only_slow && self.reported.is_new((*problem, choice.step)) {
            self.report(target, problem, &choice, &reason);
        }
        if self.settings.strict && !choice.step.is_tuned() && !is_optional {
            return Err(Error::Untuned(format!(
                "TILEHONE_STRICT is set, and {problem} is not tuned on {target} (lookup step: {}){}; \
                 run with TILEHONE_RECORD=DIR, and then `tilehone tune -i DIR`",
                choice.step,
                reason()
            )));
        }
        // No tuning would mend a slow path, so strict mode lets it pass and it is not recorded.
        if let Some(why) = call.slow_path {
            choice.step = choice.step.max(Step::Nearest);
            if self.slow.is_new(problem.with_tokens(0)) {
                tracing::warn!("{problem} takes a slower path than rows are tuned on, and counts as untuned: {why}");
            }
        }
        let counters = if is_optional { &self.optional_counters } else { &self.counters };
        Ok(Dispatched { plan, choice, counters: Some(Arc::clone(counters)) })
    }

    /// A table may name a kernel that this version lacks, or one that was never valid for its row.
    fn fits(&self, backend: &dyn Backend, problem: &Problem, kernel: &Kernel) -> bool {
        let Err(error) = backend.catalog().fits(&backend.info().target, problem, kernel) else { return true };
        if self.unfit.is_new(kernel.clone()) {
            tracing::warn!("a row for {problem} is skipped: {error}; `tilehone check` finds such rows");
        }
        false
    }

    /// Why no better row served, as a clause that starts with `; `.
    fn reason(&self, target: &Target, problem: &Problem, found: &Lookup<'_>, refusals: &[(Kernel, Error)]) -> String {
        match found.passed_over.first() {
            Some(row) => {
                let refusal = refusals.iter().find(|(kernel, _)| *kernel == row.kernel);
                let why = refusal.map_or_else(|| "it does not suit it".into(), |(_, error)| error.to_string());
                format!("; {} ({}) cannot run this call: {}", row.kernel, row.origin, why.replace('\n', " "))
            }
            None if found.step.is_tuned() => String::new(),
            None => self.tables().nearest(target, problem).map_or_else(String::new, |near| format!("; {near}")),
        }
    }

    /// Logs a choice, in the lines that [`crate::log`] describes, and records a miss.
    fn report(&self, target: &Target, problem: &Problem, choice: &Choice, reason: &dyn Fn() -> String) {
        let key = Key::from(problem);
        let line = || {
            let cells: String = key.cells().map(|(column, cell)| format!(" {column}={cell}")).collect();
            let (Target { gfx, cu_num }, Choice { step, kernel, .. }) = (target, choice);
            format!("step={step} gfx={gfx} cu_num={cu_num} family={}{cells} kernel={kernel}", key.family())
        };
        // A row serves the token counts from half of its own, so one at the next power of two serves the whole range.
        let tune_at = problem.tokens().next_power_of_two();
        if choice.step.is_tuned() {
            tracing::info!("tuned {}", line());
        } else if needs_row(problem) && self.missed.is_new(problem.with_tokens(tune_at)) {
            tracing::warn!("untuned {} tune_at={tune_at}", line());
            if let Some(recorder) = &self.recorder
                && let Err(error) = recorder.record(self.tables(), target, problem)
            {
                tracing::error!("TILEHONE_RECORD: {error}");
            }
        }
        tracing::debug!("{problem} runs on {} (lookup step: {}){}", choice.kernel, choice.step, reason());
    }
}

/// Tries kernels in turn, until one plans or fails in a way that another would not mend.
struct Search<'a> {
    backend: &'a dyn Backend,
    planner: Planner<'a>,
    refusals: Vec<(Kernel, Error)>,
    outcome: Option<Result<Box<dyn Plan>>>,
}

impl Search<'_> {
    fn settles_on(&mut self, kernel: &Kernel) -> bool {
        if self.has_refused(kernel) {
            return false;
        }
        match self.backend.available(kernel.libtype).and_then(|()| (self.planner)(kernel)) {
            Err(error @ (Error::Unsupported(_) | Error::Unavailable(_))) => self.refusals.push((kernel.clone(), error)),
            outcome => self.outcome = Some(outcome),
        }
        self.outcome.is_some()
    }

    fn has_refused(&self, kernel: &Kernel) -> bool {
        self.refusals.iter().any(|(refused, _)| refused == kernel)
    }

    /// Gives each libtype's first reason.
    fn failure(&self, problem: &Problem) -> Error {
        let mut libtypes = HashSet::new();
        let firsts = self.refusals.iter().filter(|(kernel, _)| libtypes.insert(kernel.libtype));
        let reasons: String = firsts.map(|(kernel, error)| format!("\n  {}: {error}", kernel.libtype)).collect();
        let message = format!("no kernel can run {problem} on {}{reasons}", self.backend.info().target);
        if self.refusals.iter().any(|(_, error)| matches!(error, Error::Unavailable(_))) {
            Error::Unavailable(message)
        } else {
            Error::Unsupported(message)
        }
    }
}

struct Seen<T>(Mutex<HashSet<T>>);

impl<T: Hash + Eq> Seen<T> {
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn is_new(&self, item: T) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(item)
    }
}

#[cfg(test)]
mod tests;
