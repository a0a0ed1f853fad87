// The form in which the tokens and the intermediate reach a MoE's MMAs: rows of blocks of 128 values.
//
// Macros   ACTIVATIONS, what the reference quantises to. DTYPE, the operator's type.
//          UE8M0: FP8 scales are powers of two. AS_SGLANG: FP8 codes are those of SGLang's quantiser.
//          WIDE = 0: e4m3 with an f32 scale per block. MX scales are folded in, relative to the block's largest.
//          WIDE = 1: MMA_TYPE. MX values are dequantised, which bf16 holds exactly; FP8 keeps its scale.
//          TERMS = 2: bf16 tokens as the sum of two e4m3 terms, a plane each, with one scale per block. That is exact
//          down to 2^-13 of the block's largest value, and spares the weights their decoding to 16 bits.
//          PERMUTED: word i of group q stands at word 4i + q of its block, so that the lane which feeds a warpgroup
//          MMA the k of q holds one whole group of weights.
#pragma once
#include "quantize.cuh"

static_assert(ACTIVATIONS <= AS_UNQUANTIZED, "`store_block` must learn the new activation format");
constexpr u32 BLOCK_PLANES = WIDE ? 2 : TERMS, BLOCK_BYTES = 128 * BLOCK_PLANES;
constexpr bool HAS_TOKEN_SCALES = !WIDE || ACTIVATIONS == AS_FP8;
constexpr float SECOND_TERM_LIFT = 16;  // what the first term leaves is at most a sixteenth of it
static_assert(TERMS == 1 || (ACTIVATIONS == AS_UNQUANTIZED && DTYPE == BF16 && !WIDE), "two terms hold only 8 bits");

// Where a token's block goes: each 128 bytes of it lie `pitch` after the last, and their chunks are swizzled.
struct Place {
  u8* first;
  u32 pitch = 128, swizzle = 0;

  template <class T>
  INLINE T& at(u32 byte) const {
    return *reinterpret_cast<T*>(first + (byte / 128 * pitch + (byte % 128 ^ swizzle)));
  }
};

// Quantises one block, held as in quantize.cuh, and stores it if `live`. With AS_GIVEN, the values are those of e4m3
// codes already, and have this `scale`.
template <bool AS_GIVEN = false>
INLINE void store_block(Values& v, bool live, const Place& to, float* scale_to, float scale = 1) {
  const u32 lane = threadIdx.x % 8;
  // Folding MXFP8 after it is encoded, four codes at a time, takes a third of the instructions.
  constexpr bool FOLDS_CODES = ACTIVATIONS == AS_MXFP8 && !WIDE;
  float factors[4];
  if constexpr (AS_GIVEN) {
    static_assert(!AS_GIVEN || ACTIVATIONS == AS_FP8, "other activations have other scales");
  } else if constexpr (ACTIVATIONS == AS_FP8) {
    const u32 largest = max(largest_in_eight_lanes(largest_of(v)), __float_as_uint(AS_SGLANG ? 1e-10f : 0));
    scale = fp8_scale<UE8M0>(largest);
    if (AS_SGLANG)
      UNROLLED_FOR (int i = 0; i < 16; i++) v[i / 4][i % 4] *= __fdividef(448.f, __uint_as_float(largest));
    else divide(v, scale);
    if (WIDE)
      UNROLLED_FOR (int i = 0; i < 16; i++)
        v[i / 4][i % 4] = round_to_e4m3(fmaxf(fminf(v[i / 4][i % 4], 448.f), -448.f));
  } else if constexpr (TERMS == 2) {
    const u32 exponent = mx_scale<false>(largest_in_eight_lanes(largest_of(v)));
    scale = e8m0_value(exponent);
    UNROLLED_FOR (int i = 0; i < 16; i++) v[i / 4][i % 4] *= power_of_two(127 - int(exponent));
  } else if constexpr (ACTIVATIONS != AS_UNQUANTIZED) {
    constexpr bool FP4 = ACTIVATIONS == AS_MXFP4;
    constexpr int HEADROOM = FP4 ? 6 : 0;  // binades from e2m1's top up to e4m3's
    u32 scales[4];
    scale_groups<FP4>(v, scales);
    const u32 top = max(max(scales[0], scales[1]), max(scales[2], scales[3]));
    scale = e8m0_value(top) * power_of_two(-HEADROOM);
    UNROLLED_FOR (int group = 0; group < 4; group++) {
      factors[group] = WIDE ? e8m0_value(scales[group]) : power_of_two(HEADROOM + int(scales[group] - top));
      if (!FOLDS_CODES)
        UNROLLED_FOR (int i = 0; i < 4; i++)
          v[group][i] = (FP4 ? round_to_e2m1(v[group][i]) : round_to_e4m3(v[group][i])) * factors[group];
    }
  }
  if (!live) return;
  if (HAS_TOKEN_SCALES && lane == 0) *scale_to = scale;

  UNROLLED_FOR (int i = 0; i < BLOCK_PLANES; i++) {
    u32 words[4];
    UNROLLED_FOR (int group = 0; group < 4; group++) {
      if (TERMS == 2 && i == 1)
        UNROLLED_FOR (float& value : v[group]) value = (value - round_to_e4m3(value)) * SECOND_TERM_LIFT;
      words[group] = WIDE ? pack_pair(MMA_TYPE, v[group][2 * i], v[group][2 * i + 1]) : e4m3_codes(v[group]);
      if constexpr (FOLDS_CODES)
        words[group] = lower_e4m3(words[group], pack_pair(F16, factors[group], factors[group]));
      if (!PERMUTED) to.at<u32>(WIDE ? 64 * group + 8 * lane + 4 * i : 128 * i + 32 * group + 4 * lane) = words[group];
    }
    if (PERMUTED)
      to.at<uint4>(WIDE ? 32 * lane + 16 * i : 128 * i + 16 * lane) =
          make_uint4(words[0], words[1], words[2], words[3]);
  }
}
