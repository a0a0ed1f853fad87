// Quantising 128 values of a row, bit for bit as the reference does. Eight neighbouring lanes share the 128:
// lane l holds values 32 * group + 4 * l + i. The whole warp must call these together.
#pragma once
#include "numbers.cuh"

using Values = float[4][4];  // [group][i]

// Magnitudes are compared as integers, so a NaN wins and spoils the scale rather than vanishing.
INLINE u32 largest_of(const float (&v)[4]) {
  u32 largest = 0;
  UNROLLED_FOR (int i = 0; i < 4; i++) largest = max(largest, __float_as_uint(v[i]) & 0x7fffffff);
  return largest;
}
INLINE u32 largest_of(const Values& v) {
  return max(max(largest_of(v[0]), largest_of(v[1])), max(largest_of(v[2]), largest_of(v[3])));
}
INLINE u32 largest_in_eight_lanes(u32 largest) {
  UNROLLED_FOR (int step = 1; step < 8; step *= 2) largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, step));
  return largest;
}

INLINE float fp8_scale(u32 largest) {
  const float scale = __fdiv_rn(__uint_as_float(largest), 448.f);
  return scale == 0 ? 1.f : scale;
}

// IEEE division with the reciprocal shared: one Newton step on it, then one on each quotient.
// A tiny scale is lifted first, or its reciprocal would overflow and the remainders underflow.
INLINE void divide(Values& v, float scale) {
  const float lift = scale < 0x1p-60f ? 0x1p64f : 1.f, divisor = scale * lift;
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(divisor));
  reciprocal = fmaf(reciprocal, fmaf(-divisor, reciprocal, 1.f), reciprocal);
  UNROLLED_FOR (int i = 0; i < 16; i++) {
    float& value = v[i / 4][i % 4];
    const float lifted = __fmul_rn(value, lift), quotient = __fmul_rn(lifted, reciprocal);
    value = copysignf(fmaf(fmaf(-divisor, quotient, lifted), reciprocal, quotient), value);
  }
}

// The E8M0 byte of largest / top rounded up to a power of two, where top is 6 = 1.5 * 2^2 or 448 = 1.75 * 2^8.
template <bool FP4>
INLINE u32 mx_scale(u32 largest) {
  if (largest >= 0x7f800000) return 255;
  if (largest <= (FP4 ? 3 : 224)) return 0;  // the quotient is 0 in f32
  return max(1, int((largest + (FP4 ? 0x3fffff : 0x1fffff)) >> 23) - (FP4 ? 2 : 8));
}

// Divides each group by its MX scale, and gives the scales.
template <bool FP4>
INLINE void scale_groups(Values& v, u32 (&scales)[4]) {
  UNROLLED_FOR (int group = 0; group < 4; group++) {
    scales[group] = mx_scale<FP4>(largest_in_eight_lanes(largest_of(v[group])));
    UNROLLED_FOR (int i = 0; i < 4; i++) v[group][i] = __fmul_rn(v[group][i], power_of_two(127 - int(scales[group])));
  }
}

// Reads the lane's share of 128 values that start at element `at`. Those from `count` on are zero.
// Unless `aligned`, which promises that `at` and `count` are multiples of 4, it goes one by one.
template <int TYPE>
INLINE void load_values(Values& v, const void* from, u64 at, int count, bool aligned) {
  UNROLLED_FOR (int group = 0; group < 4; group++) {
    const int first = 32 * group + threadIdx.x % 8 * 4;
    float4 four = {};
    if (aligned && first < count) {
      if (TYPE == F32) {
        four = static_cast<const float4*>(from)[(at + first) / 4];
      } else {
        const uint2 pairs = static_cast<const uint2*>(from)[(at + first) / 4];
        const float2 low = unpack_pair(TYPE, pairs.x), high = unpack_pair(TYPE, pairs.y);
        four = make_float4(low.x, low.y, high.x, high.y);
      }
    }
    v[group][0] = four.x, v[group][1] = four.y, v[group][2] = four.z, v[group][3] = four.w;
  }
  if (aligned) return;
  UNROLLED_FOR (int i = 0; i < 16; i++) {
    const int column = i / 4 * 32 + threadIdx.x % 8 * 4 + i % 4;
    if (column < count) v[i / 4][i % 4] = load_as_f32(TYPE, from, at + column);
  }
}
