// What one stage of a MoE's ring holds on Hopper.
//
// Macros   Those of the headers; STAGES.
#pragma once
#include "pipeline.cuh"
#include "tokens.cuh"
#include "totals.cuh"
#include "wgmma.cuh"

constexpr bool BIG = TOKENS > 32;
// A stage holds one K block, or half a block of 16-bit weights, so that the ring is as deep for them as for FP8.
constexpr u32 STAGES_PER_BLOCK = CODE_BITS == 16 ? 2 : 1, STAGE_PLANES = BLOCK_PLANES / STAGES_PER_BLOCK;
constexpr u32 WEIGHT_BYTES = PANEL_BYTES / STAGES_PER_BLOCK;
constexpr u32 TOKEN_BYTES = TOKENS * STAGE_PLANES * 128, TOKEN_SCALE_BYTES = (TOKENS + 15) / 16 * 64;

// Where a token's scale lies among a tile's, so that one load gives a lane those of four of its accumulators' columns.
INLINE u32 scale_at(u32 token) { return (token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2) * 4; }

INLINE auto after(auto ring, bool moves = true) {
  if (moves) ring.next(STAGES);
  return ring;
}

// One MMA of 16-bit operands that are both in shared memory.
template <int WIDTH>
INLINE void multiply_halves(float* d, u64 a, u64 b, bool adds) {
  if constexpr (MMA_TYPE == BF16) Wgmma<WIDTH>::bf16(d, a, b, adds);
  else Wgmma<WIDTH>::f16(d, a, b, adds);
}
