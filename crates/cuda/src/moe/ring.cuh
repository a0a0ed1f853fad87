// The shared memory of a MoE GEMM on Hopper, and the ways that its warps walk it. See feed.cuh.
#pragma once
#include "finish.cuh"
#include "stage.cuh"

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

// How far apart a stage has the planes of a tile's tokens. Two terms make one MMA, so no unused rows lie between them.
INLINE u32 plane_pitch(u32 rows) { return (TERMS == 2 && TOKENS > 8 ? (rows + 7) / 8 * 8 : TOKENS) * 128; }

// The stages that an item passes through.
INLINE u32 stages_of(const Item& item) { return uniform(item.blocks) * STAGES_PER_BLOCK; }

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

// Frees a stage in each CTA of the cluster: either may fill the other's.
struct Releaser {
  u32 at = RANKS == 1 ? uniform(shared_base()) + EMPTY_AT : held(in_rank(shared_base() + EMPTY_AT, lane_id() % RANKS));

  INLINE void operator()(const Ring& ring) const {
    barrier_arrive_if<(RANKS > 1)>(at + 8 * ring.stage, RANKS == 1 ? elect_one() : lane_id() < RANKS);
  }
};
