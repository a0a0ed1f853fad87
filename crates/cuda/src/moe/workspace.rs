//! Where a MoE call keeps what passes between its launches, and how many tokens it takes at a time.

use tilehone_core::{BLOCK, MoeProblem};

use super::Scheme;
use super::scheme::Panels;
use crate::chip::Chip;
use crate::runtime::Regions;

/// The most that a call uses, less room for the regions that do not grow with the tokens.
const LIMIT: usize = 1_950_000_000;
/// Bounds the sort, whose every CTA counts all slots.
const MOST_SLOTS: usize = 1 << 19;

/// Offsets in bytes. See `schedule.cuh` for what each region holds.
#[derive(Debug, Clone, Copy)]
pub struct Workspace {
    pub chunk_tokens: usize,
    pub tile_count: u64,
    pub counters: u64,
    /// Places for partial sums, and as many counters: one per CTA and per item that CTAs share.
    pub parts: usize,
    pub tiles: u64,
    pub token_of_row: u64,
    pub weight_of_row: u64,
    pub row_of_slot: u64,
    pub intermediate: u64,
    pub intermediate_scales: u64,
    /// The second GEMM's results. They take the place of the three regions below, which the first has done with.
    pub results: u64,
    pub tokens: u64,
    pub token_scales: u64,
    pub partials: u64,
    pub bytes: usize,
}

impl Workspace {
    pub fn new(chip: Chip, problem: &MoeProblem, scheme: Scheme, tile_rows: usize) -> Self {
        let (model_blocks, inter_blocks) = (problem.model_dim.div_ceil(BLOCK), problem.inter_dim.div_ceil(BLOCK));
        let (block_bytes, result_bytes) = (scheme.block_bytes(), 2 * problem.model_dim.next_multiple_of(Panels::ROWS));
        let kept_bytes = problem.topk * (inter_blocks * (block_bytes + 4) + 16);
        let token_bytes = kept_bytes + (problem.topk * result_bytes).max(model_blocks * (block_bytes + 4));
        let most = (LIMIT / token_bytes).min(MOST_SLOTS / problem.topk);
        let chunk_tokens = problem.token.div_ceil(problem.token.div_ceil(most).max(1)).max(1);
        let (slots, parts) = (chunk_tokens * problem.topk, 2 * chip.sms);

        let mut regions = Regions::default();
        let (tile_count, counters) = (regions.take(4), regions.take(4 * parts));
        let tiles = regions.take(16 * (slots / tile_rows + problem.expert));
        let [token_of_row, weight_of_row, row_of_slot] = [(); 3].map(|()| regions.take(4 * slots));
        let intermediate = regions.take(slots * inter_blocks * block_bytes);
        let intermediate_scales = regions.take(slots * inter_blocks * 4);
        let mut second = regions;
        let results = second.take(slots * result_bytes);
        let tokens = regions.take(chunk_tokens * model_blocks * block_bytes);
        let token_scales = regions.take(chunk_tokens * model_blocks * 4);
        let partials = regions.take(parts * Panels::ROWS * tile_rows * 4);
        Self {
            chunk_tokens,
            tile_count,
            counters,
            parts,
            tiles,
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
}
