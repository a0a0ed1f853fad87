// Either GEMM of a MoE with weights on wgmma's 64-row side, two passes per warpgroup. A tile's tokens are the MMA's
// width, which is chosen per tile. 8-bit weights are read from shared memory; others are decoded in registers.
#include "feed.cuh"

constexpr bool DECODES = WIDE || FORMAT == MXFP4;
static_assert(DECODES == PERMUTED && !(WIDE && FORMAT == FP8) && (WIDE || !HAS_GROUP_SCALES), "no such scheme");
static_assert(!ROW_SCALES || (DECODES && !WIDE), "only 4-bit weights take levelled tokens");

// What a math thread keeps of its place, so that the loop works none of it out again.
struct Seat {
  u32 warp, base = uniform(shared_base()), scales_at = held(lane_id() % 4 * 16);
  Share share{warp};

  INLINE void acquire(const Ring& ring) const { barrier_wait(base + FULL_AT + 8 * ring.stage, ring.phase); }
  INLINE void release(u32 stage, bool yes = true) const {
    barrier_arrive_if(base + EMPTY_AT + 8 * stage, elect_one() && yes);
  }
  INLINE float4 four_scales(u32 address, int quad) const {
    return shared_address<float4>(address + scales_at)[4 * quad];
  }
};

// The MMAs of one pass over one stage, WIDTH tokens wide. Unless `live`, decoded weights are zero.
template <int WIDTH>
INLINE void issue(float* d, const Seat& seat, u32 stage, int pass, bool adds, bool live = true) {
  const u32 first = seat.base / 16, tokens = first + (TOKENS_AT + stage * TOKEN_BYTES) / 16,
            panel = PANELS_AT + stage * PANEL_BYTES;
  constexpr int STEPS = WIDE ? 8 : 4;
  u32 fragments[STEPS][4];
  if (DECODES) {
    Codes codes;
    codes.load(shared_address<u8>(seat.base + panel), seat.share, pass);
    UNROLLED_FOR (int step = 0; step < STEPS; step++)
      WIDE ? codes.wide(MMA_TYPE, fragments[step], step) : codes.narrow(fragments[step], step, live);
  }
  if (!adds) pin<WIDTH / 2>(d);
  UNROLLED_FOR (int step = 0; step < STEPS; step++) {
    if (DECODES || step == 0) wgmma_fence();
    const u64 b = descriptor(tokens + step / 4 * TOKENS * 8, step % 4);
    if constexpr (!DECODES)
      Wgmma<WIDTH>::e4m3(d, descriptor(first + panel / 16 + (pass * 2 + seat.warp / 4) * 512, step), b, step);
    else if constexpr (!WIDE) Wgmma<WIDTH>::e4m3(d, fragments[step], b, adds || step);
    else if constexpr (MMA_TYPE == BF16) Wgmma<WIDTH>::bf16(d, fragments[step], b, 1);
    else Wgmma<WIDTH>::f16(d, fragments[step], b, 1);
  }
  wgmma_commit();
}

// 16-bit MMAs accumulate in f32, and need no scales.
template <int WIDTH>
INLINE void multiply_wide(Totals& total, const Seat& seat, Ring& ring, u32 blocks) {
  ROLLED_FOR (u32 block = 0; block < blocks; block++, ring.next(STAGES)) {
    seat.acquire(ring);
    pin<WIDTH / 2>(total[0]), pin<WIDTH / 2>(total[1]);
    issue<WIDTH>(total[0], seat, ring.stage, 0, true), issue<WIDTH>(total[1], seat, ring.stage, 1, true);
    wgmma_wait(0);
    pin<WIDTH / 2>(total[0]), pin<WIDTH / 2>(total[1]);
    seat.release(ring.stage);
  }
}

// FP8 MMAs accumulate in fewer bits than f32, so each block is multiplied apart and then added, with its scales.
template <int WIDTH>
INLINE void multiply_scaled(Totals& total, const Seat& seat, Ring& ring, u32 blocks) {
  // Where registers allow, the second pass runs while the first is added.
  constexpr bool OVERLAP = WIDTH <= 80;
  ROLLED_FOR (u32 block = 0; block < blocks; block++, ring.next(STAGES)) {
    const u32 scales_at = seat.base + SCALES_AT + ring.stage * SCALE_BYTES;
    float scratch[1 + OVERLAP][WIDTH / 2], scales[(WIDTH + 15) / 16 * 4];
    seat.acquire(ring);
    const float2 of_weights =
        FORMAT == FP8 ? *shared_address<float2>(scales_at + TOKEN_SCALE_BYTES) : make_float2(1, 1);
    UNROLLED_FOR (int quad = 0; quad < (WIDTH + 15) / 16; quad++)
      spread(scales + 4 * quad, seat.four_scales(scales_at, quad));
    UNROLLED_FOR (int pass = 0; pass < 2; pass++) {
      float* part = scratch[pass & OVERLAP];
      if (!OVERLAP || pass == 0) issue<WIDTH>(part, seat, ring.stage, pass, false);
      if (OVERLAP && pass == 0) issue<WIDTH>(scratch[OVERLAP], seat, ring.stage, 1, false);
      wgmma_wait(OVERLAP && pass == 0);
      pin<WIDTH / 2>(part);
      if (pass == 1) seat.release(ring.stage);
      const float of_rows = (STAGE == 1 ? pass : seat.warp / 4) ? of_weights.y : of_weights.x;
      UNROLLED_FOR (int i = 0; i < WIDTH / 2; i++)
        total[pass][i] = fmaf(scales[i / 4 * 2 + i % 2] * of_rows, part[i], total[pass][i]);
      pin<WIDTH / 2>(total[pass]);
    }
  }
}

// With one scale per token, two blocks go into each sum, and the second is decoded while the first multiplies.
// An odd last block runs again with zero weights: a branch between the MMAs would serialise them.
template <int WIDTH>
INLINE void multiply_levelled(Totals& total, const Seat& seat, Ring& ring, u32 blocks, u32 slot) {
  constexpr u32 SPAN = WIDTH <= 112 ? 2 : 1;  // as registers allow
  ROLLED_FOR (u32 block = 0; block < blocks; block += SPAN) {
    const Ring first = ring;
    const bool two = SPAN == 2 && block + 1 < blocks;
    if (two) ring.next(STAGES);
    float part[WIDTH / 2];
    UNROLLED_FOR (int pass = 0; pass < 2; pass++) {
      if (pass == 0) seat.acquire(first);
      if (pass == 0 && SPAN == 2) seat.acquire(ring);
      issue<WIDTH>(part, seat, first.stage, pass, false);
      if (SPAN == 2) issue<WIDTH>(part, seat, ring.stage, pass, true, two);
      wgmma_wait(0);
      pin<WIDTH / 2>(part);
      if (pass == 1) seat.release(first.stage);
      if (pass == 1 && SPAN == 2) seat.release(ring.stage, two);
      UNROLLED_FOR (int i = 0; i < WIDTH / 2; i++) total[pass][i] += part[i];
      pin<WIDTH / 2>(total[pass]);
    }
    ring.next(STAGES);
  }
  UNROLLED_FOR (int quad = 0; quad < WIDTH / 16; quad++) {
    float scales[4];
    spread(scales, seat.four_scales(slot + ROW_SCALES_AT, quad));
    UNROLLED_FOR (int i = 0; i < 16; i++) total[i / 8][8 * quad + i % 8] *= scales[i % 8 / 4 * 2 + i % 2];
  }
}

// Runs an item at the narrowest width from WIDTH up that holds its rows.
template <int WIDTH>
INLINE void multiply_item(Totals& total, const Seat& seat, Ring& ring, u32 rows, u32 blocks, u32 slot) {
  if constexpr (WIDTH < TOKENS) {
    if (rows > WIDTH) return multiply_item<WIDTH + (BIG ? 16 : 8)>(total, seat, ring, rows, blocks, slot);
  }
  UNROLLED_FOR (int i = 0; i < WIDTH / 2; i++) total[0][i] = total[1][i] = 0;
  __builtin_assume(blocks > 0);
  if constexpr (WIDE) multiply_wide<WIDTH>(total, seat, ring, blocks);
  else if constexpr (ROW_SCALES) multiply_levelled<WIDTH>(total, seat, ring, blocks, slot);
  else multiply_scaled<WIDTH>(total, seat, ring, blocks);
  // Left unset, these would stay live from one item to the next, and the widest loop would spill.
  UNROLLED_FOR (int i = WIDTH / 2; i < ACC; i++) total[0][i] = total[1][i] = 0;
}

INLINE void multiply(const Args& args, u32 warp) {
  const Seat seat{warp};
  Finisher<FINISH_AT> finisher;
  Ring ring;
  each_item(seat.base, [&](const Item& item, u32 slot) {
    Totals total;
    multiply_item<!BIG           ? 8
                  : TOKENS <= 64 ? 16
                                 : 32>(total, seat, ring, uniform(item.tile.rows), uniform(item.blocks), slot);
    const float4* factors = shared_address<float4>(slot + FACTORS_AT);
    finisher.finish(args, item, warp, total, FORMAT == FP8 ? make_float4(1, 1, 1, 1) : factors[threadIdx.x / 4]);
  });
}
