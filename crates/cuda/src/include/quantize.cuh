// Quantising 128 values of a row, bit for bit as the reference does. Eight neighbouring lanes share the 128:
// lane l holds values 32 * group + 4 * l + i. The whole warp must call these together.
#pragma once
#include "numbers.cuh"

using Values = float[4][4];  // [group][i]

// A NaN is the largest magnitude, here and where their bits are compared, and spoils the scale rather than vanishing.
INLINE float magnitude_of(const float (&v)[4]) {
  return max_or_nan(max_or_nan(fabsf(v[0]), fabsf(v[1])), max_or_nan(fabsf(v[2]), fabsf(v[3])));
}
INLINE u32 largest_of(const float (&v)[4]) { return __float_as_uint(magnitude_of(v)); }
INLINE u32 largest_of(const Values& v) {
  return largest_of({magnitude_of(v[0]), magnitude_of(v[1]), magnitude_of(v[2]), magnitude_of(v[3])});
}
INLINE u32 largest_in_eight_lanes(u32 largest) {
  UNROLLED_FOR (int step = 1; step < 8; step *= 2) largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, step));
  return largest;
}

// With ROUNDS_UP, the scale is the next power of two.
template <bool ROUNDS_UP = false>
INLINE float fp8_scale(u32 largest) {
  float scale = __fdiv_rn(__uint_as_float(largest), 448.f);
  if (ROUNDS_UP && largest < 0x7f800000) scale = __uint_as_float(__float_as_uint(scale) + 0x7fffff & 0x7f800000);
  return scale == 0 ? 1.f : scale;
}

// IEEE division with the reciprocal shared: one Newton step on it, then one on each quotient.
// A tiny scale is lifted first, or its reciprocal would overflow and the remainders underflow.
INLINE void divide(Values& v, float scale) {
  if (__builtin_expect(__any_sync(ALL_LANES, scale < 0x1p-60f), 0)) {
    const float lift = scale < 0x1p-60f ? 0x1p64f : 1.f;
    scale *= lift;
    UNROLLED_FOR (int i = 0; i < 16; i++) v[i / 4][i % 4] *= lift;
  }
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(scale));
  reciprocal = fmaf(reciprocal, fmaf(-scale, reciprocal, 1.f), reciprocal);
  UNROLLED_FOR (int i = 0; i < 16; i++) {
    float& value = v[i / 4][i % 4];
    const float quotient = __fmul_rn(value, reciprocal);
    value = fmaf(-fmaf(scale, quotient, -value), reciprocal, quotient);  // in this order of signs, -0 stays so
  }
}

// The E8M0 byte of largest / top rounded up to a power of two, where top is 6 = 1.5 * 2^2 or 448 = 1.75 * 2^8.
template <bool FP4>
INLINE u32 mx_scale(u32 largest) {
  // With no branch, the groups' shuffles overlap. Up to the least value the quotient is 0 in f32.
  const int byte =
      max(int(largest > (FP4 ? 3 : 224)), int((largest + (FP4 ? 0x3fffff : 0x1fffff)) >> 23) - (FP4 ? 2 : 8));
  return max(byte, int(largest >= 0x7f800000) * 255);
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
        four = (static_cast<const float4*>(from) + at / 4 + threadIdx.x % 8)[8 * group];
      } else {
        const uint2 pairs = (static_cast<const uint2*>(from) + at / 4 + threadIdx.x % 8)[8 * group];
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
