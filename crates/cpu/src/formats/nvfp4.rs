//! Decodes e2m1 codes, and applies the e4m3 scale of each 16. Their product has six bits, so bf16 holds it exactly.
//! The matrix's own scale is applied to the finished sums.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

#[cfg(target_arch = "x86_64")]
use bytemuck::cast;
use tilehone_core::{QuantScheme, WeightFormat};

use super::{Block, mxfp4};
use crate::isa::*;

pub const SCHEME: QuantScheme = WeightFormat::Nvfp4.scheme();
/// What the values that [`avx2`] gives must be multiplied by.
#[cfg(target_arch = "x86_64")]
pub const AVX2_UNIT: f32 = 1.0;

#[inline(always)]
pub fn portable(block: &Block<'_>, step: usize) -> [[f32; 4]; 2] {
    mxfp4::e2m1_portable(block.bytes(step * 4), E4M3[usize::from(block.scales[step / 2])])
}

#[cfg(target_arch = "x86_64")]
static MARKED: [[u32; 8]; 256] = mxfp4::marked(&E4M3);

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx2(isa: Avx2, block: &Block<'_>, step: usize) -> [__m256; 2] {
    let marked = MARKED[usize::from(block.scales[step])];
    [mxfp4::e2m1_avx2(isa, block.bytes(step * 8), marked), mxfp4::e2m1_avx2(isa, block.bytes(step * 8 + 4), marked)]
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx512(isa: Avx512Bf16, block: &Block<'_>, step: usize) -> [__m512; 2] {
    [two_groups(isa, block, 4 * step), two_groups(isa, block, 4 * step + 2)]
}

#[cfg(target_arch = "x86_64")]
static SCALED: [[u16; 16]; 256] = mxfp4::scaled(&E4M3);

/// The 32 values from group `first` on. The fifth bit of an index chooses between the two groups' tables.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn two_groups(isa: Avx512Bf16, block: &Block<'_>, first: usize) -> __m512 {
    let tables = [SCALED[usize::from(block.scales[first])], SCALED[usize::from(block.scales[first + 1])]];
    // SAFETY: a value of `Avx512Bf16` proves that the CPU has these instructions.
    unsafe {
        let nibbles = _mm512_and_si512(mxfp4::spread(isa, block.bytes(first * 8)), _mm512_set1_epi16(15));
        cast(_mm512_permutexvar_epi16(_mm512_or_si512(nibbles, cast([[0u16; 16], [16; 16]])), cast(tables)))
    }
}
