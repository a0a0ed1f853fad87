//! Reads fp16 weights.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::cast;
use tilehone_core::{Dtype, QuantScheme, Variant, WeightFormat};

use super::Block;
#[cfg(target_arch = "x86_64")]
use crate::isa::*;

pub const SCHEME: QuantScheme = WeightFormat::Unquantized.scheme_of(Variant { half: Dtype::F16, ..Variant::USUAL });
/// What the values that [`avx2`] gives must be multiplied by.
#[cfg(target_arch = "x86_64")]
pub const AVX2_UNIT: f32 = 1.0;

/// The value of an fp16, by selections that vectorise.
#[inline(always)]
pub fn widen(bits: u16) -> f32 {
    /// The difference of the two types' exponent biases, in an f32's exponent field.
    const REBIAS: u32 = (127 - 15) << 23;
    let magnitude = u32::from(bits & 0x7FFF);
    let normal = (magnitude << 13) + if magnitude >= 0x7C00 { 2 * REBIAS } else { REBIAS };
    let subnormal = (f32::from(bits & 0x3FF) / 16_777_216.0).to_bits();
    f32::from_bits(u32::from(bits >> 15) << 31 | if magnitude < 0x400 { subnormal } else { normal })
}

#[inline(always)]
pub fn portable(block: &Block<'_>, step: usize) -> [[f32; 4]; 2] {
    cast(cast::<_, [u16; 8]>(block.bytes::<16>(step * 16)).map(widen))
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx2(_isa: Avx2, block: &Block<'_>, step: usize) -> [__m256; 2] {
    let [low, high]: [__m128i; 2] = cast(block.bytes::<32>(step * 32));
    // SAFETY: a value of `Avx2` proves that the CPU has this instruction.
    unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx512(_isa: Avx512Bf16, _block: &Block<'_>, _step: usize) -> [__m512; 2] {
    unreachable!("bf16 cannot hold an fp16, so plans give such weights to an f32 engine")
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_fp16_is_widened_exactly() {
        for bits in 0..=u16::MAX {
            let (got, want) = (super::widen(bits), half::f16::from_bits(bits).to_f32());
            assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{bits:#x} gave {got}");
        }
    }
}
