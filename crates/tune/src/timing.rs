//! How long to time for, and what the times mean.

use serde::{Deserialize, Serialize};
use tilehone_core::{Place, Problem};

/// The most calls in a turn. It bounds the size of a captured graph.
pub(crate) const MAX_CALLS: usize = 300;
/// A turn this long keeps a device busy by itself.
const NO_LEAD_IN_US: f64 = 3000.0;

/// The length of a race.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pace {
    /// Calls back to back in a turn.
    pub calls: usize,
    /// Timed turns of each contestant.
    pub rounds: usize,
    /// Whether an untimed turn precedes each timed one.
    pub lead_in: bool,
}

/// What a race is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// To drop the slow.
    Screen,
    /// To time something that no close decision rests on.
    Glance,
    /// To choose among the best, or to report a time.
    Final,
    /// To decide whether a row is replaced.
    Duel,
}

impl Pace {
    /// Paces a race of contestants whose calls take about `estimates_us`.
    pub fn new(purpose: Purpose, place: Place, problem: &Problem, estimates_us: &[f64]) -> Self {
        let (turn_us, budget_us, least, most) = match purpose {
            Purpose::Screen => (300.0, 45e3, 1, 3),
            Purpose::Glance => (1000.0, 30e3, 3, 5),
            Purpose::Final => (1000.0, 90e3, 5, 9),
            Purpose::Duel => (1000.0, 150e3, 9, 15),
        };
        // A CPU's clock is read around threads that sleep and wake, so its turns are longer.
        let stretch = if place == Place::Host { 3.0 } else { 1.0 };
        // A MoE's time depends on the routing, so its turns span several draws.
        let draws = if problem.is_routed() && purpose != Purpose::Screen { 3.0 } else { 1.0 };
        let most_calls = if purpose == Purpose::Screen { 64 } else { MAX_CALLS };

        let fastest_us = estimates_us.iter().copied().fold(f64::INFINITY, f64::min);
        let calls = ((turn_us * f64::max(stretch, draws) / fastest_us).ceil() as usize).clamp(1, most_calls);
        let lead_in = purpose != Purpose::Screen && place != Place::Host && fastest_us < NO_LEAD_IN_US;
        let one_round = Self { calls, rounds: 1, lead_in };
        let rounds = (budget_us * stretch * draws / one_round.duration_us(estimates_us)) as usize;
        Self { rounds: rounds.clamp(least, most), ..one_round }
    }

    /// About how long the race takes.
    pub fn duration_us(&self, estimates_us: &[f64]) -> f64 {
        let turns = self.rounds * (1 + usize::from(self.lead_in));
        (turns * self.calls) as f64 * estimates_us.iter().sum::<f64>()
    }
}

/// One contestant's microseconds per call, round by round.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Samples(pub Vec<f64>);

impl Samples {
    pub fn median(&self) -> f64 {
        middle(&sorted(self.0.iter().copied()))
    }
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

fn middle(sorted: &[f64]) -> f64 {
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}

/// How much faster one kernel is than another that was timed in turn with it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Gain {
    /// The old kernel's median microseconds.
    pub old_us: f64,
    /// The new kernel's.
    pub new_us: f64,
    /// The median over the rounds of old over new, so that drift between rounds cancels.
    pub speedup: f64,
    /// The low end of that median's 95% confidence interval.
    pub low: f64,
    /// The high end.
    pub high: f64,
}

impl Gain {
    pub(crate) fn new(old: &Samples, new: &Samples) -> Self {
        let ratios = sorted(old.0.iter().zip(&new.0).map(|(old, new)| old / new));
        // The count of ratios below the true median is binomial: n / 2, give or take sqrt(n) / 2.
        let rounds = ratios.len() as f64;
        let outside = (rounds / 2.0 - rounds.sqrt()).max(0.0) as usize;
        Self {
            old_us: old.median(),
            new_us: new.median(),
            speedup: middle(&ratios),
            low: ratios[outside],
            high: ratios[ratios.len() - 1 - outside],
        }
    }

    /// A kernel against itself.
    pub(crate) fn none(us: f64) -> Self {
        Self { old_us: us, new_us: us, speedup: 1.0, low: 1.0, high: 1.0 }
    }

    /// Whether the new kernel saves at least `share` of the old one's time, and noise does not explain it.
    pub fn saves(&self, share: f64) -> bool {
        self.low > 1.0 && 1.0 - 1.0 / self.speedup >= share
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tilehone_core::{GemmProblem, WeightLayout};

    use super::*;

    #[test]
    fn a_gain_that_some_rounds_contradict_is_noise() {
        let old = Samples(vec![10.0; 9]);
        let noisy = Samples(vec![9.0, 11.0, 9.0, 9.0, 10.5, 9.0, 9.0, 12.0, 9.0]);
        assert!(Gain::new(&old, &noisy).speedup > 1.1);
        assert!(!Gain::new(&old, &noisy).saves(0.03));
    }

    #[test]
    fn a_steady_gain_shows_through_drift_and_one_outlier() {
        let old = Samples((0..9).map(|round| 10.0 + f64::from(round)).collect());
        let mut new = Samples(old.0.iter().map(|us| us * 0.95).collect());
        new.0[4] = 100.0;
        let gain = Gain::new(&old, &new);
        assert!(gain.saves(0.03) && !gain.saves(0.06), "{gain:?}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_estimate_gives_a_bounded_race(estimates in prop::collection::vec(any::<f64>(), 1..5)) {
            let problem = Problem::Gemm(GemmProblem::fp8(1, 1, 1, WeightLayout::Plain));
            for purpose in [Purpose::Screen, Purpose::Glance, Purpose::Final, Purpose::Duel] {
                let pace = Pace::new(purpose, Place::Cuda(0), &problem, &estimates);
                prop_assert!((1..=MAX_CALLS).contains(&pace.calls) && (1..=15).contains(&pace.rounds));
            }
        }

        #[test]
        fn the_interval_holds_the_speedup(times in prop::collection::vec((1.0..100.0, 1.0..100.0), 1..20)) {
            let (old, new) = times.into_iter().unzip();
            let gain = Gain::new(&Samples(old), &Samples(new));
            prop_assert!(gain.low <= gain.speedup && gain.speedup <= gain.high);
        }
    }
}
