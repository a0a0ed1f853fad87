//! Where a MoE call keeps what passes between its launches, and how many tokens and columns it takes at a time.

use std::ops::RangeInclusive;

use tilehone_core::MoeProblem;

use super::config::Config;
use super::scheme::Scheme;
use crate::chip::Chip;
use crate::formats::Panels;
use crate::runtime::Regions;

/// The most that a call uses, less room for the regions that do not grow with the tokens.
const LIMIT: usize = 1_950_000_000;
/// Bounds the slots that one CTA of the sort places.
const MOST_SLOTS: usize = 1 << 19;
pub const MOST_SORTERS: usize = 32;
/// The slices that the columns may be cut into, and the same if each is summed while the next multiplies.
const SLICES: RangeInclusive<usize> = 1..=4;
const EARLY_SLICES: RangeInclusive<usize> = 4..=8;
/// A call launches the first GEMM once, and the second for each slice.
const MOST_GEMMS: usize = 1 + *EARLY_SLICES.end();

/// Offsets in bytes. See `schedule.cuh` for what each region holds.
#[derive(Debug, Clone, Copy)]
pub struct Workspace {
    pub chunk_tokens: usize,
    /// Tiles of output columns that the second GEMM and the sum take at a time.
    pub slice_tiles: usize,
    pub tile_count: usize,
    /// `parts` counters of split K, then one for each GEMM launch's tickets.
    pub counters: usize,
    /// Places for partial sums, and as many counters: one per CTA and per item that CTAs share.
    pub parts: usize,
    pub sorter_counts: usize,
    pub tiles: usize,
    /// The routing of a call that brings logits.
    pub ids: usize,
    pub weights: usize,
    pub token_of_row: usize,
    pub weight_of_row: usize,
    pub row_of_slot: usize,
    pub intermediate: usize,
    pub intermediate_scales: usize,
    pub partials: usize,
    /// The second GEMM's results, for even and odd slices. They differ only if slices are summed early, and take the
    /// place of the two regions below, which the first GEMM has done with.
    pub results: [usize; 2],
    pub tokens: usize,
    pub token_scales: usize,
    pub bytes: usize,
}

impl Workspace {
    /// `down` is the second GEMM, which never has fewer CTAs than the first.
    pub fn new(chip: Chip, problem: &MoeProblem, scheme: Scheme, down: &Config, sums_early: bool) -> Self {
        let [[_, model_blocks], [row_tiles, inter_blocks]] = Panels::counts(problem.model_dim, problem.inter_dim);
        let (block_bytes, tile_rows) = (scheme.block_bytes(), down.tokens);
        let (slices, buffers) = if sums_early { (EARLY_SLICES, 2) } else { (SLICES, 1) };
        let most_tokens = |slice_tiles: usize| {
            let kept_bytes = problem.topk * (inter_blocks * (block_bytes + 4) + 24);
            let passing_bytes =
                (buffers * problem.topk * slice_tiles * 2 * Panels::ROWS).max(model_blocks * (block_bytes + 4));
            (LIMIT / (kept_bytes + passing_bytes)).min(MOST_SLOTS / problem.topk)
        };
        // Slicing the columns comes first: each chunk of tokens reads the weights again, and has emptier tiles.
        // An even number of tiles is cut into even numbers, which clusters of two need.
        let tiles_in = |slices| row_tiles.div_ceil(slices).next_multiple_of(2).min(row_tiles);
        let slice_tiles = tiles_in(
            slices.clone().find(|&slices| most_tokens(tiles_in(slices)) >= problem.token).unwrap_or(*slices.end()),
        );
        let (most, result_bytes) = (most_tokens(slice_tiles), slice_tiles * 2 * Panels::ROWS);
        let chunk_tokens = problem.token.div_ceil(problem.token.div_ceil(most).max(1)).max(1);
        let (slots, ctas) = (chunk_tokens * problem.topk, chip.sms * down.ctas_per_sm(scheme));
        let parts = if tile_rows <= 32 { 3 } else { 2 } * ctas;

        let mut regions = Regions::default();
        let (tile_count, counters) = (regions.take(4), regions.take(4 * (parts + MOST_GEMMS)));
        let sorter_counts = regions.take(4 * MOST_SORTERS * problem.expert);
        let tiles = regions.take(16 * (slots / tile_rows + problem.expert));
        let [ids, weights, token_of_row, weight_of_row, row_of_slot] = [(); 5].map(|()| regions.take(4 * slots));
        let intermediate = regions.take(slots * inter_blocks * block_bytes);
        let intermediate_scales = regions.take(slots * inter_blocks * 4);
        let partials = regions.take(parts * Panels::ROWS * tile_rows * 4);
        let mut second = regions;
        let even = second.take(slots * result_bytes);
        let results = [even, if sums_early { second.take(slots * result_bytes) } else { even }];
        let tokens = regions.take(chunk_tokens * model_blocks * block_bytes);
        let token_scales = regions.take(chunk_tokens * model_blocks * 4);
        Self {
            chunk_tokens,
            slice_tiles,
            tile_count,
            counters,
            parts,
            sorter_counts,
            tiles,
            ids,
            weights,
            token_of_row,
            weight_of_row,
            row_of_slot,
            intermediate,
            intermediate_scales,
            results,
            tokens,
            token_scales,
            partials,
            bytes: if problem.token == 0 { 0 } else { regions.bytes.max(second.bytes) },
        }
    }

    /// Where the second GEMM writes the slice that starts at this tile.
    pub const fn results_of(&self, tile: usize) -> usize {
        self.results[tile / self.slice_tiles % 2]
    }

    pub const fn counter_count(&self) -> usize {
        self.parts + MOST_GEMMS
    }

    /// The counter that a chunk's `nth` GEMM launch draws its tickets from.
    pub const fn tickets(&self, nth: usize) -> usize {
        self.counters + 4 * (self.parts + nth)
    }
}
