//! Where a matrix's blocks of 128 codes and their scales lie.

use std::ops::Range;

use tilehone_core::{BLOCK, QuantScheme, WHOLE_ROW, WeightLayout};

use crate::formats::{Block, Kind, PIECE, int4};

/// The last block of a row of 16-bit weights, filled up with zeros.
pub type Tail = [u8; 2 * BLOCK];

/// A matrix as the kernels read it.
///
/// Tokens are zero past their last column, so a row's last block may run on into other codes and scales, if those are
/// finite and the slices hold them. 16-bit weights promise neither, so their last blocks are copied.
#[derive(Debug, Clone, Copy)]
pub struct Weights<'a> {
    pub kind: Kind,
    pub codes: &'a [u8],
    /// Bytes from one row's codes to the next's.
    pub row_bytes: usize,
    pub blocks: usize,
    scheme: QuantScheme,
    rows: usize,
    /// The scales of groups that are narrower than a row, and the bytes in one row of those.
    scales: &'a [u8],
    scale_row_bytes: usize,
    /// INT4's zero points, if it has any.
    zeros: &'a [u8],
    /// The scales of whole rows and of the whole matrix, which are applied to finished sums.
    row_scales: &'a [[u8; 4]],
    global_scale: Option<f32>,
    /// The first row of a tile, and the tails from that row on.
    tails: (usize, &'a [Tail]),
}

impl<'a> Weights<'a> {
    /// A matrix of `rows` that are stored `columns` apart.
    pub fn new(
        scheme: QuantScheme,
        layout: WeightLayout,
        [codes, scales]: [&'a [u8]; 2],
        [rows, columns]: [usize; 2],
    ) -> Self {
        let by_row = scheme.group.1 == WHOLE_ROW;
        Self {
            kind: Kind::new(scheme, layout),
            codes,
            row_bytes: scheme.row_bytes(columns),
            blocks: columns.div_ceil(BLOCK),
            scheme,
            rows,
            scales,
            scale_row_bytes: if by_row { 0 } else { scheme.scale_bytes(1, columns) },
            zeros: &[],
            row_scales: if by_row { scales.as_chunks().0 } else { &[] },
            global_scale: None,
            tails: (0, &[]),
        }
    }

    /// The same with zero points and a global f32 scale, each empty if there is none.
    pub fn with_extras(self, zeros: &'a [u8], global_scale: &[u8]) -> Self {
        Self { zeros, global_scale: global_scale.first_chunk().map(|&bytes| f32::from_le_bytes(bytes)), ..self }
    }

    /// Whether [`Weights::row`] needs tails.
    pub const fn is_ragged(&self) -> bool {
        self.kind.is_unquantized() && !self.row_bytes.is_multiple_of(size_of::<Tail>())
    }

    /// Copies the partial last blocks of some rows.
    pub fn copy_tails(&self, rows: Range<usize>) -> Vec<Tail> {
        let (mut tails, len) = (vec![[0; size_of::<Tail>()]; rows.len()], self.row_bytes % size_of::<Tail>());
        for (tail, row) in tails.iter_mut().zip(rows) {
            tail[..len].copy_from_slice(&self.codes[(row + 1) * self.row_bytes - len..][..len]);
        }
        tails
    }

    /// The same with the tails of the rows from `first`.
    pub const fn with_tails(self, first: usize, tails: &'a [Tail]) -> Self {
        Self { tails: (first, tails), ..self }
    }

    /// The same, where the compiler can see that `kind` is a constant.
    #[inline(always)]
    pub const fn specialized(&self, kind: Kind) -> Self {
        Self { kind, ..*self }
    }

    /// Rows past the end repeat the last, so tiles need no ragged edge.
    #[inline(always)]
    pub fn row(&self, row: usize) -> Row<'_> {
        let (row, kind) = (row.min(self.rows - 1), self.kind);
        let codes = &self.codes[row / kind.interleave() * kind.interleave() * self.row_bytes..];
        // Every row gets the same length, so that one bounds check serves several.
        let blocks = if kind.is_unquantized() { self.row_bytes / kind.block_bytes() } else { self.blocks };
        let len = blocks * kind.block_bytes() * kind.interleave() - (kind.interleave() - 1) * PIECE;
        let codes = &codes[row % kind.interleave() * PIECE..][..len];
        let first_scale = (row >> self.scheme.group.0.trailing_zeros()) * self.scale_row_bytes;
        let scale_bytes = match kind {
            Kind::Fp8 | Kind::ShuffledFp8 | Kind::Int4 => self.scale_row_bytes,
            _ => self.blocks * kind.scale_bytes(),
        };
        Row {
            kind,
            scheme: &self.scheme,
            codes,
            scales: &self.scales[first_scale..][..scale_bytes],
            zeros: self.zeros.get(first_scale / 2..).unwrap_or_default(),
            tail: self.tails.1.get(row.wrapping_sub(self.tails.0)).unwrap_or(&[0; _]),
        }
    }

    /// Applies the scales that decoding leaves out to the sums of the rows from `first`.
    pub fn finish(&self, first: usize, sums: &mut [f32]) {
        for (sum, &scale) in sums.iter_mut().zip(self.row_scales.get(first..).unwrap_or_default()) {
            *sum *= f32::from_le_bytes(scale);
        }
        if let Some(scale) = self.global_scale {
            sums.iter_mut().for_each(|sum| *sum *= scale);
        }
    }
}

/// One row of a matrix.
#[derive(Debug, Clone, Copy)]
pub struct Row<'a> {
    kind: Kind,
    scheme: &'a QuantScheme,
    codes: &'a [u8],
    scales: &'a [u8],
    zeros: &'a [u8],
    tail: &'a Tail,
}

impl<'a> Row<'a> {
    #[inline(always)]
    pub fn block(&self, block: usize) -> Block<'a> {
        let kind = self.kind;
        if kind.is_unquantized() {
            return Block::new(kind, self.codes.as_chunks().0.get(block).unwrap_or(self.tail), &[]);
        }
        let span = (kind.block_bytes() - PIECE) * kind.interleave() + PIECE;
        let codes = &self.codes[block * kind.block_bytes() * kind.interleave()..][..span];
        match kind {
            Kind::Int4 => {
                let groups = int4::Groups::read(self.scheme, self.scales.as_chunks().0, self.zeros, block);
                Block { groups, ..Block::new(kind, codes, &[]) }
            }
            _ if kind.decodes_scales() => {
                Block::new(kind, codes, &self.scales[block * kind.scale_bytes()..][..kind.scale_bytes()])
            }
            _ => Block::new(kind, codes, &[]),
        }
    }

    /// The block's own scale, if decoding leaves that out.
    #[inline(always)]
    pub fn block_scale(&self, block: usize) -> f32 {
        let scale = self.scales.as_chunks().0.get(block).filter(|_| !self.kind.decodes_scales());
        scale.map_or(1.0, |&bytes| f32::from_le_bytes(bytes))
    }
}
