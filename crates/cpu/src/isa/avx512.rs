//! AVX-512 with BF16 and VBMI: sixteen lanes, each a pair of bf16s.
//!
//! Every e4m3 and e2m1 value is exact in bf16, times an E8M0 scale too, and products are summed in f32. The
//! instruction takes what is under 2^-126 for zero.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::cast;
use tilehone_core::BLOCK;

use super::{Avx2, Isa, table};
use crate::formats::{Block, decoder};

#[derive(Debug, Clone, Copy)]
pub struct Avx512Bf16(Avx2);

/// The words of two vectors, alternating.
static ZIP: [[u32; 16]; 2] =
    table!(|half| table!(|lane| (half * 8 + lane / 2 + lane % 2 * 16) as u32; 0; 16); [0; 16]; 2);
/// The high halves of two vectors' words.
static HIGH_HALVES: [u16; 32] = table!(|index| 2 * index as u16 + 1; 0; 32);

impl Avx512Bf16 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512bf16")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vbmi");
        Avx2::detect().filter(|_| found).map(Self)
    }
}

impl Isa for Avx512Bf16 {
    type Vector = __m512;
    const DEPTH: usize = 2;
    const PANEL_ROWS: usize = 8;
    const PANEL_STRIPS: usize = 3;

    #[inline(always)]
    fn enter<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512bf16,avx512bw,avx512vl,avx512vbmi")]
        #[inline(never)]
        fn run<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { run(work) }
    }

    #[inline(always)]
    fn splat(self, word: f32) -> __m512 {
        // SAFETY: `self` proves that the CPU has this instruction.
        unsafe { _mm512_set1_ps(word) }
    }

    #[inline(always)]
    fn multiply_add(self, sums: __m512, left: __m512, right: __m512) -> __m512 {
        // SAFETY: `self` proves that the CPU has this instruction.
        unsafe { _mm512_fmadd_ps(left, right, sums) }
    }

    #[inline(always)]
    fn multiply(self, left: __m512, right: __m512) -> __m512 {
        // SAFETY: `self` proves that the CPU has this instruction.
        unsafe { _mm512_mul_ps(left, right) }
    }

    #[inline(always)]
    fn dot(self, sums: __m512, left: __m512, right: __m512) -> __m512 {
        // SAFETY: `self` proves that the CPU has this instruction.
        unsafe { _mm512_dpbf16_ps(sums, cast(left), cast(right)) }
    }

    #[inline(always)]
    fn total(self, sums: __m512) -> f32 {
        // SAFETY: `self` proves that the CPU has these instructions.
        unsafe { _mm512_reduce_add_ps(sums) }
    }

    #[inline(always)]
    fn zip(self, left: __m512, right: __m512) -> [__m512; 2] {
        // SAFETY: `self` proves that the CPU has this instruction.
        unsafe {
            [_mm512_permutex2var_ps(left, cast(ZIP[0]), right), _mm512_permutex2var_ps(left, cast(ZIP[1]), right)]
        }
    }

    #[inline(always)]
    fn decode(self, block: &Block<'_>, step: usize) -> [__m512; 2] {
        decoder!(block.kind, avx512(self, block, step))
    }

    #[inline(always)]
    fn narrow(self, values: &[f32; BLOCK], out: &mut [__m512]) {
        for (out, &values) in out.iter_mut().zip(values.as_chunks::<32>().0) {
            let [low, high]: [__m512i; 2] = cast(values);
            // SAFETY: `self` proves that the CPU has this instruction.
            *out = cast(unsafe { _mm512_permutex2var_epi16(low, cast(HIGH_HALVES), high) });
        }
    }

    #[inline(always)]
    fn prefetch(self, bytes: &[u8], offset: usize) {
        self.0.prefetch(bytes, offset);
    }
}
