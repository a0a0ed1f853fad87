// The warps that bring a MoE GEMM its tokens and their scales. See feed.cuh.
#pragma once
#include "ring.cuh"

// Copies the scales of rows first, first + STRIDE and so on: once for an item with ROW_SCALES, or else for each block.
template <u32 STRIDE>
struct ScaleCopier {
  static constexpr int HELD = WIDE ? 0 : (TOKENS + STRIDE - 1) / STRIDE;
  u32 first, rows, at[HELD + WIDE];

  INLINE ScaleCopier(const Args& args, const Item& item, u32 slot, u32 first) : first(first), rows(item.tile.rows) {
    UNROLLED_FOR (int j = 0; j < HELD; j++) {
      const u32 row = item.tile.first_row + min(first + STRIDE * j, rows - 1);
      at[j] = (STAGE == 1 ? load_fresh(args.token_of_row + row) : row) * args.blocks;
      if (!ROW_SCALES) at[j] += item.first_block;
    }
    if (ROW_SCALES) copy(args, slot + ROW_SCALES_AT);
  }
  INLINE void copy(const Args& args, u32 to) {
    UNROLLED_FOR (int j = 0; j < HELD; j++)
      if (first + STRIDE * j < rows) copy_f32(to + scale_at(first) + 4 * STRIDE * j, args.token_scales + at[j]++);
  }
  INLINE void next_block(const Args& args, u32 base, u32 stage) {
    if (!ROW_SCALES) copy(args, base + SCALES_AT + stage * SCALE_BYTES);
  }
};

// Warp `half` copies rows 8i + 4 * half to 8i + 4 * half + 3, eight lanes to a row. Each of its instructions delays the
// MMAs, so a lane holds all its rows' offsets.
INLINE void gather_tokens(const Args& args, u32 half) {
  const u32 base = shared_base(), lane = lane_id(), row_in_8 = 4 * half + lane / 8;
  const u32 to_first = base + TOKENS_AT + row_in_8 * 128 + (lane % 8 * 16 ^ swizzle_of(row_in_8));
  Ring ring;
  each_item(base, [&](const Item& item, u32 slot) {
    const u32 rows = uniform(item.tile.rows);
    const u32* tokens = args.token_of_row + item.tile.first_row + row_in_8;
    const int live = rows - row_in_8;
    u32 offsets[TOKENS / 8];
    UNROLLED_FOR (int i = 0; i < TOKENS / 8; i++) offsets[i] = load_fresh_if(8 * i < live, tokens + 8 * i);
    ScaleCopier<64> scales(args, item, slot, 32 * half + lane);
    const u32 pitch = uniform(args.blocks * BLOCK_BYTES);
    UNROLLED_FOR (int i = 0; i < TOKENS / 8; i++) {
      offsets[i] = offsets[i] * pitch + lane % 8 * 16;
      asm volatile("" : "+r"(offsets[i]));
    }
    const u8* from = args.tokens + uniform(item.first_block) * BLOCK_BYTES;
    ROLLED_FOR (u32 left = stages_of(item); left > 0; left--, from += STAGE_PLANES * 128, ring.next(STAGES)) {
      if constexpr (LATER_COMPILER) asm volatile("" : "+l"(from));  // or it keeps a 64-bit address per row
      const u32 to = to_first + ring.stage * TOKEN_BYTES;
      barrier_wait(base + EMPTY_AT + 8 * ring.stage, ring.phase ^ 1);
      UNROLLED_FOR (int i = 0; i < TOKENS / 8; i++) {
        if (i % 4 == 0 && i > 0 && 8 * i >= rows) break;
        UNROLLED_FOR (int plane = 0; plane < STAGE_PLANES; plane++)
          copy_16_bytes_if(to + plane * plane_pitch(rows) + 8 * i * 128, from + offsets[i] + plane * 128, 8 * i < live);
      }
      scales.next_block(args, base, ring.stage);
      arrive_after_copies(base + LANDED_AT + 8 * ring.stage);
    }
  });
  copies_wait();
}

INLINE void load_intermediate(const Args& args) {
  const u32 base = shared_base(), pitch = args.plane_rows * 128;
  const u64 policy = l2_policy(false);
  Ring ring;
  each_item(base, [&](const Item& item, u32 slot) {
    const u32 rows = uniform(item.tile.rows), bytes = rows * 128;
    const u8* from = args.tokens + uniform(item.tile.first_row) * 128;
    if (SPLITS_K) from += uniform(item.first_block) * BLOCK_PLANES * pitch;
    ScaleCopier<32> scales(args, item, slot, lane_id());
    ROLLED_FOR (u32 left = stages_of(item); left > 0; left--, from += STAGE_PLANES * pitch, ring.next(STAGES)) {
      const u32 full = base + FULL_AT + 8 * ring.stage, to = base + TOKENS_AT + ring.stage * TOKEN_BYTES;
      barrier_wait(base + EMPTY_AT + 8 * ring.stage, ring.phase ^ 1);
      if (elect_one()) {
        barrier_expect(full, STAGE_PLANES * bytes);
        UNROLLED_FOR (int plane = 0; plane < STAGE_PLANES; plane++)
          load_run(to + plane * plane_pitch(rows), from + plane * pitch, bytes, full, policy);
      }
      scales.next_block(args, base, ring.stage);
      arrive_after_copies(full);
    }
  });
  copies_wait();
}

INLINE void relay_tokens() {
  const u32 base = shared_base();
  Ring ring;
  each_item(base, [&](const Item& item, u32) {
    ROLLED_FOR (u32 left = stages_of(item); left > 0; left--, ring.next(STAGES)) {
      barrier_wait(base + LANDED_AT + 8 * ring.stage, ring.phase);
      fence_async_proxy();
      barrier_arrive_if(base + FULL_AT + 8 * ring.stage, elect_one());
    }
  });
}
