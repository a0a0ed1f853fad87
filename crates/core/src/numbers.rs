//! The types of single numbers, converted the slow and obvious way.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// FP8 e4m3fn: bias 7, largest 448, no infinity, and NaN at 0x7F and 0xFF.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct E4m3(pub u8);

impl E4m3 {
    /// The largest value.
    pub const MAX: f32 = 448.0;

    /// The nearest code, ties to even. Saturates at 448, and keeps the sign of what rounds to zero.
    pub fn from_f32(value: f32) -> Self {
        let magnitude = if value.is_nan() { 0x7F } else { nearest_code(value.abs().min(Self::MAX), -6, 3) };
        Self(u8::from(value.is_sign_negative()) << 7 | magnitude)
    }

    /// The value.
    pub const fn to_f32(self) -> f32 {
        let magnitude = if self.is_nan() { f32::NAN } else { code_value(self.0 & 0x7F, -6, 3) };
        if self.0 & 0x80 == 0 { magnitude } else { -magnitude }
    }

    /// Whether this is one of the two NaNs.
    pub const fn is_nan(self) -> bool {
        self.0 & 0x7F == 0x7F
    }
}

/// FP4 e2m1, in the low nibble: a sign, and 0, 0.5, 1, 1.5, 2, 3, 4 or 6.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct E2m1(pub u8);

impl E2m1 {
    /// The largest value.
    pub const MAX: f32 = 6.0;

    /// The nearest code, ties to even. Saturates at 6, as NaN does, and keeps the sign of what rounds to zero.
    pub fn from_f32(value: f32) -> Self {
        Self(u8::from(value.is_sign_negative()) << 3 | nearest_code(value.abs().min(Self::MAX), 0, 1))
    }

    /// The value.
    pub const fn to_f32(self) -> f32 {
        let magnitude = code_value(self.0 & 7, 0, 1);
        if self.0 & 8 == 0 { magnitude } else { -magnitude }
    }
}

/// An MX scale: byte `b` is 2^(b - 127), and 255 is NaN.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct E8m0(pub u8);

impl E8m0 {
    /// The scale 1.
    pub const ONE: Self = Self(127);

    /// AITER's rule: the exponent field of `value`, plus 1 if any mantissa bit is set. Infinity and NaN give NaN.
    pub const fn round_up(value: f32) -> Self {
        let bits = value.to_bits();
        Self(((bits >> 23) as u8).saturating_add((bits & 0x7F_FFFF != 0) as u8))
    }

    /// The value.
    pub const fn to_f32(self) -> f32 {
        match self.0 {
            0 => f32::MIN_POSITIVE / 2.0,
            255 => f32::NAN,
            byte => f32::from_bits((byte as u32) << 23),
        }
    }
}

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

/// The unsigned code nearest to `magnitude`, in a format whose smallest normal number is 2^`least_exponent`.
fn nearest_code(magnitude: f32, least_exponent: i32, mantissa_bits: i32) -> u8 {
    let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(least_exponent);
    let steps = (magnitude * power_of_two(mantissa_bits - exponent)).round_ties_even() as i32;
    (((exponent - least_exponent) << mantissa_bits) + steps) as u8
}

const fn code_value(code: u8, least_exponent: i32, mantissa_bits: i32) -> f32 {
    let field = code as i32 >> mantissa_bits;
    let binades = if field == 0 { 0 } else { field - 1 };
    (code as i32 - (binades << mantissa_bits)) as f32 * power_of_two(least_exponent + binades - mantissa_bits)
}

/// A floating-point element type. Operators take and give the 16-bit ones; biases and `quantize` also take `F32`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Dtype {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
}

impl Dtype {
    /// Every type, in the order of their numbers.
    pub const ALL: [Self; 3] = [Self::Bf16, Self::F16, Self::F32];

    /// The name in outputs.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
        }
    }

    /// Bytes per element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    pub(crate) fn require_16_bits(self, name: &'static str) -> Result<()> {
        if self == Self::F32 { Err(Error::operand(name, "is f32, but must be bf16 or f16")) } else { Ok(()) }
    }

    /// The nearest value of this type, ties to even.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::Bf16 => bf16::from_f32(value).to_f32(),
            Self::F16 => f16::from_f32(value).to_f32(),
            Self::F32 => value,
        }
    }

    /// The bytes of `values`, each rounded to this type.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        match self {
            Self::Bf16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
            Self::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
            Self::F32 => bytemuck::cast_slice(values).to_vec(),
        }
    }

    /// The values of the whole elements in `bytes`, which need no alignment.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::Bf16 => bytes.as_chunks().0.iter().map(|&pair| bf16::from_le_bytes(pair).to_f32()).collect(),
            Self::F16 => bytes.as_chunks().0.iter().map(|&pair| f16::from_le_bytes(pair).to_f32()).collect(),
            Self::F32 => bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_code_survives_a_round_trip() {
        for code in 0..=255 {
            assert_eq!(E4m3::from_f32(E4m3(code).to_f32()), E4m3(code));
            assert_eq!(E2m1::from_f32(E2m1(code & 15).to_f32()), E2m1(code & 15));
        }
        for byte in 1..=255 {
            assert_eq!(E8m0::round_up(E8m0(byte).to_f32()), E8m0(byte));
        }
    }

    #[test]
    fn codes_have_their_published_values() {
        assert_eq!([0, 1, 2, 3, 4, 5, 6, 7].map(|code| E2m1(code).to_f32()), [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]);
        assert_eq!([1, 8, 0x38, 0xFE].map(|code| E4m3(code).to_f32()), [1.0 / 512.0, 1.0 / 64.0, 1.0, -448.0]);
        assert_eq!(f64::from(E8m0(0).to_f32()), 0.5f64.powi(127));
    }

    #[test]
    fn ties_go_to_the_even_code_and_overflow_saturates() {
        for low in 0..0x7E {
            let tie = E4m3(low).to_f32().midpoint(E4m3(low + 1).to_f32());
            assert_eq!(
                [tie.next_down(), tie, tie.next_up()].map(|x| E4m3::from_f32(x).0),
                [low, low + low % 2, low + 1]
            );
        }
        assert_eq!(E4m3::from_f32(f32::NEG_INFINITY), E4m3(0xFE));
        assert_eq!([0.25, 0.75, 2.5, 5.0, 100.0, -0.1].map(|x| E2m1::from_f32(x).0), [0, 2, 4, 6, 7, 8]);
    }
}
