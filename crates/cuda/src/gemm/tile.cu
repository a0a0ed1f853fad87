// FP8 GEMM for many tokens. One persistent CTA per SM; a tile is 64 tokens per math warpgroup by
// PASSES * MMA_N columns, and a stage is one K block.
//
// Macros   Those of operands.cuh; the fields of `Shape` in tile.rs; WAVE_COLUMNS; SHUFFLED; ROW_SCALES, for x_scale in
//          rows, which TMA reads four blocks at a time; GENERAL, for anything but bf16 rows of a multiple of 16 bytes
//          with no bias.
// Warps    4 * MATH_WGS warps multiply, promote and store. Four more load w, x (and its scales by TMA), w's scales, and
//          x's scales by copy. Math warps fetch PER_CHANNEL scales themselves, and apply them as they store.
// Sync     full[s]: loaders -> math, counts bytes and copies. empty[s]: math -> loaders, one arrival per math warp of
//          the cluster. Math warps share no other barrier: each stages and stores its own 16 rows.
//          gathered[i]: with SPLIT, other ranks -> the warp that owns those 16 rows, counts bytes.
// Order    One thread adds the K blocks, in an order that the column sets. With SPLIT, that many CTAs of a cluster
//          share the K of one tile, and its owner adds the other ranks in order. So results repeat bit for bit.
// PDL      Only constant weights are touched before the wait; out and bias follow x.
#include "split.cuh"
#include "tile_load.cuh"
#include "tile_store.cuh"

// ptxas puts the first use of a scale between two MMAs, where a fresh load would hold up the second. So where registers
// allow, scales are read a step ahead. With no second scratch, that takes waiting for a stage during the last MMAs.
constexpr bool WAITS_AHEAD = !OVERLAP && PASSES == 2 && !(ROW_SCALES && MMA_N == 128);
constexpr bool READS_AHEAD = WAITS_AHEAD || (OVERLAP && PASSES == 1);
// The general store needs the scratch registers, so it cannot run beside the next MMAs. A split has no next tile.
constexpr bool STORES_LATE = !GENERAL && SPLIT == 1;
// See `finish_reads`, which costs about 1% here. Two warpgroups or more leave no registers for another CTA, and then
// only the general store makes traffic that could hold a load up.
constexpr bool FINISHES_READS = PER_BLOCK && (MATH_WGS == 1 || GENERAL);

INLINE void multiply(const TensorMap& out_map, const Args& args, u32 warp) {
  const u32 base = shared_base(), lane = lane_id();
  const u32 empty = CLUSTER > 1 ? in_rank(base + EMPTY_AT, lane % CLUSTER) : base + EMPTY_AT;
  u32 x_first = descriptor_address(base) + (X_AT + warp / 4 * 64 * 128) / 16;
  u32 w_first = descriptor_address(base) + W_AT / 16;
  const u64 out_policy = l2_policy(args.stream_out);
  float total[PASSES][ACC], scratch[1 + OVERLAP][ACC];
  ScaleRing ring;
  ChannelScales channel;
  int2 origin = {};
  u32 out_buffer = 0;
  bool unstored = false;  // `total` holds a finished tile
  if (GENERAL || PER_CHANNEL) wait_for_previous_grid();

  auto store = [&](int pass) {
    const u32 buffer = OUT_AT + warp / SPLIT * ROOM_BYTES + out_buffer * OUT_BYTES;
    if (OUT_BUFFERS > 1 && ++out_buffer == OUT_BUFFERS) out_buffer = 0;
    if (PER_CHANNEL) channel.apply(pass, total[pass]);
    store_pass(out_map, args, buffer, origin.x + warp * 16, origin.y + pass * MMA_N, total[pass], out_policy);
  };

  // K_UNROLL blocks of PASSES steps each. Unrolling is what lets the warpgroups hide each other's promotion.
  auto body = [&]<bool OPENS_TILE>() {
    constexpr int STEPS = K_UNROLL * PASSES;
    u32 stages[K_UNROLL] = {};
    float sx[K_UNROLL][2], sw[K_UNROLL][GROUPS];
    auto read_scales = [&](int block) {
      if (PER_CHANNEL) return;
      const u32 stage = stages[block];
      UNROLLED_FOR (int g = 0; g < GROUPS; g++) sw[block][g] = shared_at<float>(SW_AT + stage * SW_BYTES)[g];
      if (block % SX_BLOCKS) return;
      const float* row = shared_at<float>(ring.next_scales(stage)) + (warp * 16 + lane / 4) * SX_BLOCKS;
      UNROLLED_FOR (int b = 0; b < SX_BLOCKS; b++) sx[block + b][0] = row[b], sx[block + b][1] = row[8 * SX_BLOCKS + b];
    };
    if (K_UNROLL % STAGES == 0) ring.stage = 0;  // already so; saying it makes every address a constant
    auto acquire = [&](int block) {
      // Or it keeps a lap's descriptors for the next lap.
      if constexpr ((LATER_COMPILER || PER_CHANNEL) && K_UNROLL > STAGES && PASSES == 2)
        if (block % STAGES == 0) x_first = uniform(x_first), w_first = uniform(w_first);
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
      if (first && pass == PASSES - 1 && PER_CHANNEL) channel.fetch(args, origin.x + warp * 16, origin.y);
      if (!READS_AHEAD && pass == 0) read_scales(block);
      if (WAITS_AHEAD && pass == PASSES - 1 && more) acquire(block + 1);
      auto& d = scratch[step & OVERLAP];
      if (WAITS_AHEAD) scheduling_fence();
      wgmma_wait(OVERLAP && more);
      pin<ACC>(d);
      UNROLLED_FOR (int i = 0; i < ACC; i++) {
        // The first four sums use both of the tokens' scales.
        if (pass == PASSES - 1 && i == (FINISHES_READS ? 4 : 0)) {
          if (FINISHES_READS) finish_reads<4>(total[pass]);
          barrier_arrive_if<(CLUSTER > 1)>(empty + 8 * stage, lane < CLUSTER);
        }
        const float scale = PER_CHANNEL ? 1 : sx[block][i / 2 % 2] * sw[block][(pass * MMA_N + i / 4 * 8) / GROUP_COLS];
        total[pass][i] = first && PER_BLOCK ? scale * d[i] : fmaf(scale, d[i], first ? 0 : total[pass][i]);
      }
      pin<ACC>(total[pass]);
      if (!OVERLAP && more) issue(step + 1);
    }
  };

  each_tile(args, [&](u32) {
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

// The first four warps share the stages.
INLINE void set_up_barriers(const Args& args, u32 warp) {
  const u32 base = shared_base();
  if (warp >= 4 || !elect_one()) return;
  UNROLLED_FOR (u32 first = 0; first < STAGES; first += 4) {
    if (first + warp >= STAGES) break;
    barrier_init(base + FULL_AT + 8 * (first + warp), PER_CHANNEL ? 2 : 2 + GROUPS + (args.copy_scales ? 32 : 0));
    barrier_init(base + EMPTY_AT + 8 * (first + warp), MATH_WARPS * CLUSTER);
  }
  if (SPLIT > 1)
    for (u32 i = warp; i < OWNERS; i += 4)
      barrier_init(base + GATHERED_AT + 8 * i, 1), barrier_expect(base + GATHERED_AT + 8 * i, INBOX_BYTES);
  fence_barrier_init();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    kernel(const __grid_constant__ TensorMap x_whole, const __grid_constant__ TensorMap x_edge,
           const __grid_constant__ TensorMap w_whole, const __grid_constant__ TensorMap w_edge,
           const __grid_constant__ TensorMap sx_map, const __grid_constant__ TensorMap out_map,
           const __grid_constant__ Args args) {
  const u32 warp = warp_id();
  if (warp >= MATH_WARPS) {
    if (CLUSTER * SPLIT > 1) cluster_arrive();
    if (MATH_WGS > 1) shrink_registers<MATH_WGS == 3 ? 32 : 40>();
    load({x_whole, x_edge}, {w_whole, w_edge}, sx_map, args, warp);
    if (SPLIT > 1) __syncwarp(), cluster_wait();
  } else {
    set_up_barriers(args, warp);
    __syncwarp();
    if (CLUSTER * SPLIT > 1) cluster_arrive();
    if (warp == MATH_WARPS - 1 && elect_one()) {
      if (args.m % (TILE_M / CLUSTER_N)) prefetch_map(x_edge);
      if (args.n % (TILE_N / CLUSTER_M)) prefetch_map(w_edge);
    }
    wait_for_barriers();
    if (warp == 0 && elect_one()) prefetch_map(out_map);
    if (MATH_WGS > 1) grow_registers<MATH_WGS == 3 ? 160 : 232>();
    multiply(out_map, args, warp);
  }
}
