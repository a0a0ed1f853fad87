// The shared memory of a MoE GEMM on Hopper, and the ways that its warps walk it. See feed.cuh.
#pragma once
#include "finish.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

constexpr bool BIG = TOKENS > 32;
// A stage holds one K block, or half a block of 16-bit weights, so that the ring is as deep for them as for FP8.
constexpr u32 STAGES_PER_BLOCK = CODE_BITS == 16 ? 2 : 1, STAGE_PLANES = BLOCK_PLANES / STAGES_PER_BLOCK;
constexpr u32 WEIGHT_BYTES = PANEL_BYTES / STAGES_PER_BLOCK;
constexpr u32 TOKEN_BYTES = TOKENS * STAGE_PLANES * 128, TOKEN_SCALE_BYTES = (TOKENS + 15) / 16 * 64;
// With a stage come its tokens' scales, then those of FP8 weights. With an item come its factors, then its row scales.
constexpr u32 SCALE_BYTES = ROW_SCALES ? 0 : TOKEN_SCALE_BYTES + 16;
constexpr u32 SLOTS = STAGES + 2, FACTORS_AT = sizeof(Item), ROW_SCALES_AT = FACTORS_AT + (BLOCK_SCALES ? 0 : 1024);
constexpr u32 SLOT_BYTES = ROW_SCALES_AT + (ROW_SCALES ? TOKEN_SCALE_BYTES : 0);
constexpr u32 TOKENS_AT = 0, PANELS_AT = STAGES * TOKEN_BYTES, SCALES_AT = PANELS_AT + STAGES * WEIGHT_BYTES;
constexpr u32 SLOTS_AT = SCALES_AT + STAGES * SCALE_BYTES, FINISH_AT = SLOTS_AT + SLOTS * SLOT_BYTES;
constexpr u32 STAGING_AT = FINISH_AT + FINISH_BYTES, FULL_AT = STAGING_AT + STAGING_BYTES,
              EMPTY_AT = FULL_AT + 8 * STAGES, LANDED_AT = EMPTY_AT + 8 * STAGES;
constexpr u32 POSTED_AT = LANDED_AT + 8 * STAGES, MAILED_AT = POSTED_AT + 8 * SLOTS, MAIL_AT = MAILED_AT + 8 * SLOTS;
static_assert(MAIL_AT + 4 * SLOTS == SHARED_BYTES, "the host and the kernel disagree on shared memory");

// Where a token's scale lies among a tile's, so that one load gives a lane those of four of its accumulators' columns.
INLINE u32 scale_at(u32 token) { return (token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2) * 4; }

// How far apart a stage has the planes of a tile's tokens. Two terms make one MMA, so no unused rows lie between them.
INLINE u32 plane_pitch(u32 rows) { return (TERMS == 2 && TOKENS > 8 ? (rows + 7) / 8 * 8 : TOKENS) * 128; }

// The stages that an item passes through.
INLINE u32 stages_of(const Item& item) { return uniform(item.blocks) * STAGES_PER_BLOCK; }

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

// One MMA of 16-bit operands that are both in shared memory.
template <int WIDTH>
INLINE void multiply_halves(float* d, u64 a, u64 b, bool adds) {
  if constexpr (MMA_TYPE == BF16) Wgmma<WIDTH>::bf16(d, a, b, adds);
  else Wgmma<WIDTH>::f16(d, a, b, adds);
}

// Frees a stage in each CTA of the cluster: either may fill the other's.
struct Releaser {
  u32 at = RANKS == 1 ? uniform(shared_base()) + EMPTY_AT : held(in_rank(shared_base() + EMPTY_AT, lane_id() % RANKS));

  INLINE void operator()(const Ring& ring) const {
    barrier_arrive_if<(RANKS > 1)>(at + 8 * ring.stage, RANKS == 1 ? elect_one() : lane_id() < RANKS);
  }
};
