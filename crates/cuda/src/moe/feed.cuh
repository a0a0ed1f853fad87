// The frame of a MoE GEMM on Hopper: one persistent CTA per SM, whose last four warps feed the first eight.
// The kernel that includes this supplies `multiply`.
//
// Macros   Those of the headers; STAGES; ROW_SCALES, for tokens with one scale per row (see level.cu);
//          STAGING_BYTES, shared memory for results on their way out.
// Warps    0-7 multiply and finish. 8 takes items and loads their weights. In the first GEMM, 9 and 10 gather their
//          tokens, and 11 passes their arrival on, through the fence that ordinary copies need before wgmma reads
//          them. In the second, 9 loads the intermediate by bulk copies.
// Sync     posted[slot]: warp 8 -> all, an item. landed[s]: gatherers -> warp 11. full[s]: loaders -> math.
//          empty[s]: math -> loaders. Slots need no barrier back: there are two more of them than stages.
// PDL      The first GEMM waits before anything, and only then admits the second. So the second finds the sort
//          complete, and fills its ring with weights before its own wait.
#pragma once
#include "finish.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

constexpr bool BIG = TOKENS > 32;
constexpr u32 TOKEN_BYTES = TOKENS * BLOCK_BYTES, TOKEN_SCALE_BYTES = (TOKENS + 15) / 16 * 64;
// With a stage come its tokens' scales, then those of FP8 weights. With an item come its factors, then its row scales.
constexpr u32 SCALE_BYTES = ROW_SCALES ? 0 : TOKEN_SCALE_BYTES + 16;
constexpr u32 SLOTS = STAGES + 2, FACTORS_AT = sizeof(Item), ROW_SCALES_AT = FACTORS_AT + (FORMAT == FP8 ? 0 : 1024);
constexpr u32 SLOT_BYTES = ROW_SCALES_AT + (ROW_SCALES ? TOKEN_SCALE_BYTES : 0);
constexpr u32 TOKENS_AT = 0, PANELS_AT = STAGES * TOKEN_BYTES, SCALES_AT = PANELS_AT + STAGES * PANEL_BYTES;
constexpr u32 SLOTS_AT = SCALES_AT + STAGES * SCALE_BYTES, FINISH_AT = SLOTS_AT + SLOTS * SLOT_BYTES;
constexpr u32 STAGING_AT = FINISH_AT + FINISH_BYTES, FULL_AT = STAGING_AT + STAGING_BYTES,
              EMPTY_AT = FULL_AT + 8 * STAGES, LANDED_AT = EMPTY_AT + 8 * STAGES;
constexpr u32 POSTED_AT = LANDED_AT + 8 * STAGES;
static_assert(POSTED_AT + 8 * SLOTS == SHARED_BYTES, "the host and the kernel disagree on shared memory");

// Where a token's scale lies among a tile's, so that one load gives a lane those of four of its accumulators' columns.
INLINE u32 scale_at(u32 token) { return (token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2) * 4; }

INLINE Ring after(Ring ring, bool moves = true) {
  if (moves) ring.next(STAGES);
  return ring;
}

// Calls visit(item, slot address) for each of the CTA's items. One with no blocks ends them.
INLINE void each_item(u32 base, auto visit) {
  for (Ring slots;; slots.next(SLOTS)) {
    barrier_wait(base + POSTED_AT + 8 * slots.stage, slots.phase);
    const u32 slot = base + SLOTS_AT + slots.stage * SLOT_BYTES;
    const Item& item = *shared_address<Item>(slot);
    if (uniform(item.blocks) == 0) return;
    visit(item, slot);
  }
}

INLINE void load_weights(const Args& args) {
  constexpr u32 TICKET_LEAD = 3;  // blocks before an item's end, which hide the ticket's round trip
  const u32 base = shared_base();
  Schedule schedule(args);
  Ring ring;
  for (Ring slots;; slots.next(SLOTS)) {
    const u32 slot = base + SLOTS_AT + slots.stage * SLOT_BYTES;
    Item item = {};
    const bool more = schedule.next(item);
    *shared_address<Item>(slot) = item;
    barrier_arrive_if(base + POSTED_AT + 8 * slots.stage, true);
    if (!more) return;
    const u64 policy = l2_policy(item.tile.only), slab = item.slab(args), first = slab * args.blocks + item.first_block;
    ROLLED_FOR (u32 block = 0; block < item.blocks; block++, ring.next(STAGES)) {
      const u32 full = base + FULL_AT + 8 * ring.stage, scales = base + SCALES_AT + ring.stage * SCALE_BYTES;
      barrier_wait(base + EMPTY_AT + 8 * ring.stage, ring.phase ^ 1);
      barrier_expect(full, PANEL_BYTES + (FORMAT == FP8 ? 16 : block == 0 ? 1024 : 0));
      load_run(base + PANELS_AT + ring.stage * PANEL_BYTES, args.panels + (first + block) * PANEL_BYTES, PANEL_BYTES,
               full, policy);
      if (FORMAT == FP8)
        load_run(scales + TOKEN_SCALE_BYTES, args.factors + (first + block) * 4, 16, full, l2_policy(false));
      else if (block == 0) load_run(slot + FACTORS_AT, args.factors + slab * 256, 1024, full, policy);
      if (block + TICKET_LEAD == max(item.blocks, TICKET_LEAD)) schedule.draw_ticket();
    }
  }
}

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
    ROLLED_FOR (u32 left = uniform(item.blocks); left > 0; left--, from += BLOCK_BYTES, ring.next(STAGES)) {
      const u32 to = to_first + ring.stage * TOKEN_BYTES;
      barrier_wait(base + EMPTY_AT + 8 * ring.stage, ring.phase ^ 1);
      UNROLLED_FOR (int i = 0; i < TOKENS / 8; i++) {
        if (i % 4 == 0 && i > 0 && 8 * i >= rows) break;
        UNROLLED_FOR (int plane = 0; plane < BLOCK_PLANES; plane++)
          copy_16_bytes_if(to + (plane * TOKENS + 8 * i) * 128, from + offsets[i] + plane * 128, 8 * i < live);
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
    const u32 bytes = uniform(item.tile.rows) * 128;
    const u8* from = args.tokens + uniform(item.tile.first_row) * 128;
    ScaleCopier<32> scales(args, item, slot, lane_id());
    ROLLED_FOR (u32 left = uniform(item.blocks); left > 0; left--, from += BLOCK_PLANES * pitch, ring.next(STAGES)) {
      const u32 full = base + FULL_AT + 8 * ring.stage, to = base + TOKENS_AT + ring.stage * TOKEN_BYTES;
      barrier_wait(base + EMPTY_AT + 8 * ring.stage, ring.phase ^ 1);
      if (elect_one()) {
        barrier_expect(full, BLOCK_PLANES * bytes);
        UNROLLED_FOR (int plane = 0; plane < BLOCK_PLANES; plane++)
          load_run(to + plane * TOKENS * 128, from + plane * pitch, bytes, full, policy);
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
    ROLLED_FOR (u32 left = uniform(item.blocks); left > 0; left--, ring.next(STAGES)) {
      barrier_wait(base + LANDED_AT + 8 * ring.stage, ring.phase);
      fence_async_proxy();
      barrier_arrive_if(base + FULL_AT + 8 * ring.stage, elect_one());
    }
  });
}

INLINE void multiply(const Args& args, u32 warp);

// Small tiles leave registers free, so that the launches on either side can wait on the same SM.
extern "C" __global__ void __launch_bounds__(BIG ? 384 : 512, 1) kernel(const __grid_constant__ Args args) {
  const u32 warp = warp_id(), at = shared_base() + 8 * threadIdx.x;
  if (threadIdx.x < STAGES)
    barrier_init(at + FULL_AT, STAGE == 1 ? 2 : 34), barrier_init(at + EMPTY_AT, 8), barrier_init(at + LANDED_AT, 64);
  if (threadIdx.x < SLOTS) barrier_init(at + POSTED_AT, 1), fence_barrier_init();
  __syncthreads();

  if (warp >= 8) {
    if (BIG) shrink_registers<40>();
    if (STAGE == 1 || warp > 8) wait_for_previous_grid(), admit_next_grid();
    if (warp == 8) {
      if (elect_one()) load_weights(args);
    } else if constexpr (STAGE == 1) {
      warp == 11 ? relay_tokens() : gather_tokens(args, warp - 9);
    } else if (warp == 9) {
      load_intermediate(args);
    }
  } else {
    if (BIG) grow_registers<232>();
    wait_for_previous_grid();
    multiply(args, warp);
  }
}
