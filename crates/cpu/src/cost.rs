//! The cost model. Its rates are one core's, in cycles, and only their proportions choose a kernel.

use tilehone_core::{BLOCK, GemmProblem, MoeProblem};

use crate::config::{Config, Unit};
use crate::workspace::even_part;

const CYCLES_PER_US: f64 = 3500.0;
/// Taking a tile and warming its first rows.
const TILE_CYCLES: f64 = 1500.0;
/// Operand bytes and sums that stay in a core's L2.
const CACHE_BYTES: usize = 768 << 10;

/// Cycles per element.
struct Rates {
    decode: f64,
    multiply: f64,
    transpose: f64,
    lanes: usize,
    operand_bytes: usize,
}

const fn rates(unit: Unit) -> Rates {
    match unit {
        Unit::Portable => Rates { decode: 0.8, multiply: 0.16, transpose: 0.6, lanes: 4, operand_bytes: 4 },
        Unit::Avx2 => Rates { decode: 0.19, multiply: 0.08, transpose: 0.5, lanes: 8, operand_bytes: 4 },
        Unit::Avx512Bf16 => Rates { decode: 0.12, multiply: 0.04, transpose: 0.25, lanes: 16, operand_bytes: 2 },
    }
}

pub fn gemm_us(problem: &GemmProblem, config: &Config, threads: usize) -> f64 {
    let GemmProblem { m, n, k, batch, .. } = *problem;
    stage_us(config, Stage { groups: batch as f64, tokens: m, matrices: 1, n, k }, threads)
}

pub fn moe_us(problem: &MoeProblem, [first, second]: [&Config; 2], threads: usize) -> f64 {
    let MoeProblem { token, model_dim, inter_dim, expert, topk, .. } = *problem;
    let slots = (token.max(1) * topk) as f64;
    let groups = expert as f64 * (1.0 - (1.0 - (topk as f64 / expert as f64).min(1.0)).powf(token.max(1) as f64));
    // Routing is uneven, so half of the experts get a deviation more than the mean, and half a deviation less.
    let mean = slots / groups;
    let deviation = (mean - 1.0).max(0.0).sqrt();
    let us = [mean - deviation, mean + deviation].map(|tokens| {
        let stage = |matrices, n, k| Stage { groups, tokens: tokens.round() as usize, matrices, n, k };
        stage_us(first, stage(2, inter_dim, model_dim), threads)
            + stage_us(second, stage(1, model_dim, inter_dim), threads)
    });
    us[0].midpoint(us[1])
}

/// `groups` products, each of `tokens` with `matrices` matrices of `n` by `k`.
struct Stage {
    groups: f64,
    tokens: usize,
    matrices: usize,
    n: usize,
    k: usize,
}

fn stage_us(config: &Config, stage: Stage, threads: usize) -> f64 {
    let Rates { decode, multiply, transpose, lanes, operand_bytes } = rates(config.unit);
    let (tokens, k) = (even_part(stage.tokens, config.block_m), stage.k.next_multiple_of(BLOCK) as f64);
    let column_tiles = stage.n.div_ceil(config.block_n);
    let rows = stage.n.div_ceil(column_tiles) * stage.matrices;
    let cycles = if config.streams(tokens) {
        rows as f64 * k * (decode * tokens.div_ceil(4) as f64 + 1.4 * multiply * tokens as f64)
    } else {
        let padded = tokens.next_multiple_of(lanes);
        let spills = padded * (rows * 4 + 4 * BLOCK * operand_bytes) > CACHE_BYTES;
        let product = rows as f64 * k * (2.5 * decode + multiply * padded as f64 * if spills { 1.08 } else { 1.0 });
        product + padded as f64 * (k * transpose + rows as f64)
    };
    let tiles = stage.groups * (stage.tokens.max(1).div_ceil(tokens) * column_tiles) as f64;
    // Threads finish half a tile apart, on average.
    let turns = (tiles / threads as f64 + if threads > 1 { 0.5 } else { 0.0 }).max(1.0);
    turns * (cycles + TILE_CYCLES) / CYCLES_PER_US
}
