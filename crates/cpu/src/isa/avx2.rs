//! AVX2 with FMA and F16C: eight f32 lanes.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::Isa;
use crate::formats::{Block, Kind, decoder};

#[derive(Debug, Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let found =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }
}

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
        decoder!(block.kind, avx2(self, block, step))
    }

    #[inline(always)]
    fn unit(kind: Kind) -> f32 {
        decoder!(kind, AVX2_UNIT)
    }

    #[inline(always)]
    fn prefetch(self, bytes: &[u8], offset: usize) {
        // SAFETY: a prefetch is only a hint, and faults on no address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(bytes.as_ptr().wrapping_add(offset).cast()) }
    }
}
