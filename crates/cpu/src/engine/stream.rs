//! The kernel for few tokens: weights pass through registers once, and lanes run along K.

use std::ops::Range;

use super::{Sink, Tile};
use crate::isa::Isa;
use crate::weights::Weights;
use crate::workspace::{LINE_BYTES, Scratch};

/// Tokens that share one decoding of the weights.
const TOKENS: usize = 4;
/// The least distance that prefetches run ahead.
const AHEAD_BYTES: usize = 4096;

pub fn multiply<I: Isa>(isa: I, tile: &Tile<'_>, tokens: &[&[I::Vector]], scratch: &mut Scratch, sink: Sink<'_>) {
    let (width, stride) = (tile.width(), tile.width() * tile.matrices.len());
    let [sums] = scratch.take([TOKENS * stride]);
    for (group, tokens) in tokens.chunks(TOKENS).enumerate() {
        for (part, weights) in tile.matrices.iter().enumerate() {
            let (rows, sums) = (tile.rows.clone(), &mut sums[part * width..]);
            match *tokens {
                [a] => sweep::<I, 4, 1>(isa, weights, rows, [a], sums, stride),
                [a, b] => sweep::<I, 4, 2>(isa, weights, rows, [a, b], sums, stride),
                [a, b, c] => sweep::<I, 2, 3>(isa, weights, rows, [a, b, c], sums, stride),
                [a, b, c, d, ..] => sweep::<I, 2, 4>(isa, weights, rows, [a, b, c, d], sums, stride),
                [] => {}
            }
        }
        for (index, sums) in sums.chunks_exact_mut(stride).take(tokens.len()).enumerate() {
            sink(group * TOKENS + index, sums);
        }
    }
}

/// Writes `out[token * stride + row - rows.start]`. The rows are cut into `R` runs that are read side by side: memory
/// serves several long streams faster than one. Shuffled rows share cache lines, so they go with their neighbours.
fn sweep<I: Isa, const R: usize, const T: usize>(
    isa: I,
    weights: &Weights<'_>,
    rows: Range<usize>,
    tokens: [&[I::Vector]; T],
    out: &mut [f32],
    stride: usize,
) {
    isa.enter(
        #[inline(always)]
        || {
            weights.kind.specialize(
                #[inline(always)]
                |kind| {
                    let turns = rows.len().div_ceil(R);
                    let (step, apart) = if kind.interleave() > 1 { (R, 1) } else { (1, turns) };
                    for row in (0..turns).map(|turn| turn * step) {
                        let totals = dots::<I, R, T>(isa, &weights.specialized(kind), rows.start + row, apart, tokens);
                        for (index, totals) in totals.into_iter().enumerate() {
                            for (token, total) in totals.into_iter().enumerate() {
                                out[token * stride + index * apart + row] = isa.total(total) * I::unit(kind);
                            }
                        }
                    }
                },
            );
        },
    );
}

/// The lanes of each token's dot product with `R` rows that are `apart` rows apart.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "fixed trip counts over arrays are what keeps them in registers")]
fn dots<I: Isa, const R: usize, const T: usize>(
    isa: I,
    weights: &Weights<'_>,
    row: usize,
    apart: usize,
    tokens: [&[I::Vector]; T],
) -> [[I::Vector; T]; R] {
    let (kind, zero) = (weights.kind, isa.splat(0.0));
    let row_bytes = weights.row_bytes;
    let ahead = row * row_bytes + AHEAD_BYTES.max(kind.interleave() * row_bytes);
    let (mut totals, mut rows) = ([[zero; T]; R], [weights.row(row); R]);
    for r in 1..R {
        rows[r] = weights.row(row + r * apart);
    }
    for block in 0..weights.blocks {
        let (mut codes, mut operands) = ([rows[0].block(block); R], tokens);
        for r in 0..R {
            codes[r] = rows[r].block(block);
            for line in 0..kind.block_bytes() / LINE_BYTES {
                isa.prefetch(
                    weights.codes,
                    ahead + r * apart * row_bytes + block * kind.block_bytes() + line * LINE_BYTES,
                );
            }
        }
        for t in 0..T {
            operands[t] = &tokens[t][block * (I::VECTORS + 1)..][..=I::VECTORS];
        }
        let mut sums = [[zero; T]; R];
        for step in 0..I::VECTORS / 2 {
            for r in 0..R {
                let [low, high] = isa.decode(&codes[r], step);
                for t in 0..T {
                    sums[r][t] = isa.dot(sums[r][t], low, operands[t][2 * step]);
                    sums[r][t] = isa.dot(sums[r][t], high, operands[t][2 * step + 1]);
                }
            }
        }
        for r in 0..R {
            let weight_scale = isa.splat(rows[r].block_scale(block));
            for t in 0..T {
                let scale = isa.multiply(weight_scale, operands[t][I::VECTORS]);
                totals[r][t] = isa.multiply_add(totals[r][t], sums[r][t], scale);
            }
        }
    }
    totals
}
