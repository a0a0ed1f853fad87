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
/// The width of a group that is a whole row, however long.
pub const WHOLE_ROW: usize = 1 << 30;
/// The zero point of INT4 weights that have none of their own.
pub const INT4_ZERO: u8 = 8;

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
            linear: Some(WeightFormat::Fp8),
            aiter_quant_types: &["per_1x128", "per_128x128"],
        },
        /// e2m1, two to a byte, with an E8M0 scale per 1x32.
        Mxfp4 => WeightDescription {
            name: "mxfp4",
            scheme: QuantScheme { name: "mxfp4", element: Element::E2m1, scale: Scale::E8m0, group: (1, MX_GROUP), ue8m0: false },
            activations: &[ActivationFormat::Mxfp8, ActivationFormat::Mxfp4, ActivationFormat::Unquantized],
            linear: None,
            aiter_quant_types: &["per_1x32"],
        },
        /// e4m3 with an E8M0 scale per 1x32.
        Mxfp8 => WeightDescription {
            name: "mxfp8",
            scheme: QuantScheme { name: "mxfp8", element: Element::E4m3, scale: Scale::E8m0, group: (1, MX_GROUP), ue8m0: false },
            activations: &[ActivationFormat::Mxfp8, ActivationFormat::Unquantized],
            linear: Some(WeightFormat::Fp8),
            aiter_quant_types: &["per_1x32"],
        },
        /// Nibbles less a zero point, with a 16-bit scale per 32, 64 or 128 of a row. See [`Variant`].
        Int4 => WeightDescription {
            name: "int4",
            scheme: QuantScheme { name: "int4", element: Element::Int4, scale: Scale::Bf16, group: (1, 32), ue8m0: false },
            activations: &[ActivationFormat::Unquantized],
            linear: None,
            aiter_quant_types: &["per_1x32"],
        },
        /// e2m1, two to a byte, with an e4m3 scale per 1x16 and an f32 one for each matrix.
        Nvfp4 => WeightDescription {
            name: "nvfp4",
            scheme: QuantScheme { name: "nvfp4", element: Element::E2m1, scale: Scale::E4m3, group: (1, 16), ue8m0: false },
            activations: &[ActivationFormat::Unquantized],
            linear: None,
            aiter_quant_types: &["per_1x16"],
        },
        /// e4m3 with an f32 scale per row.
        Fp8Channel => WeightDescription {
            name: "fp8_channel",
            scheme: QuantScheme { name: "fp8_channel", element: Element::E4m3, scale: Scale::F32, group: (1, WHOLE_ROW), ue8m0: false },
            activations: &[ActivationFormat::Fp8, ActivationFormat::Unquantized],
            linear: Some(WeightFormat::Fp8Channel),
            aiter_quant_types: &["per_Token", "per_Tensor"],
        },
        /// e4m3 with an E8M0 scale per 32x32.
        Fp8Tiles => WeightDescription {
            name: "fp8_32x32",
            scheme: QuantScheme { name: "fp8_32x32", element: Element::E4m3, scale: Scale::E8m0, group: (MX_GROUP, MX_GROUP), ue8m0: false },
            activations: &[],
            linear: Some(WeightFormat::Fp8),
            aiter_quant_types: &["per_32x32"],
        },
        /// Values in the operator's own 16-bit type, bf16 or fp16.
        Unquantized => WeightDescription {
            name: "bf16",
            scheme: QuantScheme { name: "bf16", element: Element::Bf16, scale: Scale::None, group: (1, WHOLE_ROW), ue8m0: false },
            activations: &[ActivationFormat::Unquantized],
            linear: Some(WeightFormat::Unquantized),
            aiter_quant_types: &["No"],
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
        /// A nibble, from which a zero point is subtracted.
        Int4 => ElementDescription {
            bits: 4,
            // The sixteen values span twice this.
            largest: 7.5,
            label: "INT4",
            torch_dtypes: &["uint8", "int32"],
            aiter_dtype: "torch.int4",
        },
        /// bfloat16.
        Bf16 => ElementDescription {
            bits: 16,
            largest: half::bf16::MAX.to_f32_const(),
            label: "bf16",
            torch_dtypes: &["bfloat16"],
            aiter_dtype: "torch.bfloat16",
        },
        /// IEEE half precision.
        F16 => ElementDescription {
            bits: 16,
            largest: half::f16::MAX.to_f32_const(),
            label: "fp16",
            torch_dtypes: &["float16"],
            aiter_dtype: "torch.float16",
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
        /// That ratio as a bfloat16.
        Bf16 => ScaleDescription { bytes: 2, torch_dtypes: &["bfloat16"] },
        /// That ratio in IEEE half precision.
        F16 => ScaleDescription { bytes: 2, torch_dtypes: &["float16"] },
        /// That ratio as an [`E4m3`]. The matrix then has an f32 scale too, which brings these into range.
        E4m3 => ScaleDescription { bytes: 1, torch_dtypes: &["float8_e4m3fn", "uint8"] },
        /// The codes are the values.
        None => ScaleDescription { bytes: 0, torch_dtypes: &[] },
    }
}

/// What is known of a [`WeightFormat`].
#[derive(Debug, Clone, Copy)]
pub struct WeightDescription {
    /// The name in Python's `weights=`, in `--weights` and in outputs.
    pub name: &'static str,
    /// The codes and their scales.
    pub scheme: QuantScheme,
    /// The activation formats that run with such experts, the usual one first. With none, there are no such experts.
    pub activations: &'static [ActivationFormat],
    /// The format whose kernels and rows serve such a linear layer once it is packed, if it can be packed.
    pub linear: Option<WeightFormat>,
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

/// The choices that a format leaves to a checkpoint. They select no other main loop, so no table's key holds them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Variant {
    /// INT4's columns per scale: one of [`Variant::GROUPS`].
    pub group: usize,
    /// The type of INT4's scales, or of unquantised weights. It must be the tokens' too.
    pub half: Dtype,
    /// Whether INT4 has a zero point for each scale.
    pub zero_points: bool,
}

impl Variant {
    /// Kimi's INT4, bf16 weights, and every format that leaves no choice.
    pub const USUAL: Self = Self { group: 32, half: Dtype::Bf16, zero_points: false };
    /// The sizes of INT4's groups.
    pub const GROUPS: [usize; 3] = [32, 64, 128];

    /// The usual variant of `format` for tokens of `dtype`.
    pub const fn for_tokens(format: WeightFormat, dtype: Dtype) -> Self {
        if format.has_half() { Self { half: dtype, ..Self::USUAL } } else { Self::USUAL }
    }

    /// Every variant of `format`, the usual one first.
    pub fn all(format: WeightFormat) -> impl Iterator<Item = Self> + Clone {
        let with_half = |half| Self::GROUPS.into_iter().map(move |group| Self { group, half, zero_points: false });
        let all = [Dtype::Bf16, Dtype::F16].into_iter().flat_map(with_half);
        let all = all.flat_map(|plain| [plain, Self { zero_points: true, ..plain }]);
        all.filter(move |variant| format == WeightFormat::Int4 || *variant == Self::for_tokens(format, variant.half))
    }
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

    /// Every scheme that a quantiser makes. INT4's share a name, and the usual one is the first of them.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        let of_format = |format: WeightFormat| {
            Variant::all(format).filter(|variant| !variant.zero_points).map(move |variant| format.scheme_of(variant))
        };
        let of_weights = WeightFormat::ALL.into_iter().flat_map(of_format).filter(|scheme| scheme.scale != Scale::None);
        [Self::FP8_ROWS].into_iter().chain(of_weights).chain([Self::FP8_ROWS_UE8M0])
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

    /// The scheme of one of this format's variants.
    pub const fn scheme_of(self, variant: Variant) -> QuantScheme {
        let (usual, is_f16) = (self.scheme(), matches!(variant.half, Dtype::F16));
        match self {
            Self::Int4 => {
                QuantScheme { scale: if is_f16 { Scale::F16 } else { Scale::Bf16 }, group: (1, variant.group), ..usual }
            }
            Self::Unquantized if is_f16 => QuantScheme { element: Element::F16, ..usual },
            _ => usual,
        }
    }

    /// Whether [`Variant::half`] means anything for this format.
    pub const fn has_half(self) -> bool {
        matches!(self, Self::Int4 | Self::Unquantized)
    }

    /// Whether each matrix has an f32 scale on top of those of its groups.
    pub const fn has_global_scale(self) -> bool {
        matches!(self.scheme().scale, Scale::E4m3)
    }

    /// The formats that experts can have.
    pub fn of_experts() -> impl Iterator<Item = Self> + Clone {
        Self::ALL.into_iter().filter(|format| !format.activations().is_empty())
    }

    /// The formats that linear layers can have.
    pub fn of_linear_layers() -> impl Iterator<Item = Self> + Clone {
        Self::ALL.into_iter().filter(|format| format.describe().linear.is_some())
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
    /// The code that is nearest to `value`. INT4's zero point is [`INT4_ZERO`], which also stands for NaN.
    pub fn encode(self, value: f32) -> u16 {
        match self {
            Self::E4m3 => E4m3::from_f32(value).0.into(),
            Self::E2m1 => E2m1::from_f32(value).0.into(),
            Self::Int4 => (value.round_ties_even().clamp(-8.0, 7.0) as i16 + i16::from(INT4_ZERO)) as u16,
            Self::Bf16 => half::bf16::from_f32(value).to_bits(),
            Self::F16 => half::f16::from_f32(value).to_bits(),
        }
    }

    /// The value of the code in the low bits of `code`. INT4's zero point is [`INT4_ZERO`].
    pub const fn decode(self, code: u16) -> f32 {
        match self {
            Self::E4m3 => E4m3(code as u8).to_f32(),
            Self::E2m1 => E2m1(code as u8 & 0xF).to_f32(),
            Self::Int4 => (code & 0xF) as f32 - INT4_ZERO as f32,
            Self::Bf16 => half::bf16::from_bits(code).to_f32_const(),
            Self::F16 => half::f16::from_bits(code).to_f32_const(),
        }
    }
}

impl Scale {
    /// The bytes of the scale of a group whose largest magnitude is `ratio` times the largest code. A scale that would
    /// round to zero is 1, but for E8M0, which has no zero.
    pub fn encode(self, ratio: f32) -> Vec<u8> {
        let in_type = |dtype: Dtype| dtype.encode(&[if dtype.round(ratio) == 0.0 { 1.0 } else { ratio }]);
        match self {
            Self::F32 => in_type(Dtype::F32),
            Self::E8m0 => vec![E8m0::round_up(ratio).0],
            Self::Bf16 => in_type(Dtype::Bf16),
            Self::F16 => in_type(Dtype::F16),
            Self::E4m3 => match E4m3::from_f32(if ratio.is_finite() { ratio } else { f32::NAN }) {
                E4m3(0) => vec![E4m3::from_f32(1.0).0],
                E4m3(code) => vec![code],
            },
            Self::None => Vec::new(),
        }
    }

    /// The value of scale number `index` in `bytes`.
    pub fn decode(self, bytes: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
            Self::E8m0 => E8m0(bytes[index]).to_f32(),
            Self::Bf16 => Element::Bf16.decode(u16::from_le_bytes(bytes.as_chunks().0[index])),
            Self::F16 => Element::F16.decode(u16::from_le_bytes(bytes.as_chunks().0[index])),
            Self::E4m3 => E4m3(bytes[index]).to_f32(),
            Self::None => 1.0,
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
