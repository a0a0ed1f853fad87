//! Where a matrix's blocks of 128 codes and their scales lie.

use tilehone_core::{BLOCK, MX_GROUP, WeightFormat, WeightLayout};

/// Bytes of a row that AITER's shuffle keeps together, and rows that it interleaves.
pub const PIECE: usize = 16;
/// E8M0 scales in a block.
pub const GROUPS: usize = BLOCK / MX_GROUP;

/// A format and order of codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Fp8,
    ShuffledFp8,
    Mxfp8,
    Mxfp4,
}

impl Kind {
    pub const fn new(format: WeightFormat, layout: WeightLayout) -> Self {
        match (format, layout) {
            (WeightFormat::Fp8, WeightLayout::Plain) => Self::Fp8,
            (WeightFormat::Fp8, WeightLayout::Preshuffled) => Self::ShuffledFp8,
            (WeightFormat::Mxfp8, _) => Self::Mxfp8,
            (WeightFormat::Mxfp4, _) => Self::Mxfp4,
        }
    }

    /// Calls `work` with a constant, so that an inlined loop is compiled once per kind and has no branch on it.
    #[inline(always)]
    pub fn specialize(self, work: impl FnOnce(Self)) {
        match self {
            Self::Fp8 => work(Self::Fp8),
            Self::ShuffledFp8 => work(Self::ShuffledFp8),
            Self::Mxfp8 => work(Self::Mxfp8),
            Self::Mxfp4 => work(Self::Mxfp4),
        }
    }

    #[inline(always)]
    pub const fn is_mx(self) -> bool {
        matches!(self, Self::Mxfp8 | Self::Mxfp4)
    }

    #[inline(always)]
    pub const fn block_bytes(self) -> usize {
        if matches!(self, Self::Mxfp4) { BLOCK / 2 } else { BLOCK }
    }

    /// Rows whose bytes are mingled.
    #[inline(always)]
    pub const fn interleave(self) -> usize {
        if matches!(self, Self::ShuffledFp8) { PIECE } else { 1 }
    }
}

/// A matrix whose rows are whole blocks.
#[derive(Debug, Clone, Copy)]
pub struct Weights<'a> {
    pub kind: Kind,
    pub codes: &'a [u8],
    /// FP8 has an f32 per 128 rows and block; MX has four E8M0 per row and block.
    pub scales: &'a [[u8; 4]],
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
        let scales = &self.scales[if kind.is_mx() { row } else { row / BLOCK } * self.blocks..][..self.blocks];
        Row { kind, codes, scales }
    }
}

/// One row of a matrix.
#[derive(Debug, Clone, Copy)]
pub struct Row<'a> {
    kind: Kind,
    codes: &'a [u8],
    scales: &'a [[u8; GROUPS]],
}

impl<'a> Row<'a> {
    #[inline(always)]
    pub fn block(&self, block: usize) -> Block<'a> {
        let kind = self.kind;
        let span = (kind.block_bytes() - PIECE) * kind.interleave() + PIECE;
        let codes = &self.codes[block * kind.block_bytes() * kind.interleave()..][..span];
        Block { kind, codes, scales: if kind.is_mx() { &self.scales[block] } else { &[0; GROUPS] } }
    }

    /// The scale that decoding leaves out.
    #[inline(always)]
    pub fn block_scale(&self, block: usize) -> f32 {
        if self.kind.is_mx() { 1.0 } else { f32::from_le_bytes(self.scales[block]) }
    }
}

/// 128 codes of one row.
#[derive(Debug, Clone, Copy)]
pub struct Block<'a> {
    pub kind: Kind,
    pub codes: &'a [u8],
    /// E8M0, in the MX formats.
    pub scales: &'a [u8; GROUPS],
}

impl Block<'_> {
    /// `N` bytes from byte `offset` of the row's block. If it is shuffled, they must lie in one piece.
    #[inline(always)]
    pub fn bytes<const N: usize>(&self, offset: usize) -> [u8; N] {
        let start = offset / PIECE * PIECE * self.kind.interleave() + offset % PIECE;
        *self.codes[start..].first_chunk().expect("the offset is inside the block")
    }
}
