//! One description of each format. Sizes, names, AITER's spellings, the kernels' constants and Python's checks all
//! follow from it.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::accuracy::Tolerance;
use crate::{Dtype, E2m1, E4m3, E8m0, Error, Result};

/// Elements along an axis that share one FP8 scale. It is also the step in which every kernel walks K.
pub const BLOCK: usize = 128;
/// Elements along a row that share one E8M0 scale.
pub const MX_GROUP: usize = 32;

/// Declares an enum, the list of its variants and a description of each, so that the three cannot disagree.
macro_rules! described {
    ($(#[$doc:meta])* $name:ident: $description:ty { $($(#[$line:meta])* $variant:ident => $value:expr,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum $name { $($(#[$line])* $variant,)* }

        impl $name {
            /// Every variant, in the order of their numbers.
            pub const ALL: [Self; [$($name::$variant),*].len()] = [$(Self::$variant),*];

            /// What is known of this variant.
            #[inline(always)]
            pub const fn describe(self) -> $description {
                match self { $(Self::$variant => $value,)* }
            }
        }
    };
}

described! {
    /// How weights are stored.
    WeightFormat: WeightDescription {
        /// e4m3 with an f32 scale per 128x128.
        Fp8 => WeightDescription {
            name: "fp8",
            scheme: QuantScheme { name: "fp8_128x128", element: Element::E4m3, scale: Scale::F32, group: (BLOCK, BLOCK), ue8m0: false },
            activations: &[ActivationFormat::Fp8],
            aiter_quant_types: &["per_1x128", "per_128x128"],
        },
        /// e2m1, two to a byte, with an E8M0 scale per 1x32.
        Mxfp4 => WeightDescription {
            name: "mxfp4",
            scheme: QuantScheme { name: "mxfp4", element: Element::E2m1, scale: Scale::E8m0, group: (1, MX_GROUP), ue8m0: false },
            activations: &[ActivationFormat::Mxfp8, ActivationFormat::Mxfp4, ActivationFormat::Unquantized],
            aiter_quant_types: &["per_1x32"],
        },
        /// e4m3 with an E8M0 scale per 1x32.
        Mxfp8 => WeightDescription {
            name: "mxfp8",
            scheme: QuantScheme { name: "mxfp8", element: Element::E4m3, scale: Scale::E8m0, group: (1, MX_GROUP), ue8m0: false },
            activations: &[ActivationFormat::Mxfp8, ActivationFormat::Unquantized],
            aiter_quant_types: &["per_1x32"],
        },
    }
}

described! {
    /// What a MoE quantises its tokens and its intermediate to.
    ActivationFormat: ActivationDescription {
        /// e4m3 with an f32 scale per 1x128.
        Fp8 => ActivationDescription {
            name: "fp8",
            scheme: Some(QuantScheme::FP8_ROWS),
            tolerance: Tolerance { row: 0.06, cosine: Some(0.001) },
        },
        /// e4m3 with an E8M0 scale per 1x32.
        Mxfp8 => ActivationDescription {
            name: "mxfp8",
            scheme: Some(WeightFormat::Mxfp8.scheme()),
            tolerance: Tolerance { row: 0.06, cosine: Some(0.001) },
        },
        /// e2m1 with an E8M0 scale per 1x32.
        Mxfp4 => ActivationDescription {
            name: "mxfp4",
            scheme: Some(WeightFormat::Mxfp4.scheme()),
            tolerance: Tolerance { row: 0.25, cosine: Some(0.02) },
        },
        /// Left in the operator's 16-bit type.
        Unquantized => ActivationDescription {
            name: "bf16",
            scheme: None,
            tolerance: Tolerance { row: 0.01, cosine: None },
        },
    }
}

described! {
    /// The type of one stored code. Where a byte holds several, the first is in its low bits.
    Element: ElementDescription {
        /// [`E4m3`].
        E4m3 => ElementDescription {
            bits: 8,
            largest: E4m3::MAX,
            label: "FP8",
            torch_dtypes: &["float8_e4m3fn", "uint8"],
            aiter_dtype: "torch.float8_e4m3fn",
        },
        /// [`E2m1`].
        E2m1 => ElementDescription {
            bits: 4,
            largest: E2m1::MAX,
            label: "FP4",
            torch_dtypes: &["uint8", "int8", "float4_e2m1fn_x2"],
            aiter_dtype: "torch.float4_e2m1fn_x2",
        },
    }
}

described! {
    /// The type of a scale, which multiplies the codes of its group.
    Scale: ScaleDescription {
        /// The group's largest magnitude over the largest code.
        F32 => ScaleDescription { bytes: 4, torch_dtypes: &["float32"] },
        /// That ratio rounded up to a power of two, as an [`E8m0`].
        E8m0 => ScaleDescription { bytes: 1, torch_dtypes: &["uint8", "float8_e8m0fnu"] },
    }
}

/// What is known of a [`WeightFormat`].
#[derive(Debug, Clone, Copy)]
pub struct WeightDescription {
    /// The name in Python's `weights=`, in `--weights` and in outputs.
    pub name: &'static str,
    /// The codes and their scales.
    pub scheme: QuantScheme,
    /// The activation formats that run with these weights, the usual one first.
    pub activations: &'static [ActivationFormat],
    /// The members of AITER's `QuantType` that mean these groups. The first is the one that we write.
    pub aiter_quant_types: &'static [&'static str],
}

/// What is known of an [`ActivationFormat`].
#[derive(Debug, Clone, Copy)]
pub struct ActivationDescription {
    /// The name in Python's `activations=` and in `--activations`.
    pub name: &'static str,
    /// The quantiser that makes such activations, if they are quantised.
    pub scheme: Option<QuantScheme>,
    /// A MoE's limits. The wide ones allow for roundings that flip when the intermediate is requantised.
    pub tolerance: Tolerance,
}

/// What is known of an [`Element`].
#[derive(Debug, Clone, Copy)]
pub struct ElementDescription {
    /// Bits in a code.
    pub bits: usize,
    /// The largest value.
    pub largest: f32,
    /// What messages call it.
    pub label: &'static str,
    /// The torch types that may hold such codes. The first is the one that we make.
    pub torch_dtypes: &'static [&'static str],
    /// The spelling in AITER's `q_dtype_w` and `q_dtype_a` columns.
    pub aiter_dtype: &'static str,
}

/// What is known of a [`Scale`].
#[derive(Debug, Clone, Copy)]
pub struct ScaleDescription {
    /// Bytes in a scale.
    pub bytes: usize,
    /// The torch types that may hold such scales. The first is the one that we make.
    pub torch_dtypes: &'static [&'static str],
}

/// A way to quantise a matrix. A last group may be partial, and then has its own scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct QuantScheme {
    /// The name that Python's `quantize` takes.
    pub name: &'static str,
    /// The type of the codes.
    pub element: Element,
    /// The type of the scales.
    pub scale: Scale,
    /// The rows and columns that share a scale.
    pub group: (usize, usize),
    /// Whether f32 scales are rounded up to powers of two, as a checkpoint's `scale_fmt: ue8m0` asks of activations.
    pub ue8m0: bool,
}

impl QuantScheme {
    /// The scheme of FP8 activations: e4m3 with an f32 scale per 128 of a row.
    pub const FP8_ROWS: Self = Self { name: "fp8_1x128", group: (1, BLOCK), ..WeightFormat::Fp8.scheme() };

    /// The same with scales that are powers of two.
    pub const FP8_ROWS_UE8M0: Self = Self { name: "fp8_1x128_ue8m0", ue8m0: true, ..Self::FP8_ROWS };

    /// The scheme of FP8 activations, with either kind of scale.
    pub const fn fp8_rows(ue8m0: bool) -> Self {
        if ue8m0 { Self::FP8_ROWS_UE8M0 } else { Self::FP8_ROWS }
    }

    /// The scale that is stored for a group whose largest magnitude is `ratio` times the largest code, before a type
    /// such as E8M0 rounds it.
    #[inline(always)]
    pub const fn scale_for(self, ratio: f32) -> f32 {
        const FRACTION: u32 = 0x7F_FFFF;
        if self.ue8m0 && ratio.is_finite() { f32::from_bits((ratio.to_bits() + FRACTION) & !FRACTION) } else { ratio }
    }

    /// Every scheme.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        [Self::FP8_ROWS].into_iter().chain(WeightFormat::ALL.map(WeightFormat::scheme)).chain([Self::FP8_ROWS_UE8M0])
    }

    /// Bytes of codes in a row of `columns` values.
    #[inline(always)]
    pub const fn row_bytes(self, columns: usize) -> usize {
        (columns * self.element.describe().bits).div_ceil(8)
    }

    /// The rows and columns of a matrix's scales.
    pub const fn scale_shape(self, rows: usize, columns: usize) -> [usize; 2] {
        [rows.div_ceil(self.group.0), columns.div_ceil(self.group.1)]
    }

    /// Bytes of a matrix's scales.
    pub const fn scale_bytes(self, rows: usize, columns: usize) -> usize {
        let [rows, columns] = self.scale_shape(rows, columns);
        rows * columns * self.scale.describe().bytes
    }
}

impl WeightFormat {
    /// See [`WeightDescription::name`].
    pub const fn name(self) -> &'static str {
        self.describe().name
    }

    /// See [`WeightDescription::scheme`].
    #[inline(always)]
    pub const fn scheme(self) -> QuantScheme {
        self.describe().scheme
    }

    /// See [`WeightDescription::activations`].
    pub const fn activations(self) -> &'static [ActivationFormat] {
        self.describe().activations
    }

    /// See [`QuantScheme::row_bytes`].
    pub const fn row_bytes(self, columns: usize) -> usize {
        self.scheme().row_bytes(columns)
    }

    /// See [`QuantScheme::scale_bytes`].
    pub const fn scale_bytes(self, rows: usize, columns: usize) -> usize {
        self.scheme().scale_bytes(rows, columns)
    }
}

impl FromStr for WeightFormat {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        by_name("weights", text, Self::ALL, Self::name)
    }
}

impl ActivationFormat {
    /// See [`ActivationDescription::name`].
    pub const fn name(self) -> &'static str {
        self.describe().name
    }

    /// See [`ActivationDescription::scheme`].
    pub const fn scheme(self) -> Option<QuantScheme> {
        self.describe().scheme
    }
}

impl Element {
    /// The code that is nearest to `value`.
    pub fn encode(self, value: f32) -> u8 {
        match self {
            Self::E4m3 => E4m3::from_f32(value).0,
            Self::E2m1 => E2m1::from_f32(value).0,
        }
    }

    /// The value of the code in the low bits of `code`.
    pub const fn decode(self, code: u8) -> f32 {
        match self {
            Self::E4m3 => E4m3(code).to_f32(),
            Self::E2m1 => E2m1(code & 0xF).to_f32(),
        }
    }
}

impl Scale {
    /// The bytes of the scale of a group whose largest magnitude is `ratio` times the largest code.
    pub fn encode(self, ratio: f32) -> Vec<u8> {
        match self {
            Self::F32 => Dtype::F32.encode(&[if ratio == 0.0 { 1.0 } else { ratio }]),
            Self::E8m0 => vec![E8m0::round_up(ratio).0],
        }
    }

    /// The value of scale number `index` in `bytes`.
    pub fn decode(self, bytes: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
            Self::E8m0 => E8m0(bytes[index]).to_f32(),
        }
    }
}

/// The one of `choices` that is called `text`. The error names the `argument` and lists them all.
pub fn by_name<T: Copy>(
    argument: &'static str,
    text: &str,
    choices: impl IntoIterator<Item = T> + Clone,
    name: impl Fn(T) -> &'static str,
) -> Result<T> {
    choices.clone().into_iter().find(|&choice| name(choice) == text).ok_or_else(|| {
        let names: Vec<_> = choices.into_iter().map(&name).collect();
        Error::operand(argument, format!("is `{text}`, but must be one of {}", names.join(", ")))
    })
}
