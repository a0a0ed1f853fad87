// The sums that a MoE GEMM's 256 math threads hold, and the arithmetic that follows them.
//
// Macros   TOKENS, the most rows in a tile; GELU, GELU_TANH or SITU, in place of the plain sigmoid forms; UE8M0, to
//          round gate, up and SiLU to bf16; AS_SGLANG, to round only gate and up.
#pragma once
#include "decoder.cuh"
#include "numbers.cuh"

constexpr int ACC = TOKENS / 2, MATH_THREADS = 256, MATH_BARRIER = 1;
using Totals = float[2][ACC];

// Where columns are tokens, total[pass][4j + 2h + e] of lane 4g + q is row (pass, h) of panel.cuh for token 8j + 2q +
// e. These are the four rows of the lane's column 2j + e.
INLINE float4 four_rows(const Totals& total, int column) {
  const int i = column / 2 * 4 + column % 2;
  return make_float4(total[0][i], total[0][i + 2], total[1][i], total[1][i + 2]);
}

INLINE void make_up_shortfall(Totals& total) {
  if (WIDE && shortfall(MMA_TYPE) > 1)
    UNROLLED_FOR (int i = 0; i < 2 * ACC; i++) total[i % 2][i / 2] *= shortfall(MMA_TYPE);
}

INLINE float4 times(float4 sums, float by) { return {sums.x * by, sums.y * by, sums.z * by, sums.w * by}; }
INLINE float4 affine(float4 sums, float4 factor, float4 bias) {
  return {fmaf(sums.x, factor.x, bias.x), fmaf(sums.y, factor.y, bias.y), fmaf(sums.z, factor.z, bias.z),
          fmaf(sums.w, factor.w, bias.w)};
}

// A value as an engine would store it between two of its kernels.
INLINE float as_stored(float value) { return __uint_as_float(pack_pair(BF16, 0, value)); }

// The value, eased into the range from -bound to bound.
INLINE float soft_cap(float value, float bound) {
  asm("tanh.approx.f32 %0, %1;" : "=f"(value) : "f"(__fdividef(value, bound)));
  return bound * value;
}

// `args` has `limit`, `alpha` and `up_offset`, of gate * sigmoid(alpha * gate) * (up + up_offset), and Situv2's `beta`
// and `linear_beta`.
INLINE float activate(const auto& args, float gate, float up) {
  if (UE8M0 || AS_SGLANG) gate = as_stored(gate), up = as_stored(up);
  gate = min_or_nan(gate, args.limit), up = max_or_nan(min_or_nan(up, args.limit), -args.limit);
  if (GELU) return 0.5f * gate * (1 + erff(gate * 0.70710678f)) * up;
  // Flushing subnormals changes only sigmoids below 2^-126, and halves the instructions.
  float sigmoid = -1.44269504f * args.alpha * gate;
  if (GELU_TANH) sigmoid *= fmaf(0.044715f * gate, gate, 1);
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 0f3f800000; rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  if (SITU) return soft_cap(gate, args.beta) * sigmoid * soft_cap(up, args.linear_beta);
  return (UE8M0 ? as_stored(gate * sigmoid) : gate * sigmoid) * (up + args.up_offset);
}

// The intermediate of two neighbouring columns, in the operator's type, from {gate, gate, up, up}.
INLINE u32 activate_pair(const auto& args, float4 z) {
  return pack_pair(DTYPE, activate(args, z.x, z.z), activate(args, z.y, z.w));
}
