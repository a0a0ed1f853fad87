//! The kernel for many tokens: lanes run along tokens, and weights are broadcast from a decoded panel.
//!
//! So weights need no transposing, whatever their format; the tokens and the sums, which are smaller, do. For each
//! slice of K, the tile's tokens are transposed into strips of `LANES`, which stay in L2. Then `R` rows of weights at a
//! time are decoded into L1 and meet every strip, two or three to a register tile.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Sink, Tile, decode_block};
use crate::isa::{Isa, MAX_LANES};
use crate::weights::Weights;
use crate::workspace::{LINE_BYTES, Scratch};

/// Blocks in a slice of K.
const SLICE_BLOCKS: usize = 4;

/// Vectors in one block of a strip: one per word, then the tokens' scales.
const fn strip_block<I: Isa>() -> usize {
    I::VECTORS * I::LANES + 1
}

pub fn multiply<I: Isa, const R: usize>(
    isa: I,
    tile: &Tile<'_>,
    tokens: &[&[I::Vector]],
    scratch: &mut Scratch,
    sink: Sink<'_>,
) {
    let (strip_count, width) = (tokens.len().div_ceil(I::LANES), tile.width());
    let all_rows = width * tile.matrices.len();
    let vectors = [strip_count * SLICE_BLOCKS * strip_block::<I>(), SLICE_BLOCKS * R * I::VECTORS];
    let [strips, panel, sums, turned] =
        scratch.take([vectors[0], vectors[1], all_rows * strip_count, all_rows].map(|vectors| vectors * I::LANES));
    sums.fill(0.0);
    // Sums are `[row][strip]`.
    let (strips, panel, sums) = (cast_slice_mut(strips), cast_slice_mut(panel), cast_slice_mut(sums));
    let block_count = tile.matrices[0].blocks;
    for first in (0..block_count).step_by(SLICE_BLOCKS) {
        let blocks = first..block_count.min(first + SLICE_BLOCKS);
        transpose_tokens(isa, tokens, blocks.clone(), strips);
        for (weights, sums) in tile.matrices.iter().zip(sums.chunks_exact_mut(width * strip_count)) {
            for (row, sums) in tile.rows.clone().step_by(R).zip(sums.chunks_exact_mut(R * strip_count)) {
                let scales = decode_panel::<I, R>(isa, weights, row, blocks.clone(), panel);
                let panel = Panel::<I> { isa, words: cast_slice(panel), scales: &scales[..blocks.len()], strip_count };
                let mut strip = 0;
                while strip < strip_count {
                    // Four strips go as two and two: one alone has too few sums to hide the latency.
                    strip += match (strip_count - strip, I::PANEL_STRIPS) {
                        (1, _) => panel.accumulate::<R, 1>(strips, strip, sums),
                        (2 | 4, _) | (_, 2) => panel.accumulate::<R, 2>(strips, strip, sums),
                        _ => panel.accumulate::<R, 3>(strips, strip, sums),
                    };
                }
            }
        }
    }
    for strip in 0..strip_count {
        transpose_sums(isa, &sums[strip..], strip_count, cast_slice_mut(turned));
        for (token, sums) in (strip * I::LANES..tokens.len()).zip(turned.chunks_exact_mut(all_rows)) {
            sink(token, sums);
        }
    }
}

/// Writes `[strip][SLICE_BLOCKS][strip_block]`. Spare lanes repeat the last token.
fn transpose_tokens<I: Isa>(isa: I, tokens: &[&[I::Vector]], blocks: Range<usize>, strips: &mut [I::Vector]) {
    isa.enter(
        #[inline(always)]
        || {
            let strips = strips.chunks_exact_mut(SLICE_BLOCKS * strip_block::<I>());
            for (tokens, strip) in tokens.chunks(I::LANES).zip(strips) {
                for (block, out) in blocks.clone().zip(strip.chunks_exact_mut(strip_block::<I>())) {
                    for index in 0..=I::VECTORS {
                        let mut square = [isa.splat(0.0); MAX_LANES];
                        for (lane, vector) in square[..I::LANES].iter_mut().enumerate() {
                            *vector = tokens[lane.min(tokens.len() - 1)][block * (I::VECTORS + 1) + index];
                        }
                        isa.transpose(&mut square);
                        if index < I::VECTORS {
                            out[index * I::LANES..][..I::LANES].copy_from_slice(&square[..I::LANES]);
                        } else {
                            out[index * I::LANES] = square[0];
                        }
                    }
                }
            }
        },
    );
}

/// Turns one strip's sums, which lie `stride` vectors apart, into `[lane][row]`.
fn transpose_sums<I: Isa>(isa: I, sums: &[I::Vector], stride: usize, out: &mut [I::Vector]) {
    isa.enter(
        #[inline(always)]
        || {
            let squares = out.len() / I::LANES;
            for index in 0..squares {
                let mut square = [isa.splat(0.0); MAX_LANES];
                for (row, vector) in square[..I::LANES].iter_mut().enumerate() {
                    *vector = sums[(index * I::LANES + row) * stride];
                }
                isa.transpose(&mut square);
                for (lane, &vector) in square[..I::LANES].iter().enumerate() {
                    out[lane * squares + index] = vector;
                }
            }
        },
    );
}

/// Writes `[block][R][VECTORS]`, returns the blocks' scales, and asks for the next panel's codes.
fn decode_panel<I: Isa, const R: usize>(
    isa: I,
    weights: &Weights<'_>,
    row: usize,
    blocks: Range<usize>,
    panel: &mut [I::Vector],
) -> [f32; SLICE_BLOCKS] {
    let mut scales = [0.0; SLICE_BLOCKS];
    isa.enter(
        #[inline(always)]
        || {
            weights.kind.specialize(
                #[inline(always)]
                |kind| {
                    let weights = weights.specialized(kind);
                    for (block, scale) in blocks.clone().zip(&mut scales) {
                        *scale = weights.row(row).block_scale(block) * I::unit(kind);
                    }
                    for index in 0..R {
                        let (codes, mingled) = (weights.row(row + index), kind.interleave());
                        let next = row + index + (2 * R).max(mingled);
                        let ahead = next / mingled * mingled * weights.row_bytes + next % mingled * kind.block_bytes();
                        for block in blocks.clone() {
                            let out = &mut panel[((block - blocks.start) * R + index) * I::VECTORS..];
                            decode_block(isa, &codes.block(block), out);
                            for line in (0..kind.block_bytes()).step_by(LINE_BYTES) {
                                isa.prefetch(weights.codes, ahead + block * mingled * kind.block_bytes() + line);
                            }
                        }
                    }
                },
            );
        },
    );
    scales
}

/// A few decoded rows of weights, over one slice of K.
struct Panel<'a, I> {
    isa: I,
    words: &'a [f32],
    scales: &'a [f32],
    strip_count: usize,
}

impl<I: Isa> Panel<'_, I> {
    /// Adds the products with `S` strips from `first` to `totals`, `[R][strip]`, and returns `S`.
    fn accumulate<const R: usize, const S: usize>(
        &self,
        strips: &[I::Vector],
        first: usize,
        totals: &mut [I::Vector],
    ) -> usize {
        let Self { isa, words, scales, strip_count } = *self;
        isa.enter(
            #[inline(always)]
            move || {
                let depth = I::VECTORS * I::LANES;
                for (block, &scale) in scales.iter().enumerate() {
                    let (words, mut tokens) = (&words[block * R * depth..][..R * depth], [strips; S]);
                    for s in 0..S {
                        tokens[s] = &strips[((first + s) * SLICE_BLOCKS + block) * strip_block::<I>()..][..=depth];
                    }
                    let mut sums = [[isa.splat(0.0); S]; R];
                    for k in 0..depth {
                        for r in 0..R {
                            let weight = isa.splat(words[r * depth + k]);
                            for s in 0..S {
                                sums[r][s] = isa.dot(sums[r][s], tokens[s][k], weight);
                            }
                        }
                    }
                    for r in 0..R {
                        let totals = &mut totals[r * strip_count + first..][..S];
                        for s in 0..S {
                            let scale = isa.multiply(tokens[s][depth], isa.splat(scale));
                            totals[s] = isa.multiply_add(totals[s], sums[r][s], scale);
                        }
                    }
                }
            },
        );
        S
    }
}
