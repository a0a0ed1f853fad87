//! Decodes nibbles, less the zero point of their group and times its scale.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::cast;
use tilehone_core::{BLOCK, INT4_ZERO, QuantScheme, Scale, WeightFormat};

use super::Block;
#[cfg(target_arch = "x86_64")]
use crate::isa::*;

/// The variant with the smallest groups. A larger group is read as several of these.
pub const SCHEME: QuantScheme = WeightFormat::Int4.scheme();
/// What the values that [`avx2`] gives must be multiplied by.
#[cfg(target_arch = "x86_64")]
pub const AVX2_UNIT: f32 = 1.0;

const GROUP: usize = SCHEME.group.1;

/// The scale and the zero point of each 32 columns of a block.
#[derive(Debug, Clone, Copy, Default)]
pub struct Groups([(f32, i32); BLOCK / GROUP]);

impl Groups {
    /// Those of one block of a row that has these `scales` and `zeros`. Groups past the row's end have the scale 0.
    #[inline(always)]
    pub fn read(scheme: &QuantScheme, scales: &[[u8; 2]], zeros: &[u8], block: usize) -> Self {
        let mut groups = Self::default();
        for (part, group) in groups.0.iter_mut().enumerate() {
            let index = (block * BLOCK + part * GROUP) >> scheme.group.1.trailing_zeros();
            let bits = scales.get(index).map_or(0, |&bytes| u16::from_le_bytes(bytes));
            let scale = if scheme.scale == Scale::F16 { super::fp16::widen(bits) } else { super::bf16::widen(bits) };
            *group = (scale, zeros.get(index).map_or(INT4_ZERO, |&zero| zero).into());
        }
        groups
    }
}

#[inline(always)]
pub fn portable(block: &Block<'_>, step: usize) -> [[f32; 4]; 2] {
    let (mut values, nibbles) = ([0.0; 8], i32::from_le_bytes(block.bytes(step * 4)));
    let (scale, zero) = block.groups.0[step * 8 / GROUP];
    for (index, value) in values.iter_mut().enumerate() {
        *value = ((nibbles >> (4 * index) & 15) - zero) as f32 * scale;
    }
    cast(values)
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx2(isa: Avx2, block: &Block<'_>, step: usize) -> [__m256; 2] {
    let group = block.groups.0[step * 16 / GROUP];
    [eight(isa, block.bytes(step * 8), group), eight(isa, block.bytes(step * 8 + 4), group)]
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn avx512(_isa: Avx512Bf16, _block: &Block<'_>, _step: usize) -> [__m512; 2] {
    unreachable!("bf16 cannot hold a nibble times its scale, so plans give INT4 to an f32 engine")
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn eight(isa: Avx2, codes: [u8; 4], (scale, zero): (f32, i32)) -> __m256 {
    // SAFETY: a value of `Avx2` proves that the CPU has these instructions.
    unsafe {
        let shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
        let nibbles = _mm256_srlv_epi32(_mm256_set1_epi32(i32::from_le_bytes(codes)), shifts);
        let steps = _mm256_sub_epi32(_mm256_and_si256(nibbles, _mm256_set1_epi32(15)), _mm256_set1_epi32(zero));
        isa.multiply(_mm256_cvtepi32_ps(steps), isa.splat(scale))
    }
}
