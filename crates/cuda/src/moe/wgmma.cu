// Either GEMM of a MoE on Hopper: one persistent CTA per SM, with weights on wgmma's 64-row side and a tile's tokens as
// its width, which is chosen per tile. 8-bit weights are read from shared memory; others are decoded in registers.
//
// Macros   Those of the headers; STAGES; K_UNROLL; TURNS, which makes the warpgroups issue their MMAs alternately.
// Warps    0-7 multiply, two passes of 64 rows per warpgroup, and finish. 8 loads weights. 9 and 10 gather tokens.
//          11 passes their arrival on, through the fence that ordinary copies need before wgmma reads them.
// Sync     landed[s]: gatherers -> warp 11. full[s]: warps 8 and 11 -> math. empty[s]: math -> loaders.
//          An item and its factors travel with its first stage, in a ring one longer than the stages'.
// PDL      The first GEMM waits before anything, and only then admits the second. So the second finds the sort complete,
//          and fills its ring with weights before its own wait.
#include "finish.cuh"
#include "panel.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

constexpr bool DECODES = WIDE || FORMAT == MXFP4, BIG = TOKENS > 32;
constexpr u32 TOKEN_BYTES = TOKENS * BLOCK_BYTES, SLOTS = STAGES + 1, FACTOR_BYTES = FORMAT == FP8 ? 0 : 1024;
// A stage's scales: those of the tokens, ordered so that one load gives a lane four, then those of FP8 weights.
constexpr u32 WEIGHT_SCALES_AT = (TOKENS + 15) / 16 * 64, SCALE_BYTES = WEIGHT_SCALES_AT + 16;
constexpr u32 TOKENS_AT = 0, PANELS_AT = STAGES * TOKEN_BYTES, FACTORS_AT = PANELS_AT + STAGES * PANEL_BYTES;
constexpr u32 SCALES_AT = FACTORS_AT + SLOTS * FACTOR_BYTES, ITEMS_AT = SCALES_AT + STAGES * SCALE_BYTES;
constexpr u32 FINISH_AT = ITEMS_AT + SLOTS * sizeof(Item), FULL_AT = FINISH_AT + FINISH_BYTES;
constexpr u32 EMPTY_AT = FULL_AT + 8 * STAGES, LANDED_AT = EMPTY_AT + 8 * STAGES;
static_assert(LANDED_AT + 8 * STAGES == SHARED_BYTES, "the host and the kernel disagree on shared memory");
static_assert(DECODES == PERMUTED && !(WIDE && FORMAT == FP8) && (WIDE || !HAS_GROUP_SCALES), "no such scheme");
constexpr u32 TURN_BARRIER = 2;

INLINE void load_weights(const Args& args) {
  const u32 base = shared_base();
  Schedule schedule(args);
  Ring ring, slots;
  for (Item item; schedule.next(item); slots.next(SLOTS)) {
    const u64 policy = l2_policy(item.tile.only), slab = item.slab(args), first = slab * args.blocks + item.first_block;
    ROLLED for (u32 block = 0; block < item.blocks; block++, ring.next(STAGES)) {
      const u32 full = base + FULL_AT + 8 * ring.stage;
      barrier_wait(base + EMPTY_AT + 8 * ring.stage, ring.phase ^ 1);
      if (block == 0) shared_at<Item>(ITEMS_AT)[slots.stage] = item;
      barrier_expect(full, PANEL_BYTES + (FORMAT == FP8 ? 16 : block == 0 ? FACTOR_BYTES : 0));
      load_run(base + PANELS_AT + ring.stage * PANEL_BYTES, args.panels + (first + block) * PANEL_BYTES, PANEL_BYTES, full, policy);
      if (FORMAT == FP8)
        load_run(base + SCALES_AT + ring.stage * SCALE_BYTES + WEIGHT_SCALES_AT, args.factors + (first + block) * 4, 16, full, l2_policy(false));
      else if (block == 0)
        load_run(base + FACTORS_AT + slots.stage * FACTOR_BYTES, args.factors + slab * 256, FACTOR_BYTES, full, policy);
    }
  }
}

// Warp `half` copies rows 8i + 4 * half to 8i + 4 * half + 3, eight lanes to a row. Each lane looks up one of every 32 of
// them, and copies its scale.
INLINE void gather_tokens(const Args& args, u32 half) {
  constexpr int HELD = (TOKENS + 63) / 64;
  const u32 base = shared_base(), lane = lane_id(), row_in_8 = 4 * half + lane / 8, held_row = lane / 4 * 8 + 4 * half + lane % 4;
  const u32 to_first = base + TOKENS_AT + row_in_8 * 128 + (lane % 8 ^ row_in_8) * 16;
  const u32 scale_first = base + SCALES_AT + (held_row / 16 * 16 + held_row % 8 / 2 * 4 + held_row / 8 % 2 * 2 + held_row % 2) * 4;
  Schedule schedule(args);
  Ring ring;
  Item item;
  bool more = schedule.next(item);
  wait_for_previous_grid();
  admit_next_grid();
  for (; more; more = schedule.next(item)) {
    const u32 rows = uniform(item.tile.rows);
    u32 runs[HELD];
    UNROLL for (int j = 0; j < HELD; j++) {
      const u32 row = item.tile.first_row + min(64 * j + held_row, rows - 1);
      runs[j] = (STAGE == 1 ? load_fresh(args.token_of_row + row) : row) * args.blocks + item.first_block;
    }
    ROLLED for (u32 left = item.blocks; left > 0; left--, ring.next(STAGES)) {
      barrier_wait(base + EMPTY_AT + 8 * ring.stage, ring.phase ^ 1);
      ROLLED for (u32 first = 0; first < rows; first += ROUND) {
        const u32 of_round = first < 64 ? runs[0] : runs[HELD - 1], to = to_first + ring.stage * TOKEN_BYTES + first * 128;
        UNROLL for (int i = 0; i < ROUND / 8; i++) {
          const u32 run = __shfl_sync(ALL_LANES, of_round, first / 2 + 4 * i + lane / 8);
          UNROLL for (int part = 0; part < BLOCK_BYTES / 128; part++)
            copy_16_bytes_if(to + (part * TOKENS + 8 * i) * 128, args.tokens + (run * BLOCK_BYTES + lane % 8 * 16) + part * 128, first + 8 * i + row_in_8 < rows);
        }
      }
      UNROLL for (int j = 0; j < HELD; j++) {
        if (!WIDE && 64 * j + held_row < rows) copy_f32(scale_first + ring.stage * SCALE_BYTES + 256 * j, args.token_scales + runs[j]);
        runs[j]++;
      }
      arrive_after_copies(base + LANDED_AT + 8 * ring.stage);
    }
  }
  copies_wait();
}

INLINE void relay_tokens(const Args& args) {
  const u32 base = shared_base();
  Ring ring;
  ROLLED for (u32 left = Schedule(args).block_count(); left > 0; left--, ring.next(STAGES)) {
    barrier_wait(base + LANDED_AT + 8 * ring.stage, ring.phase);
    fence_async_proxy();
    barrier_arrive_if(base + FULL_AT + 8 * ring.stage, true);
  }
}

// What a math thread keeps of its place, so that the loop works none of it out again.
struct Seat {
  u32 warp, base = uniform(shared_base()), scales_at = held(SCALES_AT + lane_id() % 4 * 16);
  Share share{warp};
};

// The MMAs of one pass over one stage, WIDTH tokens wide. 8-bit ones start from zero, and 16-bit ones add to `d`.
template <int WIDTH>
INLINE void issue(float* d, const Seat& seat, u32 stage, int pass) {
  const u32 warp = seat.warp, first = seat.base / 16, tokens = first + (TOKENS_AT + stage * TOKEN_BYTES) / 16;
  const u32 panel = PANELS_AT + stage * PANEL_BYTES;
  constexpr int STEPS = WIDE ? 8 : 4;
  u32 fragments[STEPS][4];
  if (DECODES) {
    Codes codes;
    codes.load(shared_address<u8>(seat.base + panel), seat.share, pass);
    UNROLL for (int step = 0; step < STEPS; step++) WIDE ? codes.wide(MMA_TYPE, fragments[step], step) : codes.narrow(fragments[step], step);
  }
  if (TURNS) named_sync(TURN_BARRIER + warp / 4, MATH_THREADS);
  if (!WIDE || pass == 0) pin<WIDTH / 2>(d);
  UNROLL for (int step = 0; step < STEPS; step++) {
    if (DECODES || step == 0) wgmma_fence();
    const u64 b = descriptor(tokens + step / 4 * TOKENS * 8, step % 4);
    if constexpr (!DECODES) Wgmma<WIDTH>::e4m3(d, descriptor(first + panel / 16 + (warp / 4 * 2 + pass) * 512, step), b, step);
    else if constexpr (!WIDE) Wgmma<WIDTH>::e4m3(d, fragments[step], b, step);
    else if constexpr (MMA_TYPE == BF16) Wgmma<WIDTH>::bf16(d, fragments[step], b, 1);
    else Wgmma<WIDTH>::f16(d, fragments[step], b, 1);
  }
  wgmma_commit();
  if (TURNS) named_arrive(TURN_BARRIER + (warp / 4 ^ 1), MATH_THREADS);
}

// FP8 MMAs accumulate in fewer bits than f32, so each block is multiplied apart and then added, with its scales.
template <int WIDTH>
INLINE void multiply_narrow(Totals& total, const Seat& seat, u32 stage) {
  // Where registers allow, the second pass runs while the first is added, and scales are fetched under the MMAs.
  constexpr bool OVERLAP = !TURNS && WIDTH <= (DECODES ? 64 : 80), EARLY_SCALES = WIDTH <= (DECODES ? 96 : 112);
  constexpr int QUADS = (WIDTH + 15) / 16;
  const u32 scales_at = seat.base + stage * SCALE_BYTES;
  float scratch[1 + OVERLAP][WIDTH / 2], scales[4 * QUADS];
  auto load_scales = [&](int quad) {
    const float4 four = shared_address<float4>(scales_at + seat.scales_at)[4 * quad];
    scales[4 * quad] = four.x, scales[4 * quad + 1] = four.y, scales[4 * quad + 2] = four.z, scales[4 * quad + 3] = four.w;
  };
  UNROLL for (int pass = 0; pass < 2; pass++) {
    float* part = scratch[pass & OVERLAP];
    if (!OVERLAP || pass == 0) issue<WIDTH>(part, seat, stage, pass);
    if (OVERLAP && pass == 0) issue<WIDTH>(scratch[OVERLAP], seat, stage, 1);
    const float of_weights = FORMAT == FP8 ? shared_address<float>(scales_at + SCALES_AT + WEIGHT_SCALES_AT)[STAGE == 1 ? pass : seat.warp / 4] : 1.f;
    const int early = EARLY_SCALES ? QUADS : DECODES ? 1 : 4;
    if (pass == 0 || !EARLY_SCALES) UNROLL for (int quad = 0; quad < early; quad++) load_scales(quad);
    wgmma_wait(OVERLAP && pass == 0);
    pin<WIDTH / 2>(part);
    UNROLL for (int quad = early; quad < QUADS; quad++) load_scales(quad);
    UNROLL for (int i = 0; i < WIDTH / 2; i++) total[pass][i] = fmaf(scales[i / 4 * 2 + i % 2] * of_weights, part[i], total[pass][i]);
    pin<WIDTH / 2>(total[pass]);
  }
}

// Runs an item at the narrowest width from WIDTH up that holds its rows.
template <int WIDTH>
INLINE void multiply_item(Totals& total, const Seat& seat, Ring& ring, u32 rows, u32 blocks) {
  if constexpr (WIDTH < TOKENS) {
    if (rows > WIDTH) return multiply_item<WIDTH + (BIG ? 16 : 8)>(total, seat, ring, rows, blocks);
  }
  const u32 base = seat.base;
  UNROLL for (int i = 0; i < WIDTH / 2; i++) total[0][i] = total[1][i] = 0;
  __builtin_assume(blocks > 0);
#pragma unroll(K_UNROLL)
  for (u32 block = 0; block < blocks; block++) {
    barrier_wait(base + FULL_AT + 8 * ring.stage, ring.phase);
    if constexpr (WIDE) {
      pin<WIDTH / 2>(total[1]);
      issue<WIDTH>(total[0], seat, ring.stage, 0), issue<WIDTH>(total[1], seat, ring.stage, 1);
      wgmma_wait(0);
      pin<WIDTH / 2>(total[0]), pin<WIDTH / 2>(total[1]);
    } else {
      multiply_narrow<WIDTH>(total, seat, ring.stage);
    }
    barrier_arrive_if(base + EMPTY_AT + 8 * ring.stage, elect_one());
    ring.next(STAGES);
  }
  // Left unset, these would stay live from one item to the next, and the widest loop would spill.
  UNROLL for (int i = WIDTH / 2; i < ACC; i++) total[0][i] = total[1][i] = 0;
}

INLINE void multiply(const Args& args, u32 warp) {
  const Seat seat{warp};
  Finisher<FINISH_AT> finisher;
  Ring ring, slots;
  u32 left = uniform(Schedule(args).item_count());
  if (STAGE == 2) wait_for_previous_grid();
  if (TURNS && warp >= 4) named_arrive(TURN_BARRIER, MATH_THREADS);
  for (; left > 0; left--, slots.next(SLOTS)) {
    barrier_wait(seat.base + FULL_AT + 8 * ring.stage, ring.phase);
    const Item& item = shared_at<Item>(ITEMS_AT)[slots.stage];
    Totals total;
    multiply_item<!BIG ? 8 : TOKENS <= 64 ? 16 : 32>(total, seat, ring, uniform(item.tile.rows), uniform(item.blocks));
    const float4* factors = shared_at<float4>(FACTORS_AT + slots.stage * FACTOR_BYTES);
    finisher.finish(args, item, warp, total, FORMAT == FP8 ? make_float4(1, 1, 1, 1) : factors[threadIdx.x / 4]);
  }
  if (TURNS && warp < 4) named_sync(TURN_BARRIER, MATH_THREADS);
}

// Small tiles leave registers free, so that the launches on either side can wait on the same SM.
extern "C" __global__ void __launch_bounds__(BIG ? 384 : 512, 1) kernel(const __grid_constant__ Args args) {
  const u32 warp = warp_id(), base = shared_base();
  if (threadIdx.x < STAGES) {
    barrier_init(base + FULL_AT + 8 * threadIdx.x, 2);
    barrier_init(base + EMPTY_AT + 8 * threadIdx.x, 8);
    barrier_init(base + LANDED_AT + 8 * threadIdx.x, 64);
    fence_barrier_init();
  }
  __syncthreads();
  if (STAGE == 1) wait_for_previous_grid();

  if (warp >= 8) {
    if (BIG) shrink_registers<40>();
    if (warp == 9 || warp == 10) gather_tokens(args, warp - 9);
    else if (elect_one()) warp == 8 ? load_weights(args) : relay_tokens(args);
  } else {
    if (BIG) grow_registers<232>();
    multiply(args, warp);
  }
}
