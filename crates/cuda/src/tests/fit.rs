//! Fits the streaming GEMM's cost model to the tuner's times. It calls the model itself, so the two cannot drift apart.

use std::collections::{BTreeMap, HashMap};
use std::error::Error;
use std::{env, fs};

use tilehone_core::{GemmProblem, Target, WeightFormat};

use super::{chip, gemm_of};
use crate::chip::Chip;
use crate::gemm::cost::StreamFit;
use crate::gemm::{Config, REGISTRY, stream};

/// The kernels that were timed on one problem and card, with their microseconds.
struct Race {
    chip: Chip,
    problem: GemmProblem,
    times: Vec<(stream::Config, f64)>,
}

impl Race {
    /// For each kernel: its cost, and the logarithm of its time over the fastest's.
    fn outcomes(&self, fit: &StreamFit) -> Vec<(f64, f64)> {
        let fastest = self.times.iter().map(|time| time.1).fold(f64::INFINITY, f64::min);
        self.times
            .iter()
            .map(|(config, us)| (config.cost(fit, self.chip, &self.problem), (us / fastest).ln()))
            .collect()
    }

    /// What is lost by taking the cheapest kernel.
    fn regret(&self, fit: &StreamFit) -> f64 {
        self.outcomes(fit).into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1
    }

    /// A smooth regret, in which costs within about 1% share the choice, plus the costs' own squared error. That keeps
    /// them comparable with the costs of other families.
    fn loss(&self, fit: &StreamFit) -> f64 {
        let outcomes = self.outcomes(fit);
        let least = outcomes.iter().map(|outcome| outcome.0).fold(f64::INFINITY, f64::min);
        let odds = |cost: f64| (least / cost).powi(80);
        let regret = mean(outcomes.iter().map(|&(cost, lost)| odds(cost) * lost))
            / mean(outcomes.iter().map(|outcome| odds(outcome.0)));
        regret + 0.5 * mean(outcomes.iter().zip(&self.times).map(|(outcome, time)| (outcome.0 / time.1).ln().powi(2)))
    }
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

fn regret(races: &[&Race], fit: &StreamFit) -> f64 {
    mean(races.iter().map(|race| race.regret(fit)))
}

fn constants(fit: &mut StreamFit) -> [&mut f64; 12] {
    let StreamFit {
        row_clocks,
        math_clocks: [math, math_each],
        step_clocks,
        store_clocks,
        split_us: [split, split_each],
        blocked_us,
        narrow_loss,
        rereading_loss,
        shallow_loss,
        split_waves_loss,
    } = fit;
    [
        row_clocks,
        math,
        math_each,
        step_clocks,
        store_clocks,
        split,
        split_each,
        blocked_us,
        narrow_loss,
        rereading_loss,
        shallow_loss,
        split_waves_loss,
    ]
}

/// Scales one constant at a time, by ever smaller factors, while that helps. A constant of zero stays zero.
fn fitted(races: &[&Race], start: StreamFit) -> StreamFit {
    let scored = |fit: StreamFit| (fit, mean(races.iter().map(|race| race.loss(&fit))));
    let mut best = scored(start);
    for factor in [1.5, 1.2, 1.05] {
        let mut before = f64::INFINITY;
        while best.1 < before - 1e-5 {
            before = best.1;
            for index in 0..constants(&mut best.0).len() {
                for factor in [factor, 1.0 / factor] {
                    let mut fit = best.0;
                    *constants(&mut fit)[index] *= factor;
                    best = std::cmp::min_by(best, scored(fit), |a, b| a.1.total_cmp(&b.1));
                }
            }
        }
    }
    best.0
}

/// The streaming kernels' times in a file of `tune -o2`, for plain GEMMs with these weights. A final time counts where
/// there is one: the default is screened first, on a card that is not yet busy.
fn races_in(profile: &str, weights: WeightFormat) -> Result<Vec<Race>, Box<dyn Error>> {
    let options = if weights == WeightFormat::Fp8 { String::new() } else { format!("w={}", weights.name()) };
    let mut races = BTreeMap::new();
    for (index, row) in csv::Reader::from_reader(profile.as_bytes()).deserialize().enumerate() {
        let (row, line): (HashMap<String, String>, _) = (row?, index + 2);
        let cell = |column: &str| row.get(column).ok_or(format!("there is no column `{column}`"));
        let Some(&Config::Stream(config)) = REGISTRY.by_name.get(cell("kernel")?) else { continue };
        if *cell("options")? != options || cell("screened_us")?.is_empty() {
            continue;
        }
        let number = |column| cell(column)?.parse::<f64>().map_err(|error| format!("line {line}, {column}: {error}"));
        let [cu_num, m, n, k] = [number("cu_num")?, number("M")?, number("N")?, number("K")?].map(|size| size as usize);
        let chip = Chip::of(&Target { gfx: cell("gfx")?.clone(), cu_num })?;
        let race = Race { chip, problem: gemm_of(weights, 1, [m, n, k]), times: Vec::new() };
        let us = number(if cell("final_us")?.is_empty() { "screened_us" } else { "final_us" })?;
        races.entry((n, k, m, cell("gfx")?.clone())).or_insert(race).times.push((config, us));
    }
    Ok(races.into_values().collect())
}

#[test]
#[ignore = "prints new constants for the profile that PROFILE_FILE names"]
fn refit() -> Result<(), Box<dyn Error>> {
    let profile = fs::read_to_string(env::var("PROFILE_FILE").map_err(|error| format!("PROFILE_FILE: {error}"))?)?;
    let mut found = false;
    for weights in [WeightFormat::Fp8, WeightFormat::Unquantized] {
        let (races, shipped) = (races_in(&profile, weights)?, StreamFit::of(weights));
        let layers: Vec<_> = races.chunk_by(|a, b| (a.problem.n, a.problem.k) == (b.problem.n, b.problem.k)).collect();
        if layers.len() < 2 {
            continue;
        }
        found = true;
        let [even, odd]: [Vec<_>; 2] =
            [0, 1].map(|first| layers[first..].iter().step_by(2).copied().flatten().collect());
        let held_out = regret(&even, &fitted(&odd, shipped)) * even.len() as f64
            + regret(&odd, &fitted(&even, shipped)) * odd.len() as f64;
        let all: Vec<_> = races.iter().collect();
        let fit = fitted(&all, shipped);
        let [before, after, held_out] = [regret(&all, &shipped), regret(&all, &fit), held_out / all.len() as f64]
            .map(|regret| 100.0 * regret.exp_m1());
        println!("{}, {} shapes: {fit:.4?}", weights.name(), all.len());
        println!(
            "The default loses {before:.1}% as shipped, {after:.1}% refitted, and {held_out:.1}% on held-out layers."
        );
    }
    assert!(found, "the profile has no times of streaming kernels on two layers or more");
    Ok(())
}

#[test]
fn a_fit_finds_the_choices_of_the_model_that_made_the_times() {
    let race = |sizes| {
        let problem = gemm_of(WeightFormat::Unquantized, 1, sizes);
        let timed = |config: stream::Config| (config, config.cost(&StreamFit::HALF, chip(), &problem));
        Race { chip: chip(), problem, times: stream::Config::all().step_by(17).map(timed).collect() }
    };
    let races = [[1, 384, 7168], [16, 7168, 256], [64, 512, 7168], [32, 2112, 7168], [64, 5120, 2880]].map(race);
    let races: Vec<_> = races.iter().collect();
    let start = StreamFit { row_clocks: 0.3, split_us: [1.5, 0.05], ..StreamFit::HALF };
    assert!(regret(&races, &start) > 0.05);
    assert!(regret(&races, &fitted(&races, start)) < 0.005);
}

#[test]
fn a_profile_gives_the_timed_streaming_kernels_of_one_format() {
    let kernel = "wgmma_stream_8x64x256_split2_full_pf1_late";
    let profile = format!(
        "gfx,cu_num,M,N,K,options,kernel,final_us,screened_us\n\
         sm90_h200,132,1,2112,7168,w=bf16,{kernel},8.5,11.2\n\
         sm90_h200,132,1,2112,7168,w=bf16,{kernel},,\n\
         sm90_h200,132,1,2112,7168,w=bf16,cublaslt_0,,12.5\n\
         sm90_h100,132,1,2112,7168,w=bf16,{kernel},,10.7\n\
         sm90_h100,132,1,2112,7168,,{kernel},,6.1\n"
    );
    let times = |weights| -> Vec<Vec<f64>> {
        races_in(&profile, weights).unwrap().iter().map(|race| race.times.iter().map(|time| time.1).collect()).collect()
    };
    assert_eq!(times(WeightFormat::Unquantized), [[10.7], [8.5]]);
    assert_eq!(times(WeightFormat::Fp8), [[6.1]]);
    let error = races_in(&profile.replace("10.7", "fast"), WeightFormat::Unquantized).err().unwrap();
    assert!(error.to_string().starts_with("line 5, screened_us"), "{error}");
}
