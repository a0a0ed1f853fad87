//! How each format's experts are packed, and the decoder that reads them. `panel.cuh` gives the layout.
//!
//! A decoder is a header that kernels include as `decoder.cuh`. `e4m3.cuh` lists what it must define.

use tilehone_core::{BLOCK, WeightFormat};

use crate::runtime::Source;

/// Where packed weights keep their scales.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scaling {
    /// Apart from the codes, as an f32 for each block, which is applied to its sum.
    BlockScales,
    /// In the codes themselves, with an f32 factor for each row.
    Folded,
    /// Beside each group of codes, for the decoder to apply.
    GroupScales,
}

struct Description {
    decoder: &'static str,
    /// Whether the FP8 MMAs take the codes as they are stored.
    is_native: bool,
    /// The forms that packing can choose, the fastest first. Each has the bytes of scales that follow 128 codes.
    forms: &'static [(Scaling, usize)],
}

const fn describe(format: WeightFormat) -> Description {
    use Scaling::{BlockScales, Folded, GroupScales};
    let (e4m3, e2m1) = (include_str!("e4m3.cuh"), include_str!("e2m1.cuh"));
    match format {
        WeightFormat::Fp8 => Description { decoder: e4m3, is_native: true, forms: &[(BlockScales, 0)] },
        WeightFormat::Mxfp8 => Description { decoder: e4m3, is_native: true, forms: &[(Folded, 0), (GroupScales, 4)] },
        WeightFormat::Mxfp4 => Description { decoder: e2m1, is_native: false, forms: &[(Folded, 2), (GroupScales, 4)] },
        _ => panic!("this format has no decoder"),
    }
}

/// One form of a format's packed weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Panels {
    pub format: WeightFormat,
    pub scaling: Scaling,
    scale_bytes: usize,
}

impl Panels {
    /// Weight rows per panel.
    pub const ROWS: usize = 256;

    /// The forms that packing can choose for a format, the fastest first.
    pub fn all(format: WeightFormat) -> impl Iterator<Item = Self> {
        describe(format).forms.iter().map(move |&(scaling, scale_bytes)| Self { format, scaling, scale_bytes })
    }

    /// The form that packing prefers, and that rows are tuned on.
    pub fn fastest(format: WeightFormat) -> Self {
        Self::all(format).next().expect("every format has a form")
    }

    pub fn is_folded(self) -> bool {
        self.scaling == Scaling::Folded
    }

    /// See [`Description::is_native`].
    pub const fn is_native(self) -> bool {
        describe(self.format).is_native
    }

    /// An expert's panels in each GEMM: its tiles of rows, and its K blocks. The first has gate and up in each tile.
    pub const fn counts(model_dim: usize, inter_dim: usize) -> [[usize; 2]; 2] {
        let inter_blocks = inter_dim.div_ceil(BLOCK);
        [[inter_blocks, model_dim.div_ceil(BLOCK)], [model_dim.div_ceil(Self::ROWS), inter_blocks]]
    }

    /// Bytes of one panel.
    pub const fn bytes(self) -> usize {
        Self::ROWS * (self.format.row_bytes(BLOCK) + self.scale_bytes)
    }

    /// Bytes of the f32s that go with each panel, and of those that go with each tile of rows.
    pub const fn factor_bytes(self) -> [usize; 2] {
        match self.scaling {
            Scaling::BlockScales => [16, 0],
            Scaling::Folded | Scaling::GroupScales => [0, 4 * Self::ROWS],
        }
    }

    /// Gives a kernel the decoder, and the macros of `panel.cuh`.
    pub fn define(self, source: Source) -> Source {
        source
            .decoding(self.format, describe(self.format).decoder)
            .define("CODE_BITS", self.format.scheme().element.describe().bits)
            .define("ROW_SCALE_BYTES", self.scale_bytes)
            .define("NATIVE", self.is_native())
            .define("BLOCK_SCALES", self.scaling == Scaling::BlockScales)
            .define("FOLDED", self.is_folded())
            .define("GROUP_SCALES", self.scaling == Scaling::GroupScales)
    }
}
