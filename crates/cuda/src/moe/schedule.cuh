// What both GEMMs of a MoE are given, and how their CTAs share the work out.
//
// An item is one tile of tokens times one tile of 256 weight rows. The second GEMM deals its short items round robin.
// The first hands them out by ticket: items that share weights then start together, and find them in L2. Those that
// would make a partial last round are instead cut along K into equal runs, which go first, so that every SM streams
// weights to the end however few the tokens. Tickets decide only where an item runs, and so change no bit.
//
// Macros   STAGE, 1 or 2; TOKENS, the most rows in a tile.
#pragma once
#include "routing.cuh"

struct Args {
  const u8* panels;
  const float *factors, *bias;  // see panel.cuh; the bias may be null
  u8* tokens;                   // see tokens.cuh: a row per token in the first GEMM, and planes in the second
  const float* token_scales;
  const u32* tile_count;
  const Tile* tiles;
  const u32* token_of_row;
  const float* weight_of_row;  // set only if routing weights apply before the activation
  u8* out;  // planes, as in rows.cuh: `row_tiles` blocks of the intermediate, or tiles of 16-bit results
  float* out_scales;
  float4* partials;
  u32 *counters, *tickets;
  u32 row_tiles, blocks;          // tiles of weight rows that this launch takes from each expert, and K blocks
  float limit, alpha, up_offset;  // of gate * sigmoid(alpha * gate) * (up + up_offset)
  u32 expert_tiles;               // all the tiles that an expert has
  u32 plane_rows, padding;
};
static_assert(sizeof(Args) == ARGS_BYTES, "the host and the kernel disagree on Args");

struct alignas(16) Item {
  Tile tile;
  u32 row_tile, first_block, blocks;
  u32 parts;              // the CTAs that share the item's K
  u32 part_at, first_at;  // places in `partials`: this CTA's, and the first of the item's

  INLINE u32 slab(const Args& args) const { return tile.expert * args.expert_tiles + row_tile; }
};

class Schedule {
  static constexpr u32 MOST_PARTS = 8;  // the last CTA to finish reads them all
  const Args& args;
  u32 whole;                            // items that one CTA does alone
  u32 ticket = blockIdx.x - gridDim.x;  // the next of them, less those that CTAs start with
  bool drawing = false;
  u32 units = 0, sharers = 0;  // K blocks of the other items, and the CTAs that they are dealt to
  u32 unit = 0, unit_end = 0;

  INLINE u32 owner(u32 of_unit) const { return ((of_unit + 1) * sharers - 1) / units; }

 public:
  INLINE Schedule(const Args& args) : args(args), whole(load_fresh(args.tile_count) * args.row_tiles) {
    if (STAGE == 2) return;
    u32 rest = whole % gridDim.x;
    // Too few to give every SM a share: the last full round is cut up with them.
    if (TOKENS <= 32 && rest > 0 && rest < whole && rest * MOST_PARTS < gridDim.x) rest += gridDim.x;
    whole -= rest, units = rest * args.blocks, sharers = min(gridDim.x, rest * min(MOST_PARTS, args.blocks));
    if (blockIdx.x < sharers) unit = blockIdx.x * units / sharers, unit_end = (blockIdx.x + 1) * units / sharers;
  }

  // Fixes the item after the current one. Call it once per item, as late as its latency allows.
  // Without it, items go round robin.
  INLINE void draw_ticket() {
    if (STAGE == 1 && drawing) ticket = atomicAdd(args.tickets, 1);
  }

  INLINE bool next(Item& item) {
    u32 index = ticket + gridDim.x;
    if (unit < unit_end) {
      const u32 shared_item = unit / args.blocks, start = shared_item * args.blocks, first = owner(start);
      index = whole + shared_item;
      item.first_block = unit - start, item.blocks = min(unit_end, start + args.blocks) - unit;
      // Runs and items both ascend, so their sum numbers the pieces.
      item.parts = owner(start + args.blocks - 1) - first + 1;
      item.part_at = blockIdx.x + shared_item, item.first_at = first + shared_item;
      unit += item.blocks;
    } else {
      if (index >= whole) return false;
      item.first_block = 0, item.blocks = args.blocks, item.parts = 1, item.part_at = item.first_at = 0;
      ticket = index, drawing = whole > gridDim.x;
    }
    item.tile = load_fresh(args.tiles + index / args.row_tiles);
    item.row_tile = index % args.row_tiles;
    return true;
  }
};
