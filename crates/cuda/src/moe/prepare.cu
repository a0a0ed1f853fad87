// A MoE's first launch. The first `sorters` CTAs sort slots by expert and cut them into tiles.
// The last `fetchers` keep memory busy meanwhile, and the rest quantise tokens.
//
// Macros   Those of tokens.cuh; FP8_INPUT, for tokens that arrive as e4m3 with scales; MASKED, for the routing of
//          mask.cuh, which needs no sort.
// Order    The sort is stable, so a slot's row, and with it the order of its sums, depends on the routing alone.
//          Each sorter places its own run of the slots, and none waits for another. So it counts all the others' too,
//          unless they are so many that a launch of the sorters alone, with `only_counts`, has done that before.
// PDL      Nothing is touched before the wait.
#include "mask.cuh"
#include "tokens.cuh"

struct Args {
  const void* x;
  const float* x_scales;  // of the whole call, with FP8_INPUT
  const int *ids, *filter;
  const float* weights;
  u8* tokens;
  float* token_scales;
  u32* tile_count;
  Tile* tiles;
  u32* token_of_row;
  float* weight_of_row;
  int* row_of_slot;    // -1 for a slot with no local expert
  u32* counters;       // of split K and of tickets, cleared here
  u32* sorter_counts;  // [sorter][expert], or null
  const u8* panels;    // the first GEMM's
  RowMask mask;
  u32 row_stride, block_stride, expert_stride;  // of `x_scales`
  u32 token_count, columns, blocks, topk, experts;
  u32 filter_kind, filter_len;
  u32 tile_shift, granule;  // log2 of a tile's most rows; and the steps in which its cost rises, a power of two
  u32 sorters, counter_count;
  u32 fetchers, fetches, panel_bytes, expert_panels, only_counts;
};

constexpr u32 THREADS = 256, WARPS = THREADS / 32, NO_EXPERT = ~0u;

// The sum of `value` over the threads before this one.
INLINE u64 sum_before(u64 value) {
  __shared__ u64 of_warp[WARPS];
  u64 sum = value;
  UNROLLED_FOR (u32 step = 1; step < 32; step *= 2) {
    const u64 earlier = __shfl_up_sync(ALL_LANES, sum, step);
    if (lane_id() >= step) sum += earlier;
  }
  if (lane_id() == 31) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  UNROLLED_FOR (u32 warp = 0; warp < WARPS; warp++)
    if (warp < threadIdx.x / 32) sum += of_warp[warp];
  return sum - value;
}

// Fills `local` with each global id's local index.
INLINE void read_filter(const Args& args, int* local) {
  const u32 share = (args.filter_len + THREADS - 1) / THREADS, first = threadIdx.x * share,
            end = min(first + share, args.filter_len);
  u32 present = 0;
  for (u32 id = first; id < end; id++) present += (local[id] = args.filter[id]) != 0;
  if (args.filter_kind == MAP) return;
  u32 index = sum_before(present);
  for (u32 id = first; id < end; id++) local[id] = local[id] ? index++ : NO_EXPERT;
}

INLINE u32 local_expert(const Args& args, const int* local, u32 id) {
  return args.filter_kind == UNFILTERED ? id : id < args.filter_len ? local[id] : NO_EXPERT;
}

// Gives each expert its rows and tiles, and turns each warp's count into the next row that it may fill.
INLINE void lay_out(const Args& args, u32* counts) {
  const u32 experts = args.experts, share = (experts + THREADS - 1) / THREADS;
  const u32 first = threadIdx.x * share, end = min(first + share, experts);
  auto rows_of = [&](u32 expert) {
    u32 rows = 0;
    UNROLLED_FOR (u32 part = 0; part < WARPS + 2; part++) rows += counts[part * experts + expert];
    return rows;
  };
  auto tiles_for = [&](u32 rows) { return (rows + (1 << args.tile_shift) - 1) >> args.tile_shift; };
  u64 mine = 0;
  for (u32 expert = first; expert < end; expert++) mine += u64(tiles_for(rows_of(expert))) << 32 | rows_of(expert);
  const u64 before = sum_before(mine);
  u32 row = before, tile = before >> 32;
  for (u32 expert = first; expert < end; expert++) {
    const u32 rows = rows_of(expert), tiles = tiles_for(rows);
    if (MASKED) row = args.mask.of_expert(expert).first;
    if (blockIdx.x == 0 && rows) {
      // Even tiles: none is left with a few rows that cost a whole pass over the weights.
      const u32 size = tiles == 1 ? rows : min(1 << args.tile_shift, (rows - 1) / tiles + args.granule & -args.granule);
      auto rows_in = [&](u32 i) { return min(size, rows - i * size); };
      for (u32 i = 0; i < tiles; i++) {
        const u32 pairing = (i ^ 1) < tiles ? Tile::pairing_of(tiles, Tile::FIRST + i % 2, rows_in(i ^ 1))
                                            : Tile::pairing_of(tiles, Tile::ALONE, 0);
        args.tiles[tile + i] = {expert, row + i * size, rows_in(i), pairing};
      }
    }
    tile += tiles;
    UNROLLED_FOR (u32 part = 0; part < WARPS + 2; part++) {
      const u32 count = counts[part * experts + expert];
      counts[part * experts + expert] = row, row += count;
    }
  }
  if (blockIdx.x == 0 && threadIdx.x == THREADS - 1) *args.tile_count = tile;
}

INLINE void write_counts(const Args& args, const u32* counts) {
  ROLLED_FOR (u32 expert = threadIdx.x; expert < args.experts; expert += THREADS) {
    u32 rows = 0;
    UNROLLED_FOR (u32 warp = 0; warp < WARPS; warp++) rows += counts[(1 + warp) * args.experts + expert];
    args.sorter_counts[blockIdx.x * args.experts + expert] = rows;
  }
}
// Counts the slots before this sorter's and after them.
INLINE void read_counts(const Args& args, u32* counts) {
  constexpr int IN_FLIGHT = 16;
  ROLLED_FOR (u32 expert = threadIdx.x; expert < args.experts; expert += THREADS) {
    u32 before = 0, after = 0;
    ROLLED_FOR (u32 first = 0; first < args.sorters; first += IN_FLIGHT) {
      u32 rows[IN_FLIGHT];
      UNROLLED_FOR (u32 i = 0; i < IN_FLIGHT; i++)
        rows[i] = load_fresh_if(first + i < args.sorters, args.sorter_counts + ((first + i) * args.experts + expert));
      scheduling_fence();
      UNROLLED_FOR (u32 i = 0; i < IN_FLIGHT; i++)
        before += first + i < blockIdx.x ? rows[i] : 0, after += first + i > blockIdx.x ? rows[i] : 0;
    }
    counts[expert] = before, counts[(1 + WARPS) * args.experts + expert] = after;
  }
}

INLINE void sort(const Args& args) {
  const u32 experts = args.experts, slots = args.token_count * args.topk, lane = lane_id(), warp = threadIdx.x / 32;
  const u32 per_warp = (slots + args.sorters * THREADS - 1) / (args.sorters * THREADS) * 32;
  const u32 first = blockIdx.x * WARPS * per_warp, own = first + warp * per_warp, own_end = min(own + per_warp, slots);
  // [part][expert]: the slots before this CTA's, each of its warps', and those after.
  u32* counts = shared_at<u32>(0);
  int* local = shared_at<int>((WARPS + 2) * experts * 4);
  for (u32 i = threadIdx.x; i < (WARPS + 2) * experts; i += THREADS) counts[i] = 0;
  wait_for_previous_grid();
  if (blockIdx.x == 0)
    for (u32 i = threadIdx.x; i < args.counter_count; i += THREADS) args.counters[i] = 0;
  if (MASKED) {
    for (u32 expert = threadIdx.x; expert < experts; expert += THREADS)
      counts[expert] = args.mask.of_expert(expert).rows;
    __syncthreads();
    return lay_out(args, counts);
  }

  auto id_of = [&](u32 slot, u32 end) -> u32 { return slot < end ? args.ids[slot] : NO_EXPERT; };
  auto expert_of = [&](u32 id) { return local_expert(args, local, id); };
  auto count = [&]<int IN_FLIGHT>(u32 part, u32 from, u32 end, u32 stride) {
    ROLLED_FOR (; from < end; from += IN_FLIGHT * stride) {
      u32 ids[IN_FLIGHT];
      UNROLLED_FOR (int i = 0; i < IN_FLIGHT; i++) ids[i] = id_of(from + i * stride, end);
      UNROLLED_FOR (int i = 0; i < IN_FLIGHT; i++)
        if (expert_of(ids[i]) < experts) atomicAdd(counts + part * experts + expert_of(ids[i]), 1);
    }
  };
  u32 id = id_of(own + lane, own_end);
  if (args.filter_kind != UNFILTERED) read_filter(args, local);
  __syncthreads();
  count.operator()<8>(1 + warp, own + lane, own_end, 32);
  if (!args.sorter_counts) {
    count.operator()<32>(0, threadIdx.x, min(first, slots), THREADS);
    count.operator()<32>(1 + WARPS, first + WARPS * per_warp + threadIdx.x, slots, THREADS);
  } else if (!args.only_counts) {
    read_counts(args, counts);
  }
  __syncthreads();
  if (args.only_counts) return write_counts(args, counts);
  lay_out(args, counts);
  __syncthreads();

  u32* next_row = counts + (1 + warp) * experts;
  for (u32 slot = own + lane; slot - lane < own_end; slot += 32) {
    const u32 expert = min(expert_of(id), experts), alike = __match_any_sync(ALL_LANES, expert),
              rank = __popc(alike << 1 << (31 - lane));
    id = id_of(slot + 32, own_end);
    const int row = expert < experts ? int(next_row[expert] + rank) : -1;
    __syncwarp();
    if (row >= 0 && rank == 0) next_row[expert] += __popc(alike);
    __syncwarp();
    if (slot < own_end) args.row_of_slot[slot] = row;
    if (row >= 0) args.token_of_row[row] = slot / args.topk;
    if (row >= 0 && args.weights) args.weight_of_row[row] = args.weights[slot];
  }
}

// Pulls some of the first GEMM's panels into L2, spread evenly over the slots and over each expert.
INLINE void fetch_ahead(const Args& args, u32 fetcher) {
  const u32 slots = args.token_count * args.topk, index = threadIdx.x * args.fetchers + fetcher;
  const u32 panel = u64(index) * args.expert_panels / args.fetches;
  wait_for_previous_grid();
  auto if_in_use = [&](u32 expert) { return args.mask.of_expert(expert).rows ? expert : NO_EXPERT; };
  const u32 id = index >= args.fetches ? NO_EXPERT : MASKED ? if_in_use(index % args.experts) : args.ids[index % slots];
  if (args.filter_kind != UNFILTERED) read_filter(args, shared_at<int>(0)), __syncthreads();
  const u32 expert = local_expert(args, shared_at<int>(0), id);
  if (expert >= args.experts) return;
#if __CUDA_ARCH__ >= 900
  const u8* from = args.panels + (u64(expert) * args.expert_panels + panel) * args.panel_bytes;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(args.panel_bytes) : "memory");
#endif
}

INLINE float given_scale(const Args& args, u32 token, u32 block) {
  const u32 row = args.mask.first_token + token, expert = MASKED ? row / args.mask.capacity : 0;
  const u64 of_row = u64(expert) * args.expert_stride + u64(row - expert * args.mask.capacity) * args.row_stride;
  return args.x_scales[of_row + u64(block) * args.block_stride];
}

// Brings one block of a token to the form that the MMAs take. Eight lanes share it, and the whole warp calls.
INLINE void quantize(const Args& args, u32 token, u32 block, bool live) {
  const u32 run = token * args.blocks + block;
  const u64 at = u64(token) * args.columns + block * 128;
  const int count = live ? args.columns - block * 128 : 0;
  constexpr bool AS_GIVEN = FP8_INPUT && ACTIVATIONS == AS_FP8;
  const float scale = FP8_INPUT && live ? given_scale(args, token, block) : 1;
  Values v;
  if (FP8_INPUT) {
    UNROLLED_FOR (int i = 0; i < 8; i++) {
      const int first = i / 2 * 32 + threadIdx.x % 8 * 4;
      const u32 codes = first < count ? static_cast<const u32*>(args.x)[(at + first) / 4] : 0;
      float2 pair = unpack_pair(F16, widen_e4m3_small(codes, i % 2));
      pair.x *= 256, pair.y *= 256;
      if (!AS_GIVEN) pair = unpack_pair(DTYPE, pack_pair(DTYPE, pair.x * scale, pair.y * scale));
      v[i / 2][i % 2 * 2] = pair.x, v[i / 2][i % 2 * 2 + 1] = pair.y;
    }
  } else {
    load_values<DTYPE>(v, args.x, at, count, true);
  }
  store_block<AS_GIVEN>(v, live, {args.tokens + u64(run) * BLOCK_BYTES}, args.token_scales + run, AS_GIVEN ? scale : 1);
}

extern "C" __global__ void __launch_bounds__(THREADS, 5) kernel(const __grid_constant__ Args args) {
  admit_next_grid();
  if (blockIdx.x < args.sorters) return sort(args);
  if (gridDim.x - blockIdx.x <= args.fetchers) return fetch_ahead(args, gridDim.x - 1 - blockIdx.x);
  const u32 cta = blockIdx.x - args.sorters;
  if (MASKED) {
    // Each expert has as many CTAs, however many of its rows are in use.
    const u32 stride = (gridDim.x - args.sorters - args.fetchers) / args.experts * 32;
    wait_for_previous_grid();
    const Span span = args.mask.of_expert(cta % args.experts);
    ROLLED_FOR (u32 first = cta / args.experts * 32; first < span.rows * args.blocks; first += stride) {
      const u32 run = first + threadIdx.x / 8, token = span.first + run / args.blocks;
      const bool live = run < span.rows * args.blocks;
      if (live) args.token_of_row[token] = token;
      quantize(args, token, run % args.blocks, live);
      __syncwarp();
    }
  } else {
    const u32 run = cta * 32 + threadIdx.x / 8, token = run / args.blocks, block = run % args.blocks;
    wait_for_previous_grid();
    quantize(args, token, block, token < args.token_count);
  }
}
