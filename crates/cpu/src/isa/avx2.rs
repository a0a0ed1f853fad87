//! AVX2 with FMA and F16C: eight f32 lanes.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{E2M1, E8M0, Isa, table};
use crate::weights::{Block, Kind};

#[derive(Debug, Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }

    /// Sixteen e4m3 codes, over 256. Shifted up by 7, a code is an f16 but for the top bit of the exponent, which
    /// holds a copy of the sign. Adding one to the code carries into that bit just for NaN, so the XOR leaves the bit
    /// set for NaN and clear for the rest.
    #[inline(always)]
    fn e4m3(self, codes: [u8; 16]) -> [__m256; 2] {
        // SAFETY: `self` proves that the CPU has these instructions.
        unsafe {
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(cast(codes)));
            let flip = _mm256_and_si256(_mm256_add_epi16(shifted, _mm256_set1_epi16(0x80)), _mm256_set1_epi16(0x4000));
            let halves = _mm256_xor_si256(shifted, flip);
            [_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves))]
        }
    }

    /// Eight e2m1 codes, times their scale. The XOR that sets the sign also cancels the mark in [`MARKED_E2M1`].
    #[inline(always)]
    fn e2m1(self, codes: [u8; 4], scale: u8) -> __m256 {
        // SAFETY: `self` proves that the CPU has these instructions.
        unsafe {
            let shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
            let nibbles = _mm256_srlv_epi32(_mm256_set1_epi32(i32::from_le_bytes(codes)), shifts);
            let marked = _mm256_permutevar8x32_epi32(cast(MARKED_E2M1[usize::from(scale)]), nibbles);
            cast(_mm256_xor_si256(marked, _mm256_slli_epi32::<28>(nibbles)))
        }
    }
}

/// Per scale, the bits of the eight magnitudes, each XORed with its own code in the top nibble.
static MARKED_E2M1: [[u32; 8]; 256] =
    table!(|scale| table!(|code| (E2M1[code] * E8M0[scale]).to_bits() ^ (code as u32) << 28; 0; 8); [0; 8]; 256);

impl Isa for Avx2 {
    type Vector = __m256;

    #[inline(always)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn run<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { run(work) }
    }

    #[inline(always)]
    fn splat(self, word: f32) -> __m256 {
        // SAFETY: `self` proves that the CPU has this instruction.
        unsafe { _mm256_set1_ps(word) }
    }

    #[inline(always)]
    fn multiply_add(self, sums: __m256, left: __m256, right: __m256) -> __m256 {
        // SAFETY: `self` proves that the CPU has this instruction.
        unsafe { _mm256_fmadd_ps(left, right, sums) }
    }

    #[inline(always)]
    fn multiply(self, left: __m256, right: __m256) -> __m256 {
        // SAFETY: `self` proves that the CPU has this instruction.
        unsafe { _mm256_mul_ps(left, right) }
    }

    #[inline(always)]
    fn total(self, sums: __m256) -> f32 {
        // SAFETY: `self` proves that the CPU has these instructions.
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(sums), _mm256_extractf128_ps::<1>(sums));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn zip(self, left: __m256, right: __m256) -> [__m256; 2] {
        // SAFETY: `self` proves that the CPU has these instructions.
        unsafe {
            let (low, high) = (_mm256_unpacklo_ps(left, right), _mm256_unpackhi_ps(left, right));
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        }
    }

    #[inline(always)]
    fn decode(self, block: &Block<'_>, step: usize) -> [__m256; 2] {
        let scale = block.scales[step / 2];
        match block.kind {
            Kind::Fp8 | Kind::ShuffledFp8 => self.e4m3(block.bytes(step * 16)),
            Kind::Mxfp8 => {
                let ([low, high], scale) = (self.e4m3(block.bytes(step * 16)), self.splat(E8M0[usize::from(scale)]));
                [self.multiply(low, scale), self.multiply(high, scale)]
            }
            Kind::Mxfp4 => [self.e2m1(block.bytes(step * 8), scale), self.e2m1(block.bytes(step * 8 + 4), scale)],
        }
    }

    #[inline(always)]
    fn unit(kind: Kind) -> f32 {
        if kind == Kind::Mxfp4 { 1.0 } else { 256.0 }
    }

    #[inline(always)]
    fn prefetch(self, bytes: &[u8], offset: usize) {
        // SAFETY: a prefetch is only a hint, and faults on no address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(bytes.as_ptr().wrapping_add(offset).cast()) }
    }
}
