// Block-scale FP8 GEMM for many tokens. One persistent CTA per SM; a tile is 64 tokens per math warpgroup by
// PASSES * MMA_N columns, and a stage is one K block.
//
// Macros   The fields of `Shape` in tile.rs; SHUFFLED; ROW_SCALES, for x_scale in rows, which TMA reads four blocks at
//          a time; GENERAL, for anything but bf16 rows of a multiple of 16 bytes with no bias.
// Warps    4 * MATH_WGS warps multiply, promote and store. Four more load w, x (and its scales by TMA), w's scales, and
//          x's scales by copy.
// Sync     full[s]: loaders -> math, counts bytes and copies. empty[s]: math -> loaders, one arrival per math warp of
//          the cluster. Math warps share no other barrier: each stages and stores its own 16 rows.
//          gathered[i]: with SPLIT, other ranks -> the warp that owns those 16 rows, counts bytes.
// Order    K blocks are added in order by one thread. With SPLIT, that many CTAs of a cluster share the K of one tile,
//          and its owner adds the other ranks in order. So results repeat bit for bit.
// PDL      Only constant weights are touched before the wait; out and bias follow x.
#include "operands.cuh"
#include "split.cuh"
#include "weights.cuh"

struct Args : Operands {
  u32 steps;           // K blocks per CTA, rounded up to K_UNROLL: the rest repeat the last, with zero scales
  int band;            // clusters walk bands this many cluster tiles tall (> 0) or wide (< 0)
  u32 stream_weights;  // load w with L2 evict_first
  u32 stream_out;      // store out with L2 evict_first
  u32 copy_scales;     // x_scale has strides that TMA cannot follow
  u32 padding;
};
static_assert(sizeof(Args) == ARGS_BYTES, "the host and the kernel disagree on Args");

constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }
constexpr int TILE_M = 64 * MATH_WGS, TILE_N = MMA_N * PASSES, ACC = MMA_N / 2;
constexpr int MATH_WARPS = 4 * MATH_WGS, CLUSTER = CLUSTER_M * CLUSTER_N;
// Wherever a tile starts, each group of its columns lies within one weight scale: odd widths need no branch.
constexpr int GROUP_COLS = gcd(TILE_N, 128), GROUPS = TILE_N / GROUP_COLS;
// Output leaves in boxes of 16 rows, swizzled if they are 128 or 64 bytes wide.
constexpr int BOX_COLS = MMA_N % 64 == 0 ? 64 : MMA_N % 32 == 0 ? 32 : MMA_N;
constexpr u32 BOX_SWIZZLE = BOX_COLS == 64 ? 0x70 : BOX_COLS == 32 ? 0x30 : 0;

constexpr u32 X_BYTES = TILE_M * 128, W_BYTES = TILE_N * 128, OUT_BYTES = 16 * MMA_N * 2;
// A TMA box is at least 16 bytes wide, so row-major scales come four K blocks at a time, with the first of the four.
constexpr int SX_BLOCKS = ROW_SCALES ? 4 : 1, SX_SLOTS = (STAGES + SX_BLOCKS - 1) / SX_BLOCKS;
constexpr u32 SX_BYTES = TILE_M * SX_BLOCKS * 4, SW_BYTES = (GROUPS + 3) / 4 * 16;
constexpr u32 X_AT = 0, W_AT = STAGES * X_BYTES, OUT_AT = W_AT + STAGES * W_BYTES;
// A warp that stores has its own room. With SPLIT, the other ranks' sums pass through it first.
constexpr u32 OWNERS = MATH_WARPS / SPLIT, INBOX_BYTES = (SPLIT - 1) * 16 * TILE_N * 4;
constexpr u32 ROOM_BYTES = SPLIT > 1 ? INBOX_BYTES : OUT_BUFFERS * OUT_BYTES;
constexpr u32 SX_AT = OUT_AT + OWNERS * ROOM_BYTES, SW_AT = SX_AT + SX_SLOTS * SX_BYTES;
constexpr u32 FULL_AT = SW_AT + STAGES * SW_BYTES, EMPTY_AT = FULL_AT + 8 * STAGES, ORIGIN_AT = EMPTY_AT + 8 * STAGES;
constexpr u32 GATHERED_AT = ORIGIN_AT + 8 * STAGES;
static_assert(SPLIT == 1 || (CLUSTER == 1 && OUT_BUFFERS <= 2), "a split neither multicasts nor has more room");
static_assert(GATHERED_AT + (SPLIT > 1 ? 8 * OWNERS : 0) == SHARED_BYTES,
              "the host and the kernel disagree on shared memory");
static_assert(TILE_N / CLUSTER_M % (SHUFFLED ? 16 : 8) == 0, "a multicast slice must be whole groups of rows");
static_assert(K_UNROLL % SX_BLOCKS == 0, "a body must use whole boxes of scales");

// TMA takes several times longer to fill a row beyond an operand's edge than to load one. So the last, partial slice of
// an operand has its own, shorter box, and slices past it are not loaded.
struct EdgedMap {
  const TensorMap &whole, &edge;
};
// How many of `count` rows from `first` lie within `size`.
INLINE u32 rows_within(u32 size, u32 first, u32 count) { return min(size - min(first, size), count); }

struct ScaleRing : Ring {
  u32 boxes = 0;
  INLINE u32 next_scales(u32 of_stage) { return SX_AT + (SX_BLOCKS == 1 ? of_stage : boxes++ % SX_SLOTS) * SX_BYTES; }
};

// Deals cluster tiles round robin. A CTA beyond the edge still runs, on whatever its ring holds, and its stores clip.
struct Schedule {
  u32 rank_m, rank_n, tiles_m, tiles_n;
  int band;
  INLINE Schedule(const Args& args)
      : rank_m(blockIdx.x % CLUSTER_M),
        rank_n(blockIdx.x / CLUSTER_M % CLUSTER_N),
        tiles_m((args.m - 1) / (TILE_M * CLUSTER_M) + 1),
        tiles_n((args.n - 1) / (TILE_N * CLUSTER_N) + 1),
        band(args.band) {}
  INLINE void each_tile(auto visit) const {
    if constexpr (SPLIT > 1) visit(blockIdx.x / SPLIT);
    else
      for (u32 tile = blockIdx.x / CLUSTER; tile < tiles_m * tiles_n; tile += gridDim.x / CLUSTER) visit(tile);
  }
  // The first token (.x) and column (.y) of this CTA's part of `tile`.
  INLINE int2 origin(u32 tile) const {
    const u32 size = abs(band), across = band > 0 ? tiles_m : tiles_n, along = band > 0 ? tiles_n : tiles_m;
    const u32 start = tile / (size * along) * size, rest = tile - start * along, width = min(size, across - start);
    const u32 j = rest / width, i = start + rest - j * width;
    return make_int2(((band > 0 ? i : j) * CLUSTER_M + rank_m) * TILE_M,
                     ((band > 0 ? j : i) * CLUSTER_N + rank_n) * TILE_N);
  }
};

// Each operand has its own warp, so weights fill the ring while the x warp still waits for the previous kernel.
INLINE void load(const EdgedMap& x_map, const EdgedMap& w_map, const TensorMap& sx_map, const Args& args, u32 role) {
  const u32 base = shared_base(), lane = lane_id();
  const u32 first_block = blockIdx.x % SPLIT * args.steps;
  const Schedule schedule(args);
  ScaleRing ring;
  auto wait_empty = [&] { barrier_wait(base + EMPTY_AT + 8 * ring.stage, ring.phase ^ 1); };
  auto each_block = [&](auto fill) {
    schedule.each_tile([&](u32 tile) {
      const int2 origin = schedule.origin(tile);
      ROLLED_FOR (u32 block = first_block; block < first_block + args.steps; block++, ring.next(STAGES)) {
        wait_empty();
        fill(origin, block, base + FULL_AT + 8 * ring.stage);
      }
    });
  };
  if (!args.constant_weights) wait_for_previous_grid();

  if (role == 0) {
    if (!elect_one()) return;
    const u64 policy = l2_policy(args.stream_weights);
    const u32 row = schedule.rank_m * (TILE_N / CLUSTER_M), ranks = ((1 << CLUSTER_M) - 1)
                                                                    << schedule.rank_n * CLUSTER_M;
    each_block([&](int2 origin, u32 block, u32 full) {
      const u32 own = rows_within(args.n, origin.y + row, TILE_N / CLUSTER_M);
      barrier_expect(full, rows_within(args.n, origin.y, TILE_N) * 128);
      if (own == 0) return;
      load_weight_box<CLUSTER_M>(base + W_AT + ring.stage * W_BYTES + row * 128,
                                 own == TILE_N / CLUSTER_M ? w_map.whole : w_map.edge, origin.y + row,
                                 min(block, args.k_blocks - 1), full, policy, ranks);
    });
    // This CTA must outlive its peers' last arrivals.
    if (CLUSTER > 1)
      for (int s = 0; s < STAGES; s++, ring.next(STAGES)) wait_empty();
  } else if (role == 1) {
    if (!elect_one()) return;
    const u64 policy = l2_policy(false);
    const u32 row = schedule.rank_n * (TILE_M / CLUSTER_N), ranks = ((1 << CLUSTER) - 1) / ((1 << CLUSTER_M) - 1)
                                                                    << schedule.rank_m;
    bool waited = false;
    each_block([&](int2 origin, u32 block, u32 full) {
      if (block == first_block) shared_at<int2>(ORIGIN_AT)[ring.stage] = origin;  // saves the math warps divisions
      const bool scales = ROW_SCALES ? block % SX_BLOCKS == 0 : !args.copy_scales;
      const u32 own = rows_within(args.m, origin.x + row, TILE_M / CLUSTER_N);
      barrier_expect(full, rows_within(args.m, origin.x, TILE_M) * 128 + (scales ? SX_BYTES : 0));
      if (!waited) wait_for_previous_grid();  // as late as possible: what follows is on the critical path
      if (own > 0)
        load_box<CLUSTER_N>(base + X_AT + ring.stage * X_BYTES + row * 128,
                            own == TILE_M / CLUSTER_N ? x_map.whole : x_map.edge, min(block, args.k_blocks - 1) * 128,
                            origin.x + row, full, policy, ranks);
      if (scales)
        load_box(base + ring.next_scales(ring.stage), sx_map, ROW_SCALES ? block : origin.x,
                 ROW_SCALES ? origin.x : block, full, policy);
      if (!waited) admit_next_grid();
      waited = true;
    });
  } else if (role == 2) {
    if (lane < GROUPS)
      each_block([&](int2 origin, u32 block, u32 full) {
        copy_f32_or_zero(base + SW_AT + ring.stage * SW_BYTES + 4 * lane,
                         args.weight_scale(origin.y + lane * GROUP_COLS, block), block < args.k_blocks);
        arrive_after_copies(full);
      });
    copies_wait();
  } else if (!ROW_SCALES && args.copy_scales) {
    wait_for_previous_grid();
    each_block([&](int2 origin, u32 block, u32 full) {
      ROLLED_FOR (u32 r = lane; r < TILE_M; r += 32)
        copy_f32(base + SX_AT + ring.stage * SX_BYTES + 4 * r, args.token_scale(origin.x + r, block));
      arrive_after_copies(full);
    });
    copies_wait();
  }
}

INLINE void store_16x16(int type, u32 at, const float* d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(at),
               "r"(pack_pair(type, d[0], d[1])), "r"(pack_pair(type, d[2], d[3])), "r"(pack_pair(type, d[4], d[5])),
               "r"(pack_pair(type, d[6], d[7]))
               : "memory");
}
INLINE void store_16x8(int type, u32 at, const float* d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(at), "r"(pack_pair(type, d[0], d[1])),
               "r"(pack_pair(type, d[2], d[3]))
               : "memory");
}
// Where byte `column` of a row lies in a warp's staging buffer.
INLINE u32 staged_at(u32 row, u32 box, u32 column) {
  const u32 row_at = row * BOX_COLS * 2;
  return box * BOX_COLS * 32 + row_at + (column ^ (row_at >> 3 & BOX_SWIZZLE));
}

// Stores a warp's 16 tokens x MMA_N columns through `buffer`.
INLINE void store_pass(const TensorMap& map, const Args& args, u32 buffer, u32 token, u32 column, float* total,
                       u64 policy) {
  const u32 lane = lane_id(), at = shared_base() + buffer;
  const int type = GENERAL ? args.out_type : BF16;
  stores_wait<OUT_BUFFERS - 1>();
  __syncwarp();
  if (GENERAL && args.bias) {
    // Each lane fetches one of 32 columns, and passes it to the lanes that hold that column.
    UNROLLED_FOR (int first = 0; first < MMA_N; first += 32) {
      const float bias = args.bias_of(column + first + lane);
      UNROLLED_FOR (int i = first / 2; i < min(first / 2 + 16, ACC); i++)
        total[i] += __shfl_sync(ALL_LANES, bias, i % 16 / 4 * 8 + lane % 4 * 2 + i % 2);
    }
  }
  UNROLLED_FOR (int col = 0; col < MMA_N; col += 16) {
    const u32 to = at + staged_at(lane % 16, col / BOX_COLS, col % BOX_COLS * 2 + lane / 16 * 16);
    if (col + 16 <= MMA_N) store_16x16(type, to, total + col / 2);
    else store_16x8(type, to, total + col / 2);
  }
  fence_async_proxy();
  __syncwarp();
  if (GENERAL && args.n % 8) {
    ROLLED_FOR (u32 i = lane; i < 16 * MMA_N; i += 32) {
      const u32 row = i / MMA_N, col = i % MMA_N;
      if (token + row < args.m && column + col < args.n)
        args.out[u64(token + row) * args.n + column + col] =
            *shared_at<u16>(buffer + staged_at(row, col / BOX_COLS, col % BOX_COLS * 2));
    }
    __syncwarp();
    return;
  }
  if (elect_one())
    UNROLLED_FOR (int col = 0; col < MMA_N; col += BOX_COLS) store_box(map, column + col, token, at + col * 32, policy);
  stores_commit();
}

// ptxas puts the first use of a scale between two MMAs, where a fresh load would hold up the second. So where registers
// allow, scales are read a step ahead. With no second scratch, that takes waiting for a stage during the last MMAs.
constexpr bool WAITS_AHEAD = !OVERLAP && PASSES == 2 && !(ROW_SCALES && MMA_N == 128);
constexpr bool READS_AHEAD = WAITS_AHEAD || (OVERLAP && PASSES == 1);
// The general store needs the scratch registers, so it cannot run beside the next MMAs. A split has no next tile.
constexpr bool STORES_LATE = !GENERAL && SPLIT == 1;

INLINE void multiply(const TensorMap& out_map, const Args& args, u32 warp) {
  const u32 base = shared_base(), lane = lane_id();
  const u32 empty = CLUSTER > 1 ? in_rank(base + EMPTY_AT, lane % CLUSTER) : base + EMPTY_AT;
  const u32 x_first = descriptor_address(base) + (X_AT + warp / 4 * 64 * 128) / 16,
            w_first = descriptor_address(base) + W_AT / 16;
  const u64 out_policy = l2_policy(args.stream_out);
  float total[PASSES][ACC], scratch[1 + OVERLAP][ACC];
  ScaleRing ring;
  int2 origin = {};
  u32 out_buffer = 0;
  bool unstored = false;  // `total` holds a finished tile
  if (GENERAL) wait_for_previous_grid();

  auto store = [&](int pass) {
    const u32 buffer = OUT_AT + warp / SPLIT * ROOM_BYTES + out_buffer * OUT_BYTES;
    if (OUT_BUFFERS > 1 && ++out_buffer == OUT_BUFFERS) out_buffer = 0;
    store_pass(out_map, args, buffer, origin.x + warp * 16, origin.y + pass * MMA_N, total[pass], out_policy);
  };

  // K_UNROLL blocks of PASSES steps each. Unrolling is what lets the warpgroups hide each other's promotion.
  auto body = [&]<bool OPENS_TILE>() {
    constexpr int STEPS = K_UNROLL * PASSES;
    u32 stages[K_UNROLL] = {};
    float sx[K_UNROLL][2], sw[K_UNROLL][GROUPS];
    auto read_scales = [&](int block) {
      const u32 stage = stages[block];
      UNROLLED_FOR (int g = 0; g < GROUPS; g++) sw[block][g] = shared_at<float>(SW_AT + stage * SW_BYTES)[g];
      if (block % SX_BLOCKS) return;
      const float* row = shared_at<float>(ring.next_scales(stage)) + (warp * 16 + lane / 4) * SX_BLOCKS;
      UNROLLED_FOR (int b = 0; b < SX_BLOCKS; b++) sx[block + b][0] = row[b], sx[block + b][1] = row[8 * SX_BLOCKS + b];
    };
    if (K_UNROLL % STAGES == 0) ring.stage = 0;  // already so; saying it makes every address a constant
    auto acquire = [&](int block) {
      stages[block] = ring.stage;
      barrier_wait(base + FULL_AT + 8 * ring.stage, ring.phase);
      if (READS_AHEAD) read_scales(block);
      ring.next(STAGES);
    };
    auto issue = [&](int step) {
      if (step % PASSES == 0 && (step == 0 || !WAITS_AHEAD)) acquire(step / PASSES);
      const u32 stage = stages[step / PASSES];
      const u32 x = x_first + stage * (X_BYTES / 16), w = w_first + step % PASSES * MMA_N * 8 + stage * (W_BYTES / 16);
      auto& d = scratch[step & OVERLAP];
      pin<ACC>(d);
      wgmma_fence();
      UNROLLED_FOR (int k = 0; k < 4; k++) Wgmma<MMA_N>::e4m3(d, descriptor(x, k), weight_descriptor(w, k), k);
      wgmma_commit();
      if (WAITS_AHEAD) scheduling_fence();
    };
    issue(0);
    UNROLLED_FOR (int step = 0; step < STEPS; step++) {
      const int block = step / PASSES, pass = step % PASSES;
      const u32 stage = stages[block];
      const bool first = OPENS_TILE && step < PASSES, more = step + 1 < STEPS;
      if (OVERLAP && more) issue(step + 1);
      // The previous tile leaves while this one's first MMAs run: they only write scratch.
      if (first && STORES_LATE && unstored) store(pass);
      if (first && pass == PASSES - 1) origin = shared_at<int2>(ORIGIN_AT)[stage];
      if (!READS_AHEAD && pass == 0) read_scales(block);
      if (WAITS_AHEAD && pass == PASSES - 1 && more) acquire(block + 1);
      auto& d = scratch[step & OVERLAP];
      if (WAITS_AHEAD) scheduling_fence();
      wgmma_wait(OVERLAP && more);
      pin<ACC>(d);
      if (pass == PASSES - 1) barrier_arrive_if<(CLUSTER > 1)>(empty + 8 * stage, lane < CLUSTER);
      UNROLLED_FOR (int i = 0; i < ACC; i++) {
        const float scale = sx[block][i / 2 % 2] * sw[block][(pass * MMA_N + i / 4 * 8) / GROUP_COLS];
        total[pass][i] = first ? scale * d[i] : fmaf(scale, d[i], total[pass][i]);
      }
      pin<ACC>(total[pass]);
      if (!OVERLAP && more) issue(step + 1);
    }
  };

  Schedule(args).each_tile([&](u32) {
    body.template operator()<true>();
    ROLLED_FOR (u32 block = K_UNROLL; block < args.steps; block += K_UNROLL) body.template operator()<false>();
    if (SPLIT > 1) {
      const Split split{SPLIT, blockIdx.x % SPLIT, OUT_AT + warp / SPLIT * ROOM_BYTES, GATHERED_AT + warp / SPLIT * 8};
      cluster_wait();  // the other ranks' barriers exist
      if (!split.reduce<PASSES * ACC>((warp + warp / 4) % SPLIT, total[0])) return;
    }
    if (!STORES_LATE)
      UNROLLED_FOR (int pass = 0; pass < PASSES; pass++) store(pass);
    unstored = true;
  });
  if (STORES_LATE && unstored)
    UNROLLED_FOR (int pass = 0; pass < PASSES; pass++) store(pass);
  stores_wait<0>();
}

extern "C" __global__ void __launch_bounds__(128 * MATH_WGS + 128, 1)
    kernel(const __grid_constant__ TensorMap x_whole, const __grid_constant__ TensorMap x_edge,
           const __grid_constant__ TensorMap w_whole, const __grid_constant__ TensorMap w_edge,
           const __grid_constant__ TensorMap sx_map, const __grid_constant__ TensorMap out_map,
           const __grid_constant__ Args args) {
  const u32 warp = warp_id(), base = shared_base();
  const EdgedMap x_map{x_whole, x_edge}, w_map{w_whole, w_edge};
  if (warp == MATH_WARPS && elect_one())
    prefetch_map(w_map.whole), prefetch_map(x_map.whole), prefetch_map(sx_map), prefetch_map(out_map);
  if (warp == MATH_WARPS + 1 && elect_one()) {
    if (args.m % (TILE_M / CLUSTER_N)) prefetch_map(x_map.edge);
    if (args.n % (TILE_N / CLUSTER_M)) prefetch_map(w_map.edge);
  }
  if (warp == 0 && elect_one()) {
    UNROLLED_FOR (int s = 0; s < STAGES; s++) {
      barrier_init(base + FULL_AT + 8 * s, 2 + GROUPS + (args.copy_scales ? 32 : 0));
      barrier_init(base + EMPTY_AT + 8 * s, MATH_WARPS * CLUSTER);
    }
    if (SPLIT > 1)
      UNROLLED_FOR (u32 i = 0; i < OWNERS; i++)
        barrier_init(base + GATHERED_AT + 8 * i, 1), barrier_expect(base + GATHERED_AT + 8 * i, INBOX_BYTES);
    fence_barrier_init();
  }
  __syncthreads();
  if (CLUSTER * SPLIT > 1) cluster_arrive();
  if (CLUSTER > 1) cluster_wait();

  if (warp >= MATH_WARPS) {
    if (MATH_WGS > 1) shrink_registers<MATH_WGS == 3 ? 32 : 40>();
    load(x_map, w_map, sx_map, args, warp - MATH_WARPS);
    if (SPLIT > 1) __syncwarp(), cluster_wait();
  } else {
    if (MATH_WGS > 1) grow_registers<MATH_WGS == 3 ? 160 : 232>();
    multiply(out_map, args, warp);
  }
}
