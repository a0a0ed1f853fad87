// GEMM for few tokens. Weights take wgmma's 64-row side, so 8 tokens cost an n8 instruction rather than 56 rows of
// padding. About one CTA per SM streams its own rows through a ring; blockIdx.y picks TOKENS tokens.
//
// Macros   Those of operands.cuh; TOKENS; MATH_WGS, one per 64 rows; BLOCKS of K per stage; SHUFFLED. M, N and K are
//          not compiled in. QUANTIZERS, warps that take 16-bit x and quantise it, in every CTA, which saves few tokens
//          a launch; UE8M0, if their scales are powers of two. STACK, the K blocks of a short 16-bit tile that one MMA
//          takes.
// Warps    4 * MATH_WGS warps multiply and promote. One more loads w and its scales. The rest load or quantise x.
// Sync     full[s]: loaders -> math, counts bytes and copies. empty[s]: math -> loaders, one arrival per warp.
//          gathered[i]: other ranks -> the warp that owns those 16 rows, counts bytes.
// Order    K is rotated by the CTA's number, and a split adds the owner, then other ranks in order: results repeat.
// PDL      Only constant weights are touched before the wait.
#include "quantize.cuh"
#include "split.cuh"
#include "stream_store.cuh"
#include "weights.cuh"

struct Args : Operands {
  u32 rows, tiles;  // weight rows per tile, a multiple of 16
  u32 split_shift;  // 2^split_shift CTAs of a cluster share a tile's K, and then take one tile only
  u32 steps;        // stages of K per tile and rank
  u32 stages;
  u32 prefetch;     // stages beyond the ring to pull into L2 before the wait
  u32 admit_early;  // admit the next grid after the wait, rather than after the last load
  u32 tokens_at, scales_at, inbox_at, stacked_at, barriers_at;
  u32 x_type;  // with QUANTIZERS
  Batch batch;
};

constexpr int MATH_WARPS = 4 * MATH_WGS, THREADS = 32 * (MATH_WARPS + 1 + (QUANTIZERS ? QUANTIZERS : 1));
constexpr int TOKEN_BYTES = BLOCKS * TOKENS * 128, PARTIAL_BYTES = 32 * ACC * 4;
// A stage's block scales: [block][token] of x, then [2][block] of w, as a tile's rows may straddle two scales.
constexpr int WEIGHT_SCALES_AT = BLOCKS * TOKENS * 4, SCALE_BYTES = WEIGHT_SCALES_AT + 32;

struct Work {
  const Args& args;
  u32 base = shared_base(), first_tile = blockIdx.x >> args.split_shift, tile_stride = gridDim.x >> args.split_shift;
  u32 rank = blockIdx.x - (first_tile << args.split_shift), first_token = blockIdx.y * TOKENS;

  INLINE u32 weight_bytes() const { return args.rows * (BLOCKS * 128); }
  INLINE u32 full(u32 stage) const { return base + args.barriers_at + 16 * stage; }
  INLINE u32 empty(u32 stage) const { return full(stage) + 8; }
  INLINE u32 gathered(u32 index) const { return full(args.stages) + 8 * index; }
};

// A loader's place in its CTA's work. Each CTA starts at a different K, so that all SMs do not ask L2 for the same
// lines of x at once.
struct Cursor {
  const Work& work;
  u32 tile = work.first_tile, start = tile % work.args.steps, step = start;

  INLINE bool done() const { return tile >= work.args.tiles; }
  INLINE u32 matrix() const { return work.args.batch.matrix_of(tile); }
  INLINE u32 row() const { return work.args.batch.first_row(tile, work.args.rows); }
  INLINE u32 block() const { return (work.rank * work.args.steps + step) * BLOCKS; }
  INLINE void next() {
    if (++step == work.args.steps) step = 0;
    if (step == start) tile += work.tile_stride;
  }
};

// A row of 16-bit weights may end within a block. Only a view by rows makes TMA fill the rest with zeros, and in that
// view a box is one block.
INLINE void load_value_boxes(const Cursor& at, u32 to, const TensorMap& map, u32 full, u64 policy) {
  UNROLLED_FOR (int j = 0; j < BLOCKS; j++)
    load_box(to + j * at.work.args.rows * 128, map, (at.block() + j) * 128, at.row(), full, policy);
}
INLINE void prefetch_value_boxes(const Cursor& at, const TensorMap& map) {
  UNROLLED_FOR (int j = 0; j < BLOCKS; j++) prefetch_box(map, (at.block() + j) * 128, at.row());
}

INLINE void load_weights(const Work& work, const TensorMap& map) {
  const Args& args = work.args;
  const u32 lane = lane_id();
  const u64 policy = l2_policy(gridDim.y == 1);
  Cursor at{work};
  Ring ring;
  if (!args.constant_weights) wait_for_previous_grid();
  ROLLED_FOR (u32 loaded = 0; !at.done(); loaded++, at.next(), ring.next(args.stages)) {
    if (loaded == args.stages && args.constant_weights && elect_one()) {
      Cursor ahead = at;
      ROLLED_FOR (u32 i = 0; i < args.prefetch && !ahead.done(); i++, ahead.next())
        IS_FP8 ? prefetch_weight_box(map, ahead.row(), ahead.block()) : prefetch_value_boxes(ahead, map);
    }
    const u32 full = work.full(ring.stage);
    if (loaded >= args.stages) barrier_wait(work.empty(ring.stage), ring.phase ^ 1);
    if (elect_one()) {
      barrier_expect(full, work.weight_bytes());
      const u32 to = work.base + ring.stage * work.weight_bytes();
      if constexpr (IS_FP8) load_weight_box(to, map, at.row(), at.block(), full, policy);
      else load_value_boxes(at, to, map, full, policy);
    }
    if (PER_BLOCK && lane < 2 * BLOCKS) {
      const u32 to = work.base + args.scales_at + ring.stage * SCALE_BYTES + WEIGHT_SCALES_AT + 4 * lane;
      copy_f32(to, args.weight_scale(at.row() + lane / BLOCKS * 128, at.block() + lane % BLOCKS));
      arrive_after_copies(full);
    }
    __syncwarp();
  }
  copies_wait();
}

// The box has no more rows than there are tokens. Rows past it stay unwritten, and feed no column that is stored.
INLINE void load_tokens(const Work& work, const TensorMap& map) {
  const Args& args = work.args;
  const u32 lane = lane_id(), bytes = min(args.m, TOKENS) * (BLOCKS * 128);
  const u64 policy = l2_policy(false);
  Cursor at{work};
  Ring ring;
  wait_for_previous_grid();
  if (args.admit_early) admit_next_grid();
  ROLLED_FOR (u32 loaded = 0; !at.done(); loaded++, at.next(), ring.next(args.stages)) {
    const u32 full = work.full(ring.stage), block = at.block();
    if (loaded >= args.stages) barrier_wait(work.empty(ring.stage), ring.phase ^ 1);
    if (elect_one()) {
      const u32 to = work.base + args.tokens_at + ring.stage * TOKEN_BYTES;
      barrier_expect(full, bytes);
      UNROLLED_FOR (int j = 0; j < BLOCKS; j++) {
        if (BATCHED)
          load_layer_box(to + j * TOKENS * 128, map, (block + j) * 128, work.first_token, at.matrix(), full, policy);
        else load_box(to + j * TOKENS * 128, map, (block + j) * 128, work.first_token, full, policy);
      }
    }
    if (PER_BLOCK) {
      UNROLLED_FOR (u32 first = 0; first < BLOCKS * TOKENS; first += 32) {
        const u32 i = first + lane, to = work.base + args.scales_at + ring.stage * SCALE_BYTES + 4 * i;
        if (i < BLOCKS * TOKENS)
          copy_f32(to, args.token_scale(work.first_token + i % TOKENS, block + i / TOKENS, at.matrix()));
      }
      arrive_after_copies(full);
    }
    __syncwarp();
  }
  admit_next_grid();
  copies_wait();
}

// The warps that it takes to quantise a stage, at eight lanes to a token's block.
INLINE u32 crew_size(const Args& args) { return (args.m * BLOCKS + 3) / 4; }

// Crews take the stages in turn, and each fetches its next one before it works on the last.
INLINE void quantize_tokens(const Work& work, u32 warp) {
  const Args& args = work.args;
  const u32 size = crew_size(args), crews = min(QUANTIZERS / size, args.stages), crew = warp / size;
  const u32 lane = lane_id(), run = (warp - crew * size) * 4 + lane / 8, token = run / BLOCKS, j = run % BLOCKS;
  const u32 token_at = BATCHED ? token * (args.batch.token_stride / 8) : token * args.k_blocks * 16;
  const uint4* row = reinterpret_cast<const uint4*>(args.x) + token_at + lane % 8 * 2;
  Cursor at{work};
  Ring ring;
  u32 words[8];
  auto fetch = [&] {
    const u32 block = at.block() + j;
    const bool live = !at.done() && token < args.m && block < args.k_blocks;
    UNROLLED_FOR (int i = 0; i < 2; i++)
      spread(words + 4 * i, live ? __ldcg(row + (at.matrix() * args.k_blocks + block) * 16 + i) : uint4{});
  };
  ROLLED_FOR (u32 i = 0; i < crew; i++) at.next(), ring.next(args.stages);
  wait_for_previous_grid();
  if (crew >= crews) return;
  fetch();
  if (args.admit_early) admit_next_grid();
  while (!at.done()) {
    Values v;
    UNROLLED_FOR (int i = 0; i < 8; i++) {
      const float2 pair = unpack_pair(args.x_type, words[i]);
      v[i / 2][i % 2 * 2] = pair.x, v[i / 2][i % 2 * 2 + 1] = pair.y;
    }
    const Ring own = ring;
    ROLLED_FOR (u32 i = 0; i < crews; i++) at.next(), ring.next(args.stages);
    fetch();
    const float scale = fp8_scale<UE8M0>(largest_in_eight_lanes(largest_of(v)));
    divide(v, scale);
    const uint4 codes = {e4m3_codes(v[0]), e4m3_codes(v[1]), e4m3_codes(v[2]), e4m3_codes(v[3])};
    barrier_wait(work.empty(own.stage), own.phase ^ 1);
    shared_at<uint4>(args.tokens_at + own.stage * TOKEN_BYTES)[(j * TOKENS + token) * 8 + (lane ^ token) % 8] = codes;
    shared_at<float>(args.scales_at + own.stage * SCALE_BYTES)[j * TOKENS + token] = scale;
    fence_async_proxy();
    __syncwarp();
    barrier_arrive_if(work.full(own.stage), lane == 0);
  }
  if (crew == 0) admit_next_grid();
}

// Warp i's rows belong to rank i % split. Returns whether this warp owns them, and so holds the whole sum.
INLINE bool reduce_over_cluster(const Work& work, u32 warp, float (&total)[ACC]) {
  const u32 ranks = 1 << work.args.split_shift, index = warp >> work.args.split_shift;
  const Split split{ranks, work.rank, work.args.inbox_at + index * (ranks - 1) * PARTIAL_BYTES,
                    work.gathered(index) - work.base};
  return split.reduce<ACC>(warp & (ranks - 1), total);
}

// Adds a stage of 16-bit values to `total`. `w` and `x` are its descriptors' addresses.
INLINE void add_values(const Work& work, u32 stage, u32 w, u32 x, float (&total)[ACC]) {
  pin<ACC>(total);
  wgmma_fence();
  UNROLLED_FOR (int i = 0; i < 4 * BLOCKS; i++) {
    const u64 a = descriptor(w + i / 4 * work.args.rows * 8, i % 4), b = descriptor(x + i / 4 * TOKENS * 8, i % 4);
    ELEMENT == CODE_BF16 ? Wgmma<TOKENS>::bf16(total, a, b, 1) : Wgmma<TOKENS>::f16(total, a, b, 1);
  }
  wgmma_commit();
  wgmma_wait(0);
  pin<ACC>(total);
  barrier_arrive_if(work.empty(stage), lane_id() == 0);
}

// The same for a tile of 64 / STACK rows. STACK of its blocks lie as one tile of 64 rows, and their tokens as one wider
// tile, so one MMA takes them all. Of its sums, a warp needs only those with the tokens of its own block.
INLINE void add_stacked_values(const Work& work, u32 stage, u32 w, u32 x, float (&sums)[STACK * ACC]) {
  using Mma = Wgmma<STACK * TOKENS>;
  pin<STACK * ACC>(sums);
  wgmma_fence();
  UNROLLED_FOR (int i = 0; i < 4 * BLOCKS / STACK; i++) {
    const u64 a = descriptor(w + i / 4 * 512, i % 4), b = descriptor(x + i / 4 * STACK * TOKENS * 8, i % 4);
    ELEMENT == CODE_BF16 ? Mma::bf16(sums, a, b, 1) : Mma::f16(sums, a, b, 1);
  }
  wgmma_commit();
  wgmma_wait(0);
  pin<STACK * ACC>(sums);
  barrier_arrive_if(work.empty(stage), lane_id() == 0);
}

// Adds up the stacked blocks' sums, in the warps of the first.
INLINE void unstack(const Work& work, u32 warp, const float (&sums)[STACK * ACC], float (&total)[ACC]) {
  constexpr u32 WARPS = 4 / STACK;  // of each block
  float4* own = shared_at<float4>(work.args.stacked_at + warp * PARTIAL_BYTES) + lane_id();
  named_sync(1, 128);
  UNROLLED_FOR (int i = ACC; i < STACK * ACC; i += 4)
    if (i / ACC == warp / WARPS)
      own[(i % ACC - int(WARPS) * ACC) * 8] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  named_sync(1, 128);
  UNROLLED_FOR (int i = 0; i < ACC; i++) total[i] = sums[i];
  if (warp < WARPS)
    UNROLLED_FOR (int i = 0; i < (STACK - 1) * ACC; i += 4) {
      const float4 part = own[(i / ACC * WARPS * ACC + i % ACC) * 8];
      float* four = total + i % ACC;
      four[0] += part.x, four[1] += part.y, four[2] += part.z, four[3] += part.w;
    }
}

// The same for FP8, whose MMAs keep too few bits to add more than a block: each has its own `part` of the sum.
INLINE void add_codes(const Work& work, u32 stage, u32 w, u32 x, u32 second_scale, float (&part)[BLOCKS][ACC],
                      float (&total)[ACC]) {
  const Args& args = work.args;
  const u32 lane = lane_id();
  UNROLLED_FOR (int j = 0; j < BLOCKS; j++) {
    pin<ACC>(part[j]);
    wgmma_fence();
    UNROLLED_FOR (int k = 0; k < 4; k++)
      Wgmma<TOKENS>::e4m3(part[j], weight_descriptor(w + j * args.rows * 8, k), descriptor(x + j * TOKENS * 8, k), k);
    wgmma_commit();
  }
  const u32 scales = args.scales_at + stage * SCALE_BYTES;
  float2 scale[BLOCKS][ACC / 4];
  UNROLLED_FOR (int j = 0; j < BLOCKS; j++) {
    const float of_weights = PER_BLOCK ? shared_at<float>(scales + WEIGHT_SCALES_AT)[second_scale * BLOCKS + j] : 1;
    UNROLLED_FOR (int c = 0; c < ACC / 4; c++) {
      const float2 of_tokens = PER_BLOCK ? shared_at<float2>(scales)[j * ACC + 4 * c + lane % 4] : make_float2(1, 1);
      scale[j][c] = make_float2(of_tokens.x * of_weights, of_tokens.y * of_weights);
    }
  }
  UNROLLED_FOR (int j = 0; j < BLOCKS; j++) {
    wgmma_wait(BLOCKS - 1 - j);
    pin<ACC>(part[j]);
    if (j == BLOCKS - 1) barrier_arrive_if(work.empty(stage), lane == 0);
    UNROLLED_FOR (int i = 0; i < ACC; i++)
      total[i] = fmaf(i % 2 ? scale[j][i / 4].y : scale[j][i / 4].x, part[j][i], total[i]);
  }
}

// With fewer rows than 64 per warpgroup, the MMA reads past the tile into rows that are not stored.
INLINE void multiply(const Work& work, u32 warp) {
  const Args& args = work.args;
  const u32 w_first = descriptor_address(work.base) + warp / 4 * 512;
  const u32 x_first = descriptor_address(work.base + args.tokens_at);
  Ring ring;
  if (args.split_shift) cluster_wait();  // the other ranks' barriers exist
  wait_for_previous_grid();
  for (u32 tile = work.first_tile; tile < args.tiles; tile += work.tile_stride) {
    const u32 first_row = args.batch.first_row(tile, args.rows), row = first_row + warp * 16;
    const u32 second_scale = row / 128 != first_row / 128;
    Epilogue epilogue{args, work.first_token, row, BATCHED ? args.batch.rows : args.n,
                      args.batch.end_row(tile, args.n)};
    epilogue.fetch();
    float total[ACC] = {}, part[BLOCKS][ACC], stacked[STACK * ACC] = {};
    ROLLED_FOR (u32 step = 0; step < args.steps; step++, ring.next(args.stages)) {
      const u32 w = w_first + ring.stage * (work.weight_bytes() / 16), x = x_first + ring.stage * (TOKEN_BYTES / 16);
      barrier_wait(work.full(ring.stage), ring.phase);
      if constexpr (IS_FP8) add_codes(work, ring.stage, w, x, second_scale, part, total);
      else if constexpr (STACK > 1) add_stacked_values(work, ring.stage, w, x, stacked);
      else add_values(work, ring.stage, w, x, total);
    }
    if constexpr (STACK > 1) unstack(work, warp, stacked, total);
    if (args.split_shift && !reduce_over_cluster(work, warp, total)) return;
    if (warp * 16 < args.rows) epilogue.store(total);
  }
}

// Registers are capped so that two CTAs with small rings can share an SM.
constexpr bool PAIRS_UP = !QUANTIZERS && TOKENS * (IS_FP8 ? BLOCKS : STACK) * MATH_WGS <= 128;
extern "C" __global__ void __launch_bounds__(THREADS, PAIRS_UP ? 2 : 1)
    kernel(const __grid_constant__ TensorMap w_map, const __grid_constant__ TensorMap x_map,
           const __grid_constant__ Args args) {
  const Work work{args};
  const u32 warp = warp_id(), lane = lane_id();
  if (warp == MATH_WARPS && elect_one()) prefetch_map(w_map), prefetch_map(x_map);
  if (warp == 0) {
    if (lane < args.stages)
      barrier_init(work.full(lane), PER_BLOCK ? 1 + 2 * BLOCKS + (QUANTIZERS ? crew_size(args) : 33) : 2),
          barrier_init(work.empty(lane), MATH_WARPS);
    if (args.split_shift &&
        lane < (IS_FP8 ? MATH_WARPS >> args.split_shift : (MATH_WARPS - 1 >> args.split_shift) + 1)) {
      barrier_init(work.gathered(lane), 1);
      barrier_expect(work.gathered(lane), ((1 << args.split_shift) - 1) * PARTIAL_BYTES);
    }
    fence_barrier_init();
  }
  __syncthreads();
  if (args.split_shift) cluster_arrive();
  if (warp < MATH_WARPS) return multiply(work, warp);
  if (warp == MATH_WARPS) load_weights(work, w_map);
  else if constexpr (QUANTIZERS) quantize_tokens(work, warp - MATH_WARPS - 1);
  else load_tokens(work, x_map);
  if (args.split_shift) cluster_wait();
}
