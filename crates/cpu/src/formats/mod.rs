//! The formats as the kernels read them: in blocks of 128 codes of a row, with one decoder for each format.
//!
//! A decoder is a module with a function per instruction set, each as [`Isa::decode`](crate::isa::Isa::decode) says.

pub mod bf16;
pub mod fp16;
pub mod fp8;
pub mod int4;
pub mod mxfp4;
pub mod mxfp8;
pub mod nvfp4;

use tilehone_core::{BLOCK, Element, QuantScheme, Scale, Shuffle, WeightLayout};

/// Bytes of a row that AITER's shuffle keeps together.
pub const PIECE: usize = Shuffle::PIECE_BYTES;

/// A format with the order of its codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Fp8,
    ShuffledFp8,
    Mxfp8,
    Mxfp4,
    Int4,
    Nvfp4,
    Bf16,
    Fp16,
}

/// The item of this name in the decoder of a [`Kind`]. Once that is a constant, only its own arm is compiled in.
macro_rules! decoder {
    ($kind:expr, $($item:tt)*) => {{
        use $crate::formats::*;
        match $kind {
            Kind::Fp8 | Kind::ShuffledFp8 => fp8::$($item)*,
            Kind::Mxfp8 => mxfp8::$($item)*,
            Kind::Mxfp4 => mxfp4::$($item)*,
            Kind::Int4 => int4::$($item)*,
            Kind::Nvfp4 => nvfp4::$($item)*,
            Kind::Bf16 => bf16::$($item)*,
            Kind::Fp16 => fp16::$($item)*,
        }
    }};
}
pub(crate) use decoder;

impl Kind {
    /// The kind that reads weights or activations in `scheme`.
    pub const fn new(scheme: QuantScheme, layout: WeightLayout) -> Self {
        match (scheme.element, scheme.scale, layout) {
            (Element::E4m3, Scale::E8m0, _) => Self::Mxfp8,
            (Element::E4m3, _, WeightLayout::Plain) => Self::Fp8,
            (Element::E4m3, _, WeightLayout::Preshuffled) => Self::ShuffledFp8,
            (Element::E2m1, Scale::E8m0, _) => Self::Mxfp4,
            (Element::E2m1, ..) => Self::Nvfp4,
            (Element::Int4, ..) => Self::Int4,
            (Element::Bf16, ..) => Self::Bf16,
            (Element::F16, ..) => Self::Fp16,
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
            Self::Int4 => work(Self::Int4),
            Self::Nvfp4 => work(Self::Nvfp4),
            Self::Bf16 => work(Self::Bf16),
            Self::Fp16 => work(Self::Fp16),
        }
    }

    #[inline(always)]
    pub const fn scheme(self) -> QuantScheme {
        decoder!(self, SCHEME)
    }

    /// Whether the decoder applies the scales. If not, a block may have one f32, which is applied to its sum.
    #[inline(always)]
    pub const fn decodes_scales(self) -> bool {
        !matches!(self.scheme().scale, Scale::F32)
    }

    #[inline(always)]
    pub const fn is_unquantized(self) -> bool {
        matches!(self, Self::Bf16 | Self::Fp16)
    }

    /// Bytes of a block's scales.
    #[inline(always)]
    pub const fn scale_bytes(self) -> usize {
        BLOCK.div_ceil(self.scheme().group.1) * self.scheme().scale.describe().bytes
    }

    #[inline(always)]
    pub const fn block_bytes(self) -> usize {
        self.scheme().row_bytes(BLOCK)
    }

    /// How many rows have their pieces interleaved.
    #[inline(always)]
    pub const fn interleave(self) -> usize {
        if matches!(self, Self::ShuffledFp8) { Shuffle::TILE_ROWS } else { 1 }
    }
}

/// 128 codes of one row.
#[derive(Debug, Clone, Copy)]
pub struct Block<'a> {
    pub kind: Kind,
    pub codes: &'a [u8],
    /// The scales, if they are bytes that the decoder applies.
    pub scales: &'a [u8],
    /// INT4's scales and zero points.
    pub groups: int4::Groups,
}

impl<'a> Block<'a> {
    #[inline(always)]
    pub fn new(kind: Kind, codes: &'a [u8], scales: &'a [u8]) -> Self {
        Self { kind, codes, scales, groups: int4::Groups::default() }
    }

    /// `N` bytes from byte `offset` of the row's block. If it is shuffled, they must lie in one piece.
    #[inline(always)]
    pub fn bytes<const N: usize>(&self, offset: usize) -> [u8; N] {
        let start = offset / PIECE * PIECE * self.kind.interleave() + offset % PIECE;
        *self.codes[start..].first_chunk().expect("the offset is inside the block")
    }
}
