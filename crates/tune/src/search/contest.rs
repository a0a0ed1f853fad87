//! The races that choose among one shape's candidates.
//!
//! Each candidate runs once alone, so that a fault has an owner. A short race then drops the slow. The best few and the
//! default are checked against the reference, and those that pass meet in a longer race.

use std::collections::HashSet;

use tilehone_core::{Backend, Candidate, Error, Kernel, Libtype, Place, Plan, Result, Spec, Stream};

use super::attempt::{Activity, Attempt, Watch};
use crate::job::{Choice, Deviation, Duel, Pick, Status, Trial};
use crate::plan::in_parallel;
use crate::testbed::{Case, Load};
use crate::timing::{Gain, Pace, Purpose, Samples};

/// A libtype whose best estimate is this many times the best of all is timed only if the others fail.
const HOPELESS: f64 = 2.0;
/// Candidates for a fallback row.
const FALLBACK_CANDIDATES: usize = 6;
/// The share of the default's time that a challenger must save.
const MIN_GAIN_OVER_DEFAULT: f64 = 0.01;
/// A challenger whose speed under skewed routing is less than this share of the holder's does not win.
const MIN_SKEWED_SPEEDUP: f64 = 0.97;
/// Candidates that are screened again where one round was all that the time allowed.
const SEMIFINALISTS: usize = 8;

/// How much time a contest deserves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    Full,
    /// The row serves only where the winner's libtype is missing, and its kernels may be many times slower.
    Fallback,
}

/// Splits candidates into those to time now, which include the first, and those to time if all of these fail.
pub(super) fn next_tier(candidates: Vec<Candidate>, effort: Effort) -> (Vec<Candidate>, Vec<Candidate>) {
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

struct Entrant {
    trial: Trial,
    plan: Option<Box<dyn Plan>>,
    /// Whether it is out of the running.
    out: bool,
    /// Set once it has passed the check.
    deviation: Option<Deviation>,
}

impl Entrant {
    fn new(kernel: Kernel, predicted_us: Option<f64>) -> Self {
        let predicted_us = predicted_us.filter(|us| us.is_finite());
        let trial = Trial { predicted_us, ..Trial::new(kernel, Status::Pruned, "") };
        Self { trial, plan: None, out: false, deviation: None }
    }

    fn estimate_us(&self) -> f64 {
        self.trial.final_us.or(self.trial.screened_us).or(self.trial.predicted_us).unwrap_or(100.0)
    }

    fn fail(&mut self, status: Status, detail: impl Into<String>) {
        (self.out, self.trial.status, self.trial.detail) = (true, status, detail.into());
    }

    fn plan(&self) -> &dyn Plan {
        self.plan.as_deref().expect("only entrants that planned are run")
    }
}

/// One shape's candidates, which its methods name by their place in `entrants`.
pub(super) struct Contest<'a> {
    backend: &'a dyn Backend,
    case: Case<'a>,
    attempt: &'a Attempt,
    watch: Watch<'a>,
    entrants: Vec<Entrant>,
}

impl<'a> Contest<'a> {
    pub fn new(
        backend: &'a dyn Backend,
        case: Case<'a>,
        attempt: &'a Attempt,
        watch: Watch<'a>,
        candidates: &[Candidate],
    ) -> Self {
        let entrant = |candidate: &Candidate| Entrant::new(candidate.kernel.clone(), Some(candidate.predicted_us));
        Self { backend, case, attempt, watch, entrants: candidates.iter().map(entrant).collect() }
    }

    pub fn spec(&self) -> Spec {
        self.case.spec()
    }

    /// Keeps a kernel from running.
    pub fn bar(&mut self, kernel: &Kernel, status: Status, detail: &str) {
        let index = self.index(kernel);
        self.entrants[index].fail(status, detail);
    }

    pub fn into_trials(self) -> Vec<Trial> {
        let is_candidate = |trial: &Trial| trial.predicted_us.is_some() || trial.status != Status::Quarantined;
        self.entrants.into_iter().map(|entrant| entrant.trial).filter(is_candidate).collect()
    }

    /// Finds the best of `candidates`, whose first is the default, and times it against the incumbent.
    pub fn pick(
        &mut self,
        mut candidates: Vec<Candidate>,
        old: Option<Kernel>,
        effort: Effort,
    ) -> Result<Option<Pick>> {
        while !candidates.is_empty() {
            let (tier, rest) = next_tier(candidates, effort);
            let tier: Vec<usize> = tier.iter().map(|candidate| self.index(&candidate.kernel)).collect();
            if let Some((winner, best)) = self.decide(&tier, effort)? {
                let duel = old.map(|old| self.duel(old, winner)).transpose()?;
                self.entrants[winner].trial.status =
                    if effort == Effort::Full { Status::Winner } else { Status::Fallback };
                return Ok(Some(Pick { best, duel }));
            }
            candidates = rest;
        }
        Ok(None)
    }

    fn decide(&mut self, tier: &[usize], effort: Effort) -> Result<Option<(usize, Choice)>> {
        let field = self.enter(tier)?;
        self.screen(&field)?;
        let finalists = self.finalists(&field, effort)?;
        if finalists.is_empty() {
            return Ok(None);
        }
        let contested = effort == Effort::Full && finalists.len() > 1;
        let mut pace = self.pace(if contested { Purpose::Final } else { Purpose::Glance }, &finalists);
        pace.rounds = pace.rounds.max(self.attempt.settings.iters.div_ceil(pace.calls));
        let times = self.race(&finalists, pace, Load::Even)?;
        for (&index, samples) in finalists.iter().zip(&times) {
            self.entrants[index].trial.final_us = Some(samples.median());
        }

        let holder = finalists[0];
        let beats_holder =
            |&(_, samples): &(&usize, &Samples)| Gain::new(&times[0], samples).saves(MIN_GAIN_OVER_DEFAULT);
        let mut challengers: Vec<usize> = finalists.iter().zip(&times).filter(beats_holder).map(|(&i, _)| i).collect();
        self.sort(&mut challengers);
        let winner = self.first_to_hold(holder, &challengers)?.unwrap_or(holder);

        let us = self.entrants[winner].estimate_us();
        let us1 = if self.attempt.job.problem.roles().len() > 1 {
            Some(self.race(&[winner], Pace { rounds: 3, ..pace }, Load::FirstStage)?[0].median().min(us))
        } else {
            None
        };
        self.announce(winner, 2);
        let Entrant { trial, deviation, .. } = &self.entrants[winner];
        let (kernel, deviation) = (trial.kernel.clone(), deviation.unwrap_or_default());
        let stage_errors = self.case.stage_errors(&kernel)?;
        Ok(Some((winner, Choice { kernel, us, us1, bytes: self.case.bytes(pace), deviation, stage_errors })))
    }

    /// Plans the entrants and runs each alone. Returns those that are still in the running.
    fn enter(&mut self, indices: &[usize]) -> Result<Vec<usize>> {
        let is_new = |&index: &usize| !self.entrants[index].out && self.entrants[index].plan.is_none();
        let new: Vec<usize> = indices.iter().copied().filter(is_new).collect();
        let kernels: Vec<&Kernel> = new.iter().map(|&index| &self.entrants[index].trial.kernel).collect();
        let (backend, spec, watch, careful) = (self.backend, self.spec(), self.watch, self.attempt.careful);
        let plans = in_parallel(&kernels, if careful { 1 } else { self.attempt.threads }, |&kernel| {
            watch(Activity::Compiling { suspect: careful.then(|| kernel.clone()), done: 0, of: 0 });
            backend.plan(&spec, kernel)
        });
        let calls = self.attempt.settings.warmup.max(1);
        for (index, plan) in new.into_iter().zip(plans) {
            self.announce(index, calls);
            let ran = plan.and_then(|plan| self.case.run(&*plan, calls).map(|()| plan));
            let entrant = &mut self.entrants[index];
            match ran {
                Ok(plan) => (entrant.plan, entrant.trial.status) = (Some(plan), Status::Lost),
                // A launch that was only refused leaves the device usable, and needs no new worker.
                Err(error @ Error::Device(_)) if backend.synchronize(Stream::DEFAULT).is_err() => return Err(error),
                Err(error) => entrant.fail(Status::of(&error), error.to_string()),
            }
        }
        Ok(indices.iter().copied().filter(|&index| !self.entrants[index].out).collect())
    }

    /// Times each libtype in a heat of its own, so that a slow one does not set the pace.
    fn screen(&mut self, field: &[usize]) -> Result<()> {
        let libtype = |index: usize| self.entrants[index].trial.kernel.libtype;
        let mut new: Vec<usize> =
            field.iter().copied().filter(|&i| self.entrants[i].trial.screened_us.is_none()).collect();
        new.sort_by_key(|&index| libtype(index));
        let heats: Vec<Vec<usize>> = new.chunk_by(|&a, &b| libtype(a) == libtype(b)).map(<[_]>::to_vec).collect();
        for mut heat in heats {
            let pace = self.pace(Purpose::Screen, &heat);
            self.heat(&heat, pace)?;
            if pace.rounds == 1 && heat.len() > SEMIFINALISTS {
                self.sort(&mut heat);
                self.heat(&heat[..SEMIFINALISTS], Pace { rounds: 2, ..pace })?;
            }
        }
        Ok(())
    }

    fn heat(&mut self, heat: &[usize], pace: Pace) -> Result<()> {
        for (&index, samples) in heat.iter().zip(self.race(heat, pace, Load::Even)?) {
            self.entrants[index].trial.screened_us = Some(samples.median());
        }
        Ok(())
    }

    /// The first of the field that is correct, which holds the row unless beaten, and then the fastest correct ones.
    fn finalists(&mut self, field: &[usize], effort: Effort) -> Result<Vec<usize>> {
        let mut finalists = Vec::new();
        let mut by_speed = field.to_vec();
        self.sort(&mut by_speed);
        for &index in field.first().into_iter().chain(&by_speed) {
            if self.passes(index)? {
                finalists.push(index);
                break;
            }
        }
        let mut places = if effort == Effort::Full { 4 } else { 2 };
        let margin = if self.backend.place() == Place::Host { 1.6 } else { 1.15 };
        let mut bar_us = f64::INFINITY;
        for index in by_speed {
            let us = self.entrants[index].estimate_us();
            if places == 0 || us > bar_us {
                break;
            }
            if self.passes(index)? {
                (places, bar_us) = (places - 1, bar_us.min(us * margin));
                finalists.extend((finalists[0] != index).then_some(index));
            }
        }
        Ok(finalists)
    }

    /// Checks an entrant against the reference, once.
    fn passes(&mut self, index: usize) -> Result<bool> {
        if !self.entrants[index].out && self.entrants[index].deviation.is_none() {
            self.announce(index, 2);
            let entrant = &mut self.entrants[index];
            match (self.case.check(entrant.plan())?, self.attempt.settings.max_err_ratio) {
                (Ok(Deviation { err_ratio, .. }), Some(limit)) if err_ratio > limit => {
                    entrant.fail(Status::Wrong, format!("errRatio is {err_ratio:.4}, over the {limit} asked for"));
                }
                (Ok(deviation), _) => entrant.deviation = Some(deviation),
                (Err(why), _) => entrant.fail(Status::Wrong, why),
            }
        }
        Ok(!self.entrants[index].out)
    }

    /// The first challenger that skewed routing does not make slower than the holder.
    fn first_to_hold(&mut self, holder: usize, challengers: &[usize]) -> Result<Option<usize>> {
        if !self.attempt.job.problem.is_routed() || challengers.is_empty() {
            return Ok(challengers.first().copied());
        }
        let field = [&[holder], challengers].concat();
        let times = self.race(&field, self.pace(Purpose::Glance, &field), Load::Skewed)?;
        for (&index, samples) in field.iter().zip(&times) {
            self.entrants[index].trial.skewed_us = Some(samples.median());
        }
        let holds = |samples| Gain::new(&times[0], samples).speedup >= MIN_SKEWED_SPEEDUP;
        Ok(challengers.iter().zip(&times[1..]).find(|(_, samples)| holds(samples)).map(|(&index, _)| index))
    }

    /// Times the incumbent and the winner afresh, since the times that chose the winner flatter it.
    fn duel(&mut self, old: Kernel, winner: usize) -> Result<Duel> {
        let holder = self.index(&old);
        if holder == winner {
            return Ok(Duel { old, gain: Ok(Gain::none(self.entrants[winner].estimate_us())), improved: false });
        }
        let field = self.enter(&[holder])?;
        if field.is_empty() || !self.passes(holder)? {
            // A kernel that is only unavailable here may be the best one elsewhere.
            let improved = self.backend.available(old.libtype).is_ok();
            return Ok(Duel { old, gain: Err(self.entrants[holder].trial.status), improved });
        }
        self.screen(&field)?;
        let pair = [holder, winner];
        let mut pace = self.pace(Purpose::Duel, &pair);
        pace.rounds = pace.rounds.max(self.attempt.settings.iters.div_ceil(pace.calls));
        let times = self.race(&pair, pace, Load::Even)?;
        let gain = Gain::new(&times[0], &times[1]);
        let improved =
            gain.saves(self.attempt.settings.min_improvement) && self.first_to_hold(holder, &[winner])?.is_some();
        Ok(Duel { old, gain: Ok(gain), improved })
    }

    fn race(&mut self, field: &[usize], pace: Pace, load: Load) -> Result<Vec<Samples>> {
        let mut times = Vec::new();
        for heat in field.chunks(if self.attempt.careful { 1 } else { field.len() }) {
            let suspect = (heat.len() == 1).then(|| self.entrants[heat[0]].trial.kernel.clone());
            (self.watch)(Activity::Running { suspect, expected_us: pace.duration_us(&self.estimates_us(heat)) });
            let plans: Vec<&dyn Plan> = heat.iter().map(|&index| self.entrants[index].plan()).collect();
            times.extend(self.case.race(&plans, pace, load)?);
        }
        Ok(times)
    }

    fn announce(&self, index: usize, calls: usize) {
        let entrant = &self.entrants[index];
        let expected_us = entrant.estimate_us() * calls as f64;
        (self.watch)(Activity::Running { suspect: Some(entrant.trial.kernel.clone()), expected_us });
    }

    fn pace(&self, purpose: Purpose, field: &[usize]) -> Pace {
        Pace::new(purpose, self.backend.place(), &self.attempt.job.problem, &self.estimates_us(field))
    }

    fn estimates_us(&self, field: &[usize]) -> Vec<f64> {
        field.iter().map(|&index| self.entrants[index].estimate_us()).collect()
    }

    fn sort(&self, field: &mut [usize]) {
        field.sort_by(|&a, &b| self.entrants[a].estimate_us().total_cmp(&self.entrants[b].estimate_us()));
    }

    /// A kernel's place among the entrants, which it joins if the cost model did not propose it.
    fn index(&mut self, kernel: &Kernel) -> usize {
        self.entrants.iter().position(|entrant| entrant.trial.kernel == *kernel).unwrap_or_else(|| {
            self.entrants.push(Entrant::new(kernel.clone(), None));
            self.entrants.len() - 1
        })
    }
}
