//! The MoE's cost model, for uniform routing.

use tilehone_core::{BLOCK, Candidate, MoeProblem};

use super::cluster;
use super::config::{Config, Form, Pair};
use super::scheme::Scheme;
use super::workspace::Workspace;
use crate::chip::{CLOCKS_PER_US, Chip};
use crate::formats::Panels;
use crate::gemm::overlapped;

/// Clocks that one SM spends on a panel, for a tile of `rows` tokens. Decoding and promoting hardly hide behind the MMAs,
/// whose accumulators take half of the registers' bandwidth.
fn panel_clocks(config: &Config, scheme: Scheme, rows: f64) -> f64 {
    let width = (rows + 6.0).max(config.tokens as f64 / 4.0).min(config.tokens as f64) * scheme.terms() as f64;
    match config.form(scheme) {
        Form::Mma => 4000.0 + 150.0 * rows,
        Form::Unswapped if scheme.wide() => 1250.0 + 1100.0 * ((rows - 56.0) / 16.0).clamp(0.0, 1.0),
        Form::Unswapped => 1100.0 + 600.0 * ((rows - 56.0) / 16.0).clamp(0.0, 1.0),
        Form::RowScaled => 780.0 + 7.5 * width,
        Form::Swapped if scheme.wide() => 900.0 + 14.0 * width,
        Form::Swapped if scheme.decodes() => 680.0 + 11.0 * width,
        Form::Swapped => 500.0 + 12.0 * width,
    }
}

fn cost(chip: Chip, problem: &MoeProblem, config: &Config) -> f64 {
    let scheme = config.scheme(problem, Panels::fastest(problem.weights));
    let tokens = Workspace::new(chip, problem, scheme, config, false).chunk_tokens as f64;
    let shared = usize::from(problem.has_shared_expert());
    let slots = tokens * (problem.topk - shared) as f64;
    let touched = touched(problem, tokens);
    let panels = (problem.inter_dim.div_ceil(BLOCK) * problem.model_dim.div_ceil(BLOCK)) as f64 * 1.5;
    let panel_us = scheme.panels.bytes() as f64 / chip.bytes_per_us;
    let expert_us = |rows: f64| {
        let tiles = (rows / config.tokens as f64).ceil().max(1.0);
        let busy = tiles * panel_clocks(config, scheme, rows / tiles) / (CLOCKS_PER_US * chip.sms as f64);
        panels * (busy.max(panel_us) + 0.1 * busy.min(panel_us))
    };
    // An expert's rows scatter about their mean by its square root.
    let rows = slots / touched;
    let routed =
        [-1.3, -0.5, 0.0, 0.5, 1.3].map(|z: f64| expert_us((rows + z * rows.sqrt()).max(1.0))).iter().sum::<f64>()
            / 5.0;
    let row_bytes = problem.model_dim.next_multiple_of(Panels::ROWS) * (3 * problem.topk + 5);
    let fixed = 10.0 + 0.08 * config.tokens as f64 + if config.form(scheme) == Form::RowScaled { 5.0 } else { 0.0 };
    let chunk =
        fixed + touched * routed + shared as f64 * expert_us(tokens) + tokens * row_bytes as f64 / chip.bytes_per_us;
    chunk * problem.token as f64 / tokens
}

/// What the second GEMM costs for a slot, over what `early_sum.cuh` does. It is given only if that pays for the launches
/// that cutting the columns into slices adds.
pub fn early_sum_ratio(chip: Chip, problem: &MoeProblem, down: &Config, scheme: Scheme) -> Option<f32> {
    const STORE_CLOCKS: f64 = 1500.0;
    const SUM_CLOCKS_PER_ROW: f64 = 12.2;
    let [planes, blocks] = Panels::counts(problem.model_dim, problem.inter_dim)[1].map(|count| count as f64);
    let (rows, row_bytes) = (down.tokens as f64, 2.0 * Panels::ROWS as f64);
    let item_clocks = blocks * panel_clocks(down, scheme, rows) + STORE_CLOCKS;
    let item_us = item_clocks / CLOCKS_PER_US;
    // The sum hides only in the bandwidth that the GEMM's own stores leave, and not for the last of four slices. Each
    // further slice reads the intermediate again, at about half the cost.
    let spare = 1.0 - rows * row_bytes * chip.sms as f64 / (item_us * chip.bytes_per_us);
    let saved_bytes = 0.75 * spare * planes * row_bytes - 1.5 * blocks * scheme.block_bytes() as f64;
    // Weights that need no decoding hold the card at its power cap, where overlapping gains half as much.
    let share = if scheme.decodes() { 1.0 } else { 0.5 };
    let saved_us = share * (problem.token * problem.topk) as f64 * saved_bytes / chip.bytes_per_us;
    let pays = down.can_sum_early(problem) && saved_us > 3.0 * (10.0 + item_us);
    pays.then_some((item_clocks / rows / SUM_CLOCKS_PER_ROW) as f32)
}

/// The experts that `tokens` are expected to choose, apart from a shared one.
fn touched(problem: &MoeProblem, tokens: f64) -> f64 {
    let shared = usize::from(problem.has_shared_expert());
    let (experts, topk) = ((problem.expert - shared) as f64, (problem.topk - shared) as f64);
    experts * (1.0 - (1.0 - (topk / experts).min(1.0)).powf(tokens))
}

/// Clusters take the items in rounds. One SM can draw only about twice its share of the memory's bandwidth.
fn cluster_cost(chip: Chip, problem: &MoeProblem, config: &Config) -> f64 {
    const LOADED_BYTES_PER_CLOCK: f64 = 50.0;
    let (scheme, ranks) = (config.scheme(problem, Panels::fastest(problem.weights)), config.cluster);
    let [[slices, blocks], [row_tiles, _]] = Panels::counts(problem.model_dim, problem.inter_dim);
    let items = (touched(problem, problem.token as f64) + f64::from(problem.has_shared_expert())) * slices as f64;
    // Large clusters leave so many of a GPC's SMs over that each takes the room of a larger one.
    let room = if matches!(ranks, 6 | 7) { ranks + 1 } else { ranks };
    let (clusters, bytes) = ((chip.resident(room) / room) as f64, scheme.panels.bytes() as f64);
    let math_clocks = if scheme.wide() { 800.0 } else { panel_clocks(config, scheme, 1.0) };
    let panel_us = math_clocks.max(bytes / LOADED_BYTES_PER_CLOCK) / CLOCKS_PER_US;
    let busy = (blocks + row_tiles).div_ceil(ranks) as f64 * panel_us + 1.5;
    let item_us = 1.2 * (blocks + row_tiles) as f64 * bytes / chip.bytes_per_us;
    let round_us = |items: f64| overlapped(busy, items * item_us);
    let whole_rounds = (items / clusters).ceil() - 1.0;
    3.0 + whole_rounds * round_us(clusters) + round_us(items - whole_rounds * clusters)
}

pub fn candidates(chip: Chip, problem: &MoeProblem) -> Vec<Candidate> {
    /// Within a family, what is predicted to take this many times the best one's time is not worth compiling.
    const HOPELESS: f64 = 1.2;
    // No expert has more rows than there are tokens, unless one repeats within a token.
    let pairs = Pair::all().filter(|pair| pair.gate_up.tokens <= (2 * problem.token).max(16));
    let predicted = |Pair { gate_up: config, .. }| match config.cluster {
        1 => Some(cost(chip, problem, &config)),
        ranks => (cluster::ranks(problem, ranks) == Some(ranks)).then(|| cluster_cost(chip, problem, &config)),
    };
    let all: Vec<_> = pairs.filter_map(|pair| Some((pair, predicted(pair)?))).collect();
    let family = |pair: &Pair| (pair.gate_up.libtype, pair.gate_up.cluster > 1);
    let is_hopeful = |(pair, us): &&(Pair, f64)| {
        let mut rivals = all.iter().filter(|(other, _)| family(other) == family(pair));
        rivals.all(|(_, rival_us)| *us <= HOPELESS * rival_us)
    };
    all.iter()
        .filter(is_hopeful)
        .map(|&(pair, predicted_us)| Candidate { kernel: pair.kernel(), predicted_us })
        .collect()
}
