// The side of the ring that the math threads consume, in the kernel that has weights on wgmma's 64-row side.
#pragma once
#include "feed.cuh"

// A math thread's addresses, kept in registers so that the main loop need not work them out again.
struct Consumer {
  u32 warp, base = uniform(shared_base()), scales_at = held(lane_id() % 4 * 16);
  Share share{warp};
  Releaser release;

  INLINE void acquire(const Ring& at) const { barrier_wait(base + FULL_AT + 8 * at.stage, at.phase); }
  INLINE u32 scales_of(const Ring& at) const { return base + SCALES_AT + at.stage * SCALE_BYTES; }
};

// The scales of a lane's columns among WIDTH tokens, by accumulator.
template <int WIDTH>
struct TokenScales {
  static constexpr int QUADS = (WIDTH + 15) / 16;
  float scales[4 * QUADS];

  INLINE void load(const Consumer& consumer, u32 address) {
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
