// A math thread's view of the ring, in the kernel that has weights on wgmma's 64-row side.
#pragma once
#include "feed.cuh"

// What a math thread keeps of its place, so that the loop works none of it out again.
struct Seat {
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

  INLINE void load(const Seat& seat, u32 address) {
    UNROLLED_FOR (int quad = 0; quad < QUADS; quad++)
      spread(scales + 4 * quad, shared_address<float4>(address + seat.scales_at)[4 * quad]);
  }
  INLINE float operator[](int accumulator) const { return scales[accumulator / 4 * 2 + accumulator % 2]; }
};

// Accumulator i of a block's sums for WIDTH tokens. Their second terms, if any, were multiplied as WIDTH more tokens.
template <int WIDTH>
INLINE float both_terms(const float* part, int i) {
  return TERMS == 1 ? part[i] : fmaf(part[WIDTH / 2 + i], 1 / SECOND_TERM_LIFT, part[i]);
}
