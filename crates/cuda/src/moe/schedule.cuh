// What both GEMMs of a MoE are given, and how their CTAs share the work out.
//
// An item is one tile of tokens times one tile of 256 weight rows. A CTA gets its next item by drawing a ticket from an
// atomic counter. Items that share weights then start together and find them in L2, and slower SMs take fewer items.
// Tickets decide only where an item runs, and so change no bit. In the first GEMM, items that would make a partial last
// round are instead cut along K into equal runs, which go first, so that every SM streams weights to the end however
// few the tokens. The second GEMM's items are too short to hide the atomic's latency, so it draws each ticket one item
// ahead. With small tiles, memory sets the pace of every SM alike, and it deals the items round robin instead. It then
// cuts up a partial round as well, if experts are wide enough for that to pay.
//
// With RANKS = 2, a cluster takes two items at a time, in step. Two tiles of one expert take the same weights, which
// then leave L2 once for both; a tile with no partner takes two tiles of weights. Their number must be even.
//
// Macros   STAGE, 1 or 2; TOKENS, the most rows in a tile; RANKS, 1 or 2.
#pragma once
#include "routing.cuh"

// See early_sum.cuh. Its first fields are those of combine.cu.
struct EarlySum {
  const u8* results;
  const int* row_of_slot;
  const float* weights;
  uint4* out;
  u32 token_count, out_pitch;
  u32 planes;       // 0 if there is nothing to sum
  float gemm_cost;  // what this launch's GEMM costs for a slot, over what the sum does
};

struct Args {
  const u8* panels;
  const float *factors, *bias;  // see panel.cuh; the bias may be null
  u8* tokens;                   // see tokens.cuh: a row per token in the first GEMM, and planes in the second
  const float* token_scales;
  const u32* tile_count;
  const Tile* tiles;
  const u32* token_of_row;
  const float* weight_of_row;  // set only if one of the GEMMs applies the routing weights
  u8* out;  // planes, as in rows.cuh: `row_tiles` blocks of the intermediate, or tiles of 16-bit results
  float* out_scales;
  float4* partials;
  u32 *counters, *tickets;
  u32 row_tiles, blocks;  // tiles of weight rows that this launch takes from each expert, and K blocks
  float limit, alpha, up_offset, beta, linear_beta;  // see totals.cuh
  u32 expert_tiles;                                  // all the tiles that an expert has
  u32 plane_rows;
  // The first GEMM ends by pulling up to `fetches` of the second's panels into L2.
  u32 fetches, next_expert_panels;
  const u8* next_panels;
  EarlySum early;
};

constexpr bool SPLITS_K = STAGE == 1 || TOKENS <= 32;

struct alignas(16) Item {
  Tile tile;
  u32 row_tile, first_block, blocks;
  u32 parts;              // the CTAs that share the item's K
  u32 part_at, first_at;  // places in `partials`: this CTA's, and the first of the item's

  INLINE u32 slab(const Args& args) const { return tile.expert * args.expert_tiles + row_tile; }
  INLINE bool shares_weights() const { return RANKS == 2 && tile.side() != Tile::ALONE; }
};

// Counts a cluster as one CTA, and its items as one.
class Schedule {
  static constexpr u32 MOST_PARTS = 8;  // the last CTA to finish reads them all
  static constexpr u32 SPLIT_COST = 6;  // the K blocks that take as long as adding up parts does
  const Args& args;
  const u32 cta = blockIdx.x / RANKS, ctas = gridDim.x / RANKS, rank = blockIdx.x % RANKS;
  const u32 per_tile = args.row_tiles / RANKS;
  u32 whole;                // items that one CTA does alone
  u32 ticket = cta - ctas;  // the next to be drawn, less the STAGE rounds that CTAs start with
  bool drawing = false;
  u32 units = 0, sharers = 0;  // K blocks of the other items, and the CTAs that they are dealt to
  u32 unit = 0, unit_end = 0;
  u32 coming_index;  // the second GEMM reads each tile an item ahead
  Tile coming;

  INLINE u32 owner(u32 of_unit) const { return ((of_unit + 1) * sharers - 1) / units; }
  INLINE void read_ahead(u32 index) {
    coming_index = index;
    if (index < whole) coming = load_fresh(args.tiles + index / per_tile);
  }

  INLINE void split_last_round() {
    u32 rest = whole % ctas;
    if (STAGE == 2 && args.blocks * (ctas - rest) < SPLIT_COST * ctas) return;
    // Too few to give every SM a share: the last full round is cut up with them.
    if (TOKENS <= 32 && rest > 0 && rest < whole && rest * MOST_PARTS < ctas) rest += ctas;
    whole -= rest, units = rest * args.blocks, sharers = min(ctas, rest * min(MOST_PARTS, args.blocks));
    if (cta < sharers) unit = cta * units / sharers, unit_end = (cta + 1) * units / sharers;
  }

 public:
  INLINE Schedule(const Args& args) : args(args), whole(load_fresh(args.tile_count) * per_tile) {
    if (SPLITS_K) split_last_round();
    if (STAGE == 2) read_ahead(cta);
  }

  // Whether a ticket is due during the current item. If none is given, items go round robin.
  INLINE bool wants_ticket() const { return (STAGE == 1 || TOKENS > 32) && drawing; }
  INLINE u32& next_ticket() { return ticket; }

  INLINE bool next(Item& item) {
    u32 index = STAGE == 1 ? ticket + ctas : coming_index;
    const bool is_shared = SPLITS_K && unit < unit_end;
    if (is_shared) {
      const u32 shared_item = unit / args.blocks, start = shared_item * args.blocks, first = owner(start);
      index = whole + shared_item;
      item.first_block = unit - start, item.blocks = min(unit_end, start + args.blocks) - unit;
      // Runs and items both ascend, so their sum numbers the pieces. Each rank has its own places.
      item.parts = owner(start + args.blocks - 1) - first + 1;
      item.part_at = cta + shared_item + rank * 2 * ctas, item.first_at = first + shared_item + rank * 2 * ctas;
      unit += item.blocks;
    } else {
      if (index >= whole) return false;
      item.first_block = 0, item.blocks = args.blocks, item.parts = 1, item.part_at = item.first_at = 0;
      ticket += ctas, drawing = whole > STAGE * ctas;
    }
    item.tile = STAGE == 2 && !is_shared ? coming : load_fresh(args.tiles + index / per_tile);
    item.row_tile = index % per_tile;
    if (STAGE == 2 && !is_shared) read_ahead(ticket + ctas);
    if (!item.shares_weights()) {
      item.row_tile = item.row_tile * RANKS + rank;
    } else {
      const u32 side = item.tile.side() - Tile::FIRST;
      item.row_tile += side * per_tile;
      if (side != rank) item.tile = item.tile.partner();
    }
    return true;
  }
};
