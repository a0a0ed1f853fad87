//! Where a matrix's blocks of 128 codes and their scales lie.

use crate::formats::{Block, Kind, PIECE, SCALE_BYTES};

/// A matrix whose rows are whole blocks.
#[derive(Debug, Clone, Copy)]
pub struct Weights<'a> {
    pub kind: Kind,
    pub codes: &'a [u8],
    /// Each block's scales, for each row of scale groups.
    pub scales: &'a [[u8; SCALE_BYTES]],
    pub rows: usize,
    pub blocks: usize,
}

impl<'a> Weights<'a> {
    /// Rows past the end repeat the last, so tiles need no ragged edge.
    #[inline(always)]
    pub fn row(&self, row: usize) -> Row<'a> {
        let (row, kind) = (row.min(self.rows - 1), self.kind);
        let tile_bytes = self.blocks * kind.block_bytes() * kind.interleave();
        let codes = &self.codes[row / kind.interleave() * tile_bytes + row % kind.interleave() * PIECE..];
        // Every row gets the same length, so that one bounds check serves several.
        let codes = &codes[..tile_bytes - (kind.interleave() - 1) * PIECE];
        let scales = &self.scales[row / kind.scheme().group.0 * self.blocks..][..self.blocks];
        Row { kind, codes, scales }
    }
}

/// One row of a matrix.
#[derive(Debug, Clone, Copy)]
pub struct Row<'a> {
    kind: Kind,
    codes: &'a [u8],
    scales: &'a [[u8; SCALE_BYTES]],
}

impl<'a> Row<'a> {
    #[inline(always)]
    pub fn block(&self, block: usize) -> Block<'a> {
        let kind = self.kind;
        let span = (kind.block_bytes() - PIECE) * kind.interleave() + PIECE;
        let codes = &self.codes[block * kind.block_bytes() * kind.interleave()..][..span];
        Block { kind, codes, scales: if kind.decodes_scales() { &self.scales[block] } else { &[0; SCALE_BYTES] } }
    }

    /// The scale that decoding leaves out.
    #[inline(always)]
    pub fn block_scale(&self, block: usize) -> f32 {
        if self.kind.decodes_scales() { 1.0 } else { f32::from_le_bytes(self.scales[block]) }
    }
}
