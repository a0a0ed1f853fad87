//! The formats as the kernels read them: in blocks of 128 codes of a row, with one decoder for each format.
//!
//! A decoder is a module with a function per instruction set, each as [`Isa::decode`](crate::isa::Isa::decode) says.

pub mod fp8;
pub mod mxfp4;
pub mod mxfp8;

use tilehone_core::{BLOCK, QuantScheme, Scale, Shuffle, WeightFormat, WeightLayout};

/// Bytes of a row that AITER's shuffle keeps together.
pub const PIECE: usize = Shuffle::PIECE_BYTES;
/// Bytes of scales that go with a block.
pub const SCALE_BYTES: usize = 4;

const _: () = {
    let mut format = 0;
    while format <= WeightFormat::Mxfp8 as usize {
        assert!(WeightFormat::ALL[format].scale_bytes(1, BLOCK) == SCALE_BYTES, "a block's scales must fill its room");
        format += 1;
    }
};

/// A format with the order of its codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Fp8,
    ShuffledFp8,
    Mxfp8,
    Mxfp4,
}

/// The item of this name in the decoder of a [`Kind`]. Once that is a constant, only its own arm is compiled in.
macro_rules! decoder {
    ($kind:expr, $($item:tt)*) => {{
        use $crate::formats::*;
        match $kind {
            Kind::Fp8 | Kind::ShuffledFp8 => fp8::$($item)*,
            Kind::Mxfp8 => mxfp8::$($item)*,
            Kind::Mxfp4 => mxfp4::$($item)*,
        }
    }};
}
pub(crate) use decoder;

impl Kind {
    pub const fn new(format: WeightFormat, layout: WeightLayout) -> Self {
        match (format, layout) {
            (WeightFormat::Fp8, WeightLayout::Plain) => Self::Fp8,
            (WeightFormat::Fp8, WeightLayout::Preshuffled) => Self::ShuffledFp8,
            (WeightFormat::Mxfp8, _) => Self::Mxfp8,
            (WeightFormat::Mxfp4, _) => Self::Mxfp4,
            _ => panic!("this format has no decoder"),
        }
    }

    /// The kind whose decoder reads activations that `scheme` has quantised.
    pub fn of_activations(scheme: QuantScheme) -> Self {
        let is_alike =
            |format: &WeightFormat| (format.scheme().element, format.scheme().scale) == (scheme.element, scheme.scale);
        let format = WeightFormat::ALL.into_iter().find(is_alike).expect("activations use a weight format's codes");
        Self::new(format, WeightLayout::Plain)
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
    pub const fn scheme(self) -> QuantScheme {
        decoder!(self, SCHEME)
    }

    /// Whether the decoder applies the scales. If not, a block has one f32, which is applied to its sum.
    #[inline(always)]
    pub const fn decodes_scales(self) -> bool {
        match self.scheme().scale {
            Scale::F32 => false,
            _ => true,
        }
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
    /// Zeros, unless the decoder applies the scales.
    pub scales: &'a [u8; SCALE_BYTES],
}

impl Block<'_> {
    /// `N` bytes from byte `offset` of the row's block. If it is shuffled, they must lie in one piece.
    #[inline(always)]
    pub fn bytes<const N: usize>(&self, offset: usize) -> [u8; N] {
        let start = offset / PIECE * PIECE * self.kind.interleave() + offset % PIECE;
        *self.codes[start..].first_chunk().expect("the offset is inside the block")
    }
}
