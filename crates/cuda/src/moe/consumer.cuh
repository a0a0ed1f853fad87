// What the main loops that have weights on wgmma's 64-row side share.
//
// They take a place in a ring, and a consumer, which knows where a stage's operands lie and holds a math thread's
// addresses in registers:
//   acquire(at), release(at)         wait for a stage, and free it;
//   panel_of(at), scales_of(at)      the addresses of its weights, and of its tokens' scales;
//   rows_of(at)                      the address of its tokens;
//   weights_of(at), tokens_of(at)    the descriptors' addresses of the warpgroup's weights, and of the tokens;
//   block_scales(at)                 the scales of FP8 weights, by pass;
//   share, scales_at                 the lane's part of a panel, and of the tokens' scales.
#pragma once
#include "stage.cuh"

// The scales of a lane's columns among WIDTH tokens, by accumulator.
template <int WIDTH>
struct TokenScales {
  static constexpr int QUADS = (WIDTH + 15) / 16;
  float scales[4 * QUADS];

  INLINE void load(const auto& consumer, u32 address) {
    UNROLLED_FOR (int quad = 0; quad < QUADS; quad++)
      spread(scales + 4 * quad, shared_address<float4>(address + consumer.scales_at)[4 * quad]);
  }
  INLINE float operator[](int accumulator) const { return scales[accumulator / 4 * 2 + accumulator % 2]; }
};

// Accumulator i of a block's sums for WIDTH tokens. Their second terms, if any, were multiplied as WIDTH more tokens.
template <int WIDTH>
INLINE float both_terms(const float* part, int i) {
  return TERMS == 1 ? part[i] : fmaf(part[WIDTH / 2 + i], 1 / SECOND_TERM_LIFT, part[i]);
}

// In the second GEMM a panel's two scales are those of the tile's halves, and a warpgroup's rows all lie in one.
INLINE float2 scales_of_half(float2 both, u32 warp) {
  const float own = warp / 4 ? both.y : both.x;
  return {own, own};
}
