// Either GEMM of a MoE with weights on wgmma's 64-row side, two passes per warpgroup. A tile's tokens, and their second
// terms if any, are the MMA's width, which is chosen per tile. Weights are read from shared memory if the MMAs take
// them as they are, and otherwise decoded in registers.
#include "decoded.cuh"

constexpr bool DECODES = !NATIVE || WIDE != (CODE_BITS == 16);
static_assert(DECODES == PERMUTED && !(WIDE && BLOCK_SCALES) && (WIDE || !GROUP_SCALES), "no such scheme");
static_assert(RANKS == 1, "descriptors here take no account of a cluster");
static_assert(TERMS == 1 || !BIG, "the second terms follow the first at the next multiple of 8 rows");
static_assert(!ROW_SCALES || (DECODES && !WIDE), "only 4-bit weights take tokens with one scale per row");

// FP8 MMAs accumulate in fewer bits than f32, so each block is multiplied apart and then added, with its scales.
template <int WIDTH>
INLINE void multiply_from_shared(Totals& total, const Consumer& consumer, Ring& ring, u32 blocks) {
  ROLLED_FOR (u32 block = 0; block < blocks; block++, ring.next(STAGES)) {
    const u32 tokens = consumer.base / 16 + (TOKENS_AT + ring.stage * TOKEN_BYTES) / 16;
    const u32 weights = consumer.base / 16 + (PANELS_AT + ring.stage * PANEL_BYTES) / 16 + consumer.warp / 4 * 512;
    float part[2][TERMS * WIDTH / 2];
    TokenScales<WIDTH> scales;
    consumer.acquire(ring);
    const float2 of_weights =
        BLOCK_SCALES ? *shared_address<float2>(consumer.scales_of(ring) + TOKEN_SCALE_BYTES) : make_float2(1, 1);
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
      if (pass == 1) consumer.release(ring);
      const float of_rows = (STAGE == 1 ? pass : consumer.warp / 4) ? of_weights.y : of_weights.x;
      UNROLLED_FOR (int i = 0; i < WIDTH / 2; i++)
        total[pass][i] = fmaf(scales[i] * of_rows, both_terms<WIDTH>(part[pass], i), total[pass][i]);
      pin<WIDTH / 2>(total[pass]);
    }
  }
}

// 16-bit MMAs accumulate in f32, and need no scales.
template <int WIDTH>
INLINE void multiply_unquantized(Totals& total, const Consumer& consumer, Ring& ring, u32 blocks) {
  ROLLED_FOR (u32 left = blocks * STAGES_PER_BLOCK; left > 0; left--, ring.next(STAGES)) {
    const u32 tokens = consumer.base / 16 + (TOKENS_AT + ring.stage * TOKEN_BYTES) / 16;
    const u32 weights = consumer.base / 16 + (PANELS_AT + ring.stage * WEIGHT_BYTES) / 16 + consumer.warp / 4 * 512;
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

// Runs an item at the narrowest width from WIDTH up that holds its rows.
template <int WIDTH>
INLINE void multiply_item(Totals& total, const Consumer& consumer, Ring& ring, u32 rows, u32 blocks, u32 slot) {
  if constexpr (WIDTH < TOKENS) {
    if (rows > WIDTH) return multiply_item<WIDTH + (BIG ? 16 : 8)>(total, consumer, ring, rows, blocks, slot);
  }
  UNROLLED_FOR (int i = 0; i < WIDTH / 2; i++) total[0][i] = total[1][i] = 0;
  __builtin_assume(blocks > 0);
  if constexpr (CODE_BITS == 16) multiply_unquantized<WIDTH>(total, consumer, ring, blocks);
  else if constexpr (WIDE) multiply_wide<WIDTH>(total, consumer, ring, blocks);
  else if constexpr (ROW_SCALES) multiply_row_scaled<WIDTH>(total, consumer, ring, blocks, slot);
  else if constexpr (DECODES) multiply_scaled<WIDTH>(total, consumer, ring, blocks);
  else multiply_from_shared<WIDTH>(total, consumer, ring, blocks);
  // Left unset, these would stay live from one item to the next, and the widest loop would spill.
  UNROLLED_FOR (int i = WIDTH / 2; i < ACC; i++) total[0][i] = total[1][i] = 0;
}

INLINE void multiply(const Args& args, u32 warp) {
  constexpr int NARROWEST = !BIG ? 8 : TOKENS <= 64 ? 16 : 32;
  const Consumer consumer{warp};
  Finisher<FINISH_AT> finisher;
  Ring ring;
  each_item(consumer.base, [&](const Item& item, u32 slot) {
    Totals total;
    multiply_item<NARROWEST>(total, consumer, ring, uniform(item.tile.rows), uniform(item.blocks), slot);
    const float4* factors = shared_address<float4>(slot + FACTORS_AT);
    finisher.finish(args, item, warp, total, BLOCK_SCALES ? make_float4(1, 1, 1, 1) : factors[threadIdx.x / 4]);
  });
}
