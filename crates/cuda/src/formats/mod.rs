//! How each format's experts are packed, and the decoder that reads them. `panel.cuh` gives the layout.
//!
//! A decoder is a header that kernels include as `decoder.cuh`. `e4m3.cuh` lists what it must define.

use tilehone_core::{BLOCK, QuantScheme, Scale, Variant, WeightFormat};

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
    /// In an f32 factor for each row, which is all that the format has, if it has any.
    RowScales,
}

struct Description {
    decoder: &'static str,
    /// Whether MMAs take the codes as they are stored.
    is_native: bool,
    /// The forms that packing can choose, the fastest first.
    forms: &'static [Scaling],
}

const fn describe(format: WeightFormat) -> Description {
    use Scaling::{BlockScales, Folded, GroupScales, RowScales};
    let e4m3 = include_str!("e4m3.cuh");
    let (decoder, is_native, forms): (_, _, &[_]) = match format {
        WeightFormat::Fp8 => (e4m3, true, &[BlockScales]),
        WeightFormat::Mxfp8 => (e4m3, true, &[Folded, GroupScales]),
        WeightFormat::Mxfp4 => (include_str!("e2m1.cuh"), false, &[Folded, GroupScales]),
        WeightFormat::Int4 => (include_str!("int4.cuh"), false, &[GroupScales]),
        WeightFormat::Nvfp4 => (include_str!("nvfp4.cuh"), false, &[GroupScales]),
        WeightFormat::Fp8Channel => (e4m3, true, &[RowScales]),
        WeightFormat::Unquantized => (include_str!("half.cuh"), true, &[RowScales]),
        WeightFormat::Fp8Tiles => (e4m3, true, &[]),
    };
    Description { decoder, is_native, forms }
}

/// One form of a format's packed weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Panels {
    pub format: WeightFormat,
    pub variant: Variant,
    pub scaling: Scaling,
}

impl Panels {
    /// Weight rows per panel.
    pub const ROWS: usize = 256;

    /// The forms that packing can choose for a format, the fastest first.
    pub fn all(format: WeightFormat) -> impl Iterator<Item = Self> {
        Variant::all(format).flat_map(move |variant| Self::of_variant(format, variant))
    }

    /// Those of one variant.
    pub fn of_variant(format: WeightFormat, variant: Variant) -> impl Iterator<Item = Self> {
        describe(format).forms.iter().map(move |&scaling| Self { format, variant, scaling })
    }

    /// The form that packing prefers, and that rows are tuned on.
    pub fn fastest(format: WeightFormat) -> Self {
        Self::all(format).next().expect("every format of experts has a form")
    }

    pub fn is_fastest(self) -> bool {
        self.scaling == Self::fastest(self.format).scaling
    }

    pub const fn scheme(self) -> QuantScheme {
        self.format.scheme_of(self.variant)
    }

    /// Bits in a code.
    pub const fn bits(self) -> usize {
        self.scheme().element.describe().bits
    }

    /// Whether the decoder applies E8M0 scales, whose range only bf16 has.
    pub fn has_mx_scales(self) -> bool {
        self.scaling == Scaling::GroupScales && self.scheme().scale == Scale::E8m0
    }

    /// The scales in 128 codes of a row.
    const fn groups(self) -> usize {
        BLOCK.div_ceil(self.scheme().group.1)
    }

    /// Bytes of scales and zero points that go with 128 codes of a row.
    const fn scale_bytes(self) -> usize {
        match self.scaling {
            Scaling::GroupScales => {
                self.groups() * (self.scheme().scale.describe().bytes + self.variant.zero_points as usize)
            }
            // Each group has a nibble, which says how far it is raised.
            Scaling::Folded if self.bits() == 4 => self.groups() / 2,
            Scaling::Folded | Scaling::BlockScales | Scaling::RowScales => 0,
        }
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
        Self::ROWS * (self.format.row_bytes(BLOCK) + self.scale_bytes())
    }

    /// Bytes of the f32s that go with each panel, and of those that go with each tile of rows.
    pub const fn factor_bytes(self) -> [usize; 2] {
        match self.scaling {
            Scaling::BlockScales => [16, 0],
            Scaling::Folded | Scaling::GroupScales | Scaling::RowScales => [0, 4 * Self::ROWS],
        }
    }

    /// Gives a kernel the decoder, and the macros of `panel.cuh`.
    pub fn define(self, source: Source) -> Source {
        source
            .decoding(self.format, describe(self.format).decoder)
            .define("CODE_BITS", self.bits())
            .define("SCALE", self.scheme().scale as usize)
            .define("GROUPS", self.groups())
            .define("ZERO_POINTS", self.variant.zero_points)
            .define("ROW_SCALE_BYTES", self.scale_bytes())
            .define("NATIVE", self.is_native())
            .define("BLOCK_SCALES", self.scaling == Scaling::BlockScales)
            .define("FOLDED", self.is_folded())
            .define("GROUP_SCALES", self.scaling == Scaling::GroupScales)
    }
}
