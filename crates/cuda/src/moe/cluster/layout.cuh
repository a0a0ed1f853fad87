// The arguments and the shared memory of cluster.cu.
#pragma once
#include "stage.cuh"

struct Args {
  const void* x;
  const void* ids;       // or with ROUTED, the logits
  const float* weights;  // or with ROUTED, the router's bias
  const u8* padding;     // with ROUTED; it may be null
  const int* map;        // null if ids are local
  const u8* panels1;     // see panel.cuh; a bias may be null
  const float *factors1, *bias1;
  const u8* panels2;
  const float *factors2, *bias2;
  float4* partials;  // [token][topk][slice][row_tiles * 256], weighted, in the order of `takes`
  u32* taken;        // [token]: the experts that it takes, and so has partials for
  u32 token_count, columns, topk, experts, map_len;
  u32 blocks, slices, row_tiles;  // K blocks of the first GEMM and of the second, and the second's tiles
  u32 ranks;
  float limit, alpha, up_offset, beta, linear_beta;  // see totals.cuh
  float scale;                                       // the router's
};

static_assert(TOKENS == 8, "a math warp routes one token, and finishes one");
// Only those MMAs need a fence before they read what threads have written.
constexpr bool BY_WARPGROUPS = !WIDE || CODE_BITS == 16;
constexpr u32 NONE = ~0u, THREADS = MATH_THREADS + 32, CHOSEN_BARRIER = 1, LISTED_BARRIER = 2;

// What the CTA knows of the routing. Experts are local ones, or NONE.
struct Routes {
  u32 chosen[TOKENS * 32];  // by slot
  u32 listed[TOKENS * 32];  // each expert once
  u32 takes[TOKENS][32];    // by token, each expert once, with the sum of its weights; then NONE
  float weights[TOKENS][32];
  u32 count, padding[3];  // of those listed
};

// The tokens stay for the whole launch. The intermediate follows their last block, and so has the same layout.
constexpr u32 RESIDENT_BYTES = TOKENS * BLOCK_BYTES, INTERMEDIATE_AT = MOST_BLOCKS * RESIDENT_BYTES;
constexpr u32 PANELS_AT = INTERMEDIATE_AT + RESIDENT_BYTES, TOKEN_SCALES_AT = PANELS_AT + STAGES * WEIGHT_BYTES;
constexpr u32 BLOCK_SCALES_AT = TOKEN_SCALES_AT + (MOST_BLOCKS + 1) * TOKEN_SCALE_BYTES;
// A slot has the factors and the biases of one tile of rows. There are two more than stages, so none needs a barrier.
constexpr u32 SLOTS = STAGES + 2, BIAS_AT = BLOCK_SCALES ? 0 : 1024, SLOT_BYTES = BIAS_AT + 1024;
constexpr u32 SLOTS_AT = BLOCK_SCALES_AT + STAGES * 16, INBOX_AT = SLOTS_AT + SLOTS * SLOT_BYTES;
// Seven ranks need the most room for sums: the first finishes two tokens.
constexpr u32 SUMS_BYTES = 1024, STAGING_AT = INBOX_AT + 2 * 7 * SUMS_BYTES, STAGING_BYTES = 256 + 256 + 16;
constexpr u32 ROUTES_AT = STAGING_AT + TOKENS * STAGING_BYTES, FULL_AT = ROUTES_AT + sizeof(Routes);
constexpr u32 EMPTY_AT = FULL_AT + 8 * STAGES, GATHERED_AT = EMPTY_AT + 8 * STAGES, READY_AT = GATHERED_AT + 8 * TOKENS;
static_assert(READY_AT + 8 == SHARED_BYTES, "the host and the kernel disagree on shared memory");

INLINE Routes& routes() { return *shared_at<Routes>(ROUTES_AT); }

// A rank's share of every item: some K blocks of the first GEMM, and some tiles of the second.
// The tiles are dealt from the other end, so that no rank gets the larger share of both.
struct Portion {
  u32 rank, first_block, blocks, first_tile, tiles;

  INLINE explicit Portion(const Args& args) : rank(blockIdx.x % args.ranks) {
    const u32 last = args.ranks - 1 - rank;
    first_block = rank * args.blocks / args.ranks, blocks = (rank + 1) * args.blocks / args.ranks - first_block;
    first_tile = last * args.row_tiles / args.ranks, tiles = (last + 1) * args.row_tiles / args.ranks - first_tile;
  }
};

// Calls visit(expert, slice) for each of the cluster's items.
INLINE void each_item(const Args& args, u32 experts, auto visit) {
  ROLLED_FOR (u32 item = blockIdx.x / args.ranks; item < experts * args.slices; item += gridDim.x / args.ranks)
    visit(routes().listed[item / args.slices], item % args.slices);
}
