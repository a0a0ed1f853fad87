//! Reads bf16 weights.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::cast;
use tilehone_core::{QuantScheme, WeightFormat};

use super::Block;
#[cfg(target_arch = "x86_64")]
use crate::isa::*;

pub const SCHEME: QuantScheme = WeightFormat::Unquantized.scheme();
/// What the values that [`avx2`] gives must be multiplied by.
#[cfg(target_arch = "x86_64")]
pub const AVX2_UNIT: f32 = 1.0;

#[inline(always)]
pub fn widen(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
pub fn portable(block: &Block<'_>, step: usize) -> [[f32; 4]; 2] {
    cast(cast::<_, [u16; 8]>(block.bytes::<16>(step * 16)).map(widen))
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx2(_isa: Avx2, block: &Block<'_>, step: usize) -> [__m256; 2] {
    let [low, high]: [__m128i; 2] = cast(block.bytes::<32>(step * 32));
    // SAFETY: a value of `Avx2` proves that the CPU has these instructions.
    unsafe {
        cast([
            _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(low)),
            _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(high)),
        ])
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx512(_isa: Avx512Bf16, block: &Block<'_>, step: usize) -> [__m512; 2] {
    cast(block.bytes::<128>(step * 128))
}
