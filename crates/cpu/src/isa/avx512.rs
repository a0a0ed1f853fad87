//! AVX-512 with BF16 and VBMI: sixteen lanes, each a pair of bf16s.
//!
//! Every e4m3 and e2m1 value is exact in bf16, times an E8M0 scale too, and products are summed in f32. The
//! instruction takes what is under 2^-126 for zero.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::cast;
use tilehone_core::BLOCK;

use super::{Avx2, E2M1, E4M3, E8M0, Isa, table};
use crate::weights::{Block, Kind, PIECE};

#[derive(Debug, Clone, Copy)]
pub struct Avx512Bf16(Avx2);

/// The low and the high byte of each e4m3 magnitude as a bf16.
static E4M3_BYTES: [[u8; 128]; 2] =
    table!(|byte| table!(|code| E4M3[code].to_le_bytes()[2 + byte]; 0; 128); [0; 128]; 2);
/// Per scale, the sixteen e2m1 values as bf16s.
static SCALED_E2M1: [[u16; 16]; 256] =
    table!(|scale| table!(|code| ((E2M1[code] * E8M0[scale]).to_bits() >> 16) as u16; 0; 16); [0; 16]; 256);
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

    /// 64 e4m3 codes, by looking up each byte of the result.
    #[inline(always)]
    fn e4m3(self, codes: __m512i) -> [__m512; 2] {
        // SAFETY: `self` proves that the CPU has these instructions.
        unsafe {
            // Unpacking works within 128-bit lanes, so this order comes out as the natural one.
            let codes = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), codes);
            let [low, high]: [[__m512i; 2]; 2] = cast(E4M3_BYTES);
            let low = _mm512_permutex2var_epi8(low[0], codes, low[1]);
            let high = _mm512_permutex2var_epi8(high[0], codes, high[1]);
            let signed = _mm512_or_si512(high, _mm512_and_si512(codes, _mm512_set1_epi8(i8::MIN)));
            [cast(_mm512_unpacklo_epi8(low, signed)), cast(_mm512_unpackhi_epi8(low, signed))]
        }
    }

    /// 32 bf16s times their scale, by way of f32, which keeps zeros, overflow and NaN right.
    #[inline(always)]
    fn scaled(self, pairs: __m512, scale: u8) -> __m512 {
        // SAFETY: `self` proves that the CPU has these instructions.
        unsafe {
            let (pairs, scale, high) = (cast(pairs), self.splat(E8M0[usize::from(scale)]), _mm512_set1_epi32(-1 << 16));
            let even = cast(self.multiply(cast(_mm512_slli_epi32::<16>(pairs)), scale));
            let odd = cast(self.multiply(cast(_mm512_and_si512(pairs, high)), scale));
            cast(_mm512_or_si512(_mm512_srli_epi32::<16>(even), _mm512_and_si512(odd, high)))
        }
    }

    /// 32 e2m1 codes, times their scale. The lookup reads five bits of each index, so its table is doubled.
    #[inline(always)]
    fn e2m1(self, codes: [u8; 16], scale: u8) -> __m512 {
        // SAFETY: `self` proves that the CPU has these instructions.
        unsafe {
            let bit_offsets = _mm512_set1_epi64(0x000C_0008_0004_0000);
            let nibbles = _mm512_multishift_epi64_epi8(bit_offsets, _mm512_cvtepu16_epi64(cast(codes)));
            cast(_mm512_permutexvar_epi16(nibbles, _mm512_broadcast_i64x4(cast(SCALED_E2M1[usize::from(scale)]))))
        }
    }

    /// Four pieces of a shuffled row, from byte `offset`.
    #[inline(always)]
    fn gather(self, block: &Block<'_>, offset: usize) -> __m512i {
        // SAFETY: `self` proves that the CPU has these instructions.
        unsafe {
            let codes = _mm512_castsi128_si512(cast(block.bytes::<PIECE>(offset)));
            let codes = _mm512_inserti32x4::<1>(codes, cast(block.bytes::<PIECE>(offset + PIECE)));
            let codes = _mm512_inserti32x4::<2>(codes, cast(block.bytes::<PIECE>(offset + 2 * PIECE)));
            _mm512_inserti32x4::<3>(codes, cast(block.bytes::<PIECE>(offset + 3 * PIECE)))
        }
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
        let (first, second) = (block.scales[2 * step], block.scales[2 * step + 1]);
        match block.kind {
            Kind::Fp8 => self.e4m3(cast(block.bytes::<64>(step * 64))),
            Kind::ShuffledFp8 => self.e4m3(self.gather(block, step * 64)),
            Kind::Mxfp8 => {
                let [low, high] = self.e4m3(cast(block.bytes::<64>(step * 64)));
                [self.scaled(low, first), self.scaled(high, second)]
            }
            Kind::Mxfp4 => [self.e2m1(block.bytes(step * 32), first), self.e2m1(block.bytes(step * 32 + 16), second)],
        }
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
