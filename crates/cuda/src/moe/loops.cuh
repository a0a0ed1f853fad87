// The main loops that have weights on wgmma's 64-row side, two passes per warpgroup. A tile's tokens, and their second
// terms if any, are the MMA's width, which is chosen per tile. Weights are read from shared memory if the MMAs take
// them as they are, and otherwise decoded in registers.
//
// Macros   Those of the headers; ROW_SCALES, for tokens with one scale per row (see rescale.cu).
#pragma once
#include "decoded.cuh"

constexpr bool DECODES = !NATIVE || WIDE != (CODE_BITS == 16);
static_assert(DECODES == PERMUTED && !(WIDE && BLOCK_SCALES) && (WIDE || !GROUP_SCALES), "no such scheme");
static_assert(TERMS == 1 || !BIG, "the second terms follow the first at the next multiple of 8 rows");
static_assert(!ROW_SCALES || (DECODES && !WIDE), "only 4-bit weights take tokens with one scale per row");

// FP8 MMAs accumulate in fewer bits than f32, so each block is multiplied apart and then added, with its scales.
template <int WIDTH>
INLINE void multiply_from_shared(Totals& total, const auto& consumer, auto& ring, u32 blocks) {
  ROLLED_FOR (u32 block = 0; block < blocks; block++, ring.next(STAGES)) {
    const u32 tokens = consumer.tokens_of(ring), weights = consumer.weights_of(ring);
    float part[2][TERMS * WIDTH / 2];
    TokenScales<WIDTH> scales;
    consumer.acquire(ring);
    const float2 of_weights = BLOCK_SCALES ? consumer.block_scales(ring) : make_float2(1, 1);
    scales.load(consumer, consumer.scales_of(ring));
    UNROLLED_FOR (int pass = 0; pass < 2; pass++) {
      pin<TERMS * WIDTH / 2>(part[pass]);
      wgmma_fence();
      UNROLLED_FOR (int k = 0; k < 4; k++)
        Wgmma<TERMS * WIDTH>::e4m3(part[pass], descriptor(weights + pass * 1024, k), descriptor(tokens, k), k);
      wgmma_commit();
    }
    UNROLLED_FOR (int pass = 0; pass < 2; pass++) {
      wgmma_wait(1 - pass);
      pin<TERMS * WIDTH / 2>(part[pass]);
      const float of_rows = pass ? of_weights.y : of_weights.x;
      UNROLLED_FOR (int i = 0; i < WIDTH / 2; i++)
        total[pass][i] = fmaf(scales[i] * of_rows, both_terms<WIDTH>(part[pass], i), total[pass][i]);
      pin<WIDTH / 2>(total[pass]);
    }
    finish_reads<WIDTH / 2>(total[0], total[1]), consumer.release(ring);
  }
}

// 16-bit MMAs accumulate in f32, and need no scales.
template <int WIDTH>
INLINE void multiply_unquantized(Totals& total, const auto& consumer, auto& ring, u32 blocks) {
  ROLLED_FOR (u32 left = blocks * STAGES_PER_BLOCK; left > 0; left--, ring.next(STAGES)) {
    const u32 tokens = consumer.tokens_of(ring), weights = consumer.weights_of(ring);
    consumer.acquire(ring);
    pin<WIDTH / 2>(total[0]), pin<WIDTH / 2>(total[1]);
    wgmma_fence();
    UNROLLED_FOR (int i = 0; i < 8; i++)
      multiply_halves<WIDTH>(total[i % 2], descriptor(weights + i % 2 * 1024, i / 2), descriptor(tokens, i / 2), true);
    wgmma_commit();
    wgmma_wait(0);
    pin<WIDTH / 2>(total[0]), pin<WIDTH / 2>(total[1]);
    consumer.release(ring);
  }
}

// Runs an item at the narrowest width from WIDTH up that holds its rows. `row_scales` is where its tokens' scales
// lie, with ROW_SCALES.
template <int WIDTH>
INLINE void multiply_item(Totals& total, const auto& consumer, auto& ring, u32 rows, u32 blocks, u32 row_scales) {
  if constexpr (WIDTH < TOKENS) {
    if (rows > WIDTH) return multiply_item<WIDTH + (BIG ? 16 : 8)>(total, consumer, ring, rows, blocks, row_scales);
  }
  UNROLLED_FOR (int i = 0; i < WIDTH / 2; i++) total[0][i] = total[1][i] = 0;
  __builtin_assume(blocks > 0);
  if constexpr (CODE_BITS == 16) multiply_unquantized<WIDTH>(total, consumer, ring, blocks);
  else if constexpr (WIDE && WIDTH == 8) multiply_by_warps(total, consumer, ring, blocks);
  else if constexpr (WIDE) multiply_wide<WIDTH>(total, consumer, ring, blocks);
  else if constexpr (ROW_SCALES) multiply_row_scaled<WIDTH>(total, consumer, ring, blocks, row_scales);
  else if constexpr (DECODES) multiply_scaled<WIDTH>(total, consumer, ring, blocks);
  else multiply_from_shared<WIDTH>(total, consumer, ring, blocks);
  // Left unset, these would stay live from one item to the next, and the widest loop would spill.
  UNROLLED_FOR (int i = WIDTH / 2; i < ACC; i++) total[0][i] = total[1][i] = 0;
}
