//! Decodes e4m3 codes, and applies the E8M0 scale of each 32.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

#[cfg(target_arch = "x86_64")]
use bytemuck::cast;
use tilehone_core::{MX_GROUP, QuantScheme, WeightFormat};

use super::{Block, fp8};
use crate::isa::*;

pub const SCHEME: QuantScheme = WeightFormat::Mxfp8.scheme();
/// What the values that [`avx2`] gives must be multiplied by.
#[cfg(target_arch = "x86_64")]
pub const AVX2_UNIT: f32 = fp8::AVX2_UNIT;

#[inline(always)]
pub fn portable(block: &Block<'_>, step: usize) -> [[f32; 4]; 2] {
    let [low, high] = fp8::portable(block, step);
    let scale = Portable.splat(E8M0[usize::from(block.scales[step * 8 / MX_GROUP])]);
    [Portable.multiply(low, scale), Portable.multiply(high, scale)]
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx2(isa: Avx2, block: &Block<'_>, step: usize) -> [__m256; 2] {
    let ([low, high], scale) = (fp8::avx2(isa, block, step), isa.splat(E8M0[usize::from(block.scales[step / 2])]));
    [isa.multiply(low, scale), isa.multiply(high, scale)]
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx512(isa: Avx512Bf16, block: &Block<'_>, step: usize) -> [__m512; 2] {
    let [low, high] = fp8::avx512(isa, block, step);
    [scaled(isa, low, block.scales[2 * step]), scaled(isa, high, block.scales[2 * step + 1])]
}

/// 32 bf16s times their scale, by way of f32, which keeps zeros, overflow and NaN right.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn scaled(isa: Avx512Bf16, pairs: __m512, scale: u8) -> __m512 {
    // SAFETY: a value of `Avx512Bf16` proves that the CPU has these instructions.
    unsafe {
        let (pairs, scale, high) = (cast(pairs), isa.splat(E8M0[usize::from(scale)]), _mm512_set1_epi32(-1 << 16));
        let even = cast(isa.multiply(cast(_mm512_slli_epi32::<16>(pairs)), scale));
        let odd = cast(isa.multiply(cast(_mm512_and_si512(pairs, high)), scale));
        cast(_mm512_or_si512(_mm512_srli_epi32::<16>(even), _mm512_and_si512(odd, high)))
    }
}
