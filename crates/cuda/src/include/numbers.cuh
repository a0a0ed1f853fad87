// Conversions between f32, the 16-bit types, e4m3, e2m1 and E8M0.
// With SOFT_FP8, and before sm_89, e4m3 is encoded without the hardware's help.
#pragma once
#include "prelude.cuh"

INLINE u32 pack_pair(int type, float low, float high) {
  u32 pair;
  if (type == BF16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}
INLINE float2 unpack_pair(int type, u32 pair) {
  if (type == BF16) return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
  float2 values;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}
INLINE float load_as_f32(int type, const void* values, u64 index) {
  if (type == F32) return static_cast<const float*>(values)[index];
  return unpack_pair(type, static_cast<const u16*>(values)[index]).x;
}
// Adding -0 keeps the sign of a zero product. sm_80 has no plain multiply of bf16 pairs.
INLINE u32 multiply_pairs(int type, u32 a, u32 b) {
  if (type == BF16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  else asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
INLINE u32 fma_pairs(int type, u32 a, u32 b, u32 c) {
  if (type == BF16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
// The instruction that uses the result does this for nothing.
INLINE u32 negate_bf16_pair(u32 pair) {
  asm("neg.bf16x2 %0, %0;" : "+r"(pair));
  return pair;
}
// One half of a pair, twice. The instruction that uses it does this for nothing.
INLINE u32 both_halves(u32 pair, int half) {
  if (half) asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {h, h};}" : "+r"(pair));
  else asm("{.reg .b16 l, h; mov.b32 {l, h}, %0; mov.b32 %0, {l, l};}" : "+r"(pair));
  return pair;
}

INLINE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
INLINE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// 2^exponent, or 0 below the normal range.
INLINE float power_of_two(int exponent) { return __int_as_float(max(exponent + 127, 0) << 23); }
INLINE float e8m0_value(u32 byte) {
  return __uint_as_float(byte == 0 ? 0x400000 : byte == 255 ? 0x7fc00000 : byte << 23);
}

// The nearest value, ties to even, with MANTISSA bits and subnormals below 2^LEAST. Zero loses its sign.
template <int MANTISSA, int LEAST>
INLINE float round_to(float value) {
  const u32 binade = max(__float_as_uint(value) & 0x7f800000, u32(LEAST + 127) << 23);
  const float shift = __uint_as_float(binade + ((23 - MANTISSA) << 23 | 0x400000));
  return __fsub_rn(__fadd_rn(value, shift), shift);
}
INLINE float round_to_e4m3(float value) { return round_to<3, -6>(value); }
INLINE float round_to_e2m1(float value) { return round_to<1, 0>(value); }

INLINE u32 soft_e4m3_code(float value) {
  if (value != value) return 0x7f;
  const float rounded = round_to_e4m3(fminf(fabsf(value), 448.f));
  return __float_as_uint(rounded * 0x1p-120f) >> 20 | (__float_as_uint(value) >> 24 & 0x80);
}
INLINE u32 e2m1_code(float value) {
  const float rounded = round_to_e2m1(fminf(fabsf(value), 6.f));
  return __float_as_uint(rounded * 0x1p-126f) >> 22 | (__float_as_uint(value) >> 28 & 8);
}
// Four saturated e4m3 codes, the first in the low byte.
INLINE u32 e4m3_codes(const float (&v)[4]) {
#if __CUDA_ARCH__ >= 890 && !SOFT_FP8
  u32 codes;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;"
      "mov.b32 %0, {l, h};}"
      : "=r"(codes)
      : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]));
  return codes;
#else
  return soft_e4m3_code(v[0]) | soft_e4m3_code(v[1]) << 8 | soft_e4m3_code(v[2]) << 16 | soft_e4m3_code(v[3]) << 24;
#endif
}

// Four e4m3 codes times a power of two up to 1, given twice as an f16 pair, and rounded anew. From sm_89 on.
INLINE u32 lower_e4m3(u32 codes, u32 factors) {
  asm("{.reg .b16 l, h; .reg .b32 a, b; mov.b32 {l, h}, %0; cvt.rn.f16x2.e4m3x2 a, l; cvt.rn.f16x2.e4m3x2 b, h;"
      "mul.rn.f16x2 a, a, %1; mul.rn.f16x2 b, b, %1; cvt.rn.satfinite.e4m3x2.f16x2 l, a;"
      "cvt.rn.satfinite.e4m3x2.f16x2 h, b; mov.b32 %0, {l, h};}"
      : "+r"(codes)
      : "r"(factors));
  return codes;
}

// Bytes 2 * half and 2 * half + 1 of `codes` as a 16-bit pair, exactly: the bits move into place, where they are worth
// a power of two too little. A NaN code becomes 480.
INLINE u32 widen_e4m3(int type, u32 codes, int half) {
  const u32 extended = permute(codes, 0, half ? 0xb3a2 : 0x9180);
  if (type == BF16) return multiply_pairs(BF16, extended << 4 & 0x87f087f0, 0x7b807b80);
  return multiply_pairs(F16, extended << 7 & 0xbf80bf80, 0x5c005c00);
}
// The same as an f16 pair worth 1/256 of the codes, with NaN kept.
INLINE u32 widen_e4m3_small(u32 codes, int half) {
  const u32 pair = permute(codes, 0, half ? 0xb3a2 : 0x9180) << 7 & 0xbf80bf80;
  return pair | (pair + 0x00800080 & 0x40004000);
}
