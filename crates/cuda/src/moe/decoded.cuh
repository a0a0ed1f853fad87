// The main loops for weights that are decoded in registers. Each decodes a few MMA steps while the last few multiply,
// and ends a turn with the next block's first steps decoded. An item's last turn decodes its own block again instead:
// a branch between the MMAs would serialise them.
//
// Any other instruction takes most of a clock from the MMAs, however they overlap, so these loops count them.
//
// Macros   WEIGHT_TERMS, the 16-bit values whose sum is a weight.
#pragma once
#include "consumer.cuh"
#include "mma.cuh"

// A lane's weights on their way to the MMAs, in units of STEPS.
template <int WIDTH, int STEPS, class Consumer>
struct Decoder {
  static constexpr int UNITS = (WIDE ? 8 * WEIGHT_TERMS : 4) / STEPS;  // per pass and block
  const Consumer& consumer;
  Codes codes{consumer.share};
  u32 fragments[STEPS][4];

  INLINE void load(const auto& at, int pass) { codes.load(shared_address<u8>(consumer.panel_of(at)), pass); }
  INLINE void decode(int unit) {
    UNROLLED_FOR (int i = 0; i < STEPS; i++) {
      if (WIDE) decode_term<WEIGHT_TERMS>(codes, MMA_TYPE, fragments[i], unit * STEPS + i);
      else codes.narrow(fragments[i], unit * STEPS + i);
      UNROLLED_FOR (int r = 0; r < 4; r++) asm volatile("" : "+r"(fragments[i][r])::"memory");
    }
  }
  INLINE void multiply(float* d, const auto& at, int unit, bool adds) const {
    const u32 tokens = consumer.tokens_of(at);
    if (!adds) pin<TERMS * WIDTH / 2>(d);
    wgmma_fence();
    UNROLLED_FOR (int i = 0; i < STEPS; i++) {
      const int step = (unit * STEPS + i) / WEIGHT_TERMS;
      const u64 b = descriptor(tokens + step / 4 * TOKENS * 8, step % 4);
      if constexpr (!WIDE) Wgmma<TERMS * WIDTH>::e4m3(d, fragments[i], b, adds || i);
      else if constexpr (MMA_TYPE == BF16) Wgmma<WIDTH>::bf16(d, fragments[i], b, 1);
      else Wgmma<WIDTH>::f16(d, fragments[i], b, 1);
    }
    wgmma_commit();
  }
};

// 16-bit MMAs accumulate in f32, and need no scales.
template <int WIDTH, class Consumer, class Ring>
INLINE void multiply_wide(Totals& total, const Consumer& consumer, Ring& ring, u32 blocks) {
  Decoder<WIDTH, 4, Consumer> decoder{consumer};
  constexpr int UNITS = decoder.UNITS;
  consumer.acquire(ring), decoder.load(ring, 0), decoder.decode(0);
  ROLLED_FOR (u32 left = blocks; left > 0; left--, ring.next(STAGES)) {
    const Ring next = after(ring, left > 1);
    pin<WIDTH / 2>(total[0]), pin<WIDTH / 2>(total[1]);
    UNROLLED_FOR (int unit = 0; unit < 2 * UNITS; unit++) {
      decoder.multiply(total[unit / UNITS], ring, unit % UNITS, true);
      if (unit + 1 == UNITS) decoder.load(ring, 1);
      if (unit + 1 == 2 * UNITS) consumer.acquire(next), decoder.load(next, 0);
      wgmma_wait(1);
      decoder.decode((unit + 1) % UNITS);
    }
    wgmma_wait(0);
    pin<WIDTH / 2>(total[0]), pin<WIDTH / 2>(total[1]);
    consumer.release(ring);
  }
}

// The same for eight tokens, by warp MMAs, which hold a warp up for less. With more, warpgroup MMAs are as fast.
// Each pass loads while the other multiplies.
INLINE void multiply_by_warps(Totals& total, const auto& consumer, auto& ring, u32 blocks) {
  const u32 row = lane_id() % 8, lane_at = row * 128 + (lane_id() / 8 ^ row) * 16;
  const u32 lanes_at[2] = {held(lane_at), held(lane_at ^ 64)};
  Codes codes[2] = {{consumer.share}, {consumer.share}};
  u32 tokens[16];  // two words for each step
  auto load_codes = [&](const auto& at, int pass) {
    codes[pass].load(shared_address<u8>(consumer.panel_of(at)), pass);
  };
  auto load_tokens = [&](const auto& at, int i) {
    load_matrices(tokens + 4 * i, consumer.rows_of(at) + lanes_at[i % 2] + i / 2 * TOKENS * 128);
  };
  float odd[2][4] = {};  // every other MMA adds here, so that none waits for the one before
  auto multiply_pass = [&](int pass) {
    UNROLLED_FOR (int index = 0; index < 8 * WEIGHT_TERMS; index++) {
      const int step = index / WEIGHT_TERMS;
      u32 fragment[4];
      decode_term<WEIGHT_TERMS>(codes[pass], MMA_TYPE, fragment, index);
      mma(MMA_TYPE, index % 2 ? odd[pass] : total[pass], fragment, tokens[2 * step], tokens[2 * step + 1]);
    }
  };
  consumer.acquire(ring), load_codes(ring, 0);
  ROLLED_FOR (u32 left = blocks; left > 0; left--, ring.next(STAGES)) {
    const auto next = after(ring, left > 1);
    UNROLLED_FOR (int i = 0; i < 4; i++) load_tokens(ring, i);
    load_codes(ring, 1);
    multiply_pass(0);
    consumer.acquire(next), load_codes(next, 0);
    multiply_pass(1);
    __syncwarp();
    finish_reads<4>(total[0], total[1], odd[0], odd[1]), consumer.release(ring);
  }
  UNROLLED_FOR (int i = 0; i < 8; i++) total[i / 4][i % 4] += odd[i / 4][i % 4];
}

// FP8 MMAs accumulate in fewer bits than f32, so each block is multiplied apart and then added, with its scales.
template <int WIDTH, class Consumer, class Ring>
INLINE void multiply_scaled(Totals& total, const Consumer& consumer, Ring& ring, u32 blocks) {
  constexpr bool ROOMY = TERMS * WIDTH <= 16;  // registers can hold both passes' next codes
  Decoder<WIDTH, 4, Consumer> decoder{consumer};
  consumer.acquire(ring), decoder.load(ring, 0), decoder.decode(0);
  if (ROOMY) decoder.load(ring, 1);
  ROLLED_FOR (u32 left = blocks; left > 0; left--, ring.next(STAGES)) {
    const Ring next = after(ring, left > 1);
    float part[2][TERMS * WIDTH / 2];
    TokenScales<WIDTH> scales;
    if (!ROOMY) decoder.load(ring, 1);
    decoder.multiply(part[0], ring, 0, false);
    if (ROOMY) scales.load(consumer, consumer.scales_of(ring));
    decoder.decode(0);
    consumer.acquire(next), decoder.load(next, 0);
    decoder.multiply(part[1], ring, 0, false);
    UNROLLED_FOR (int pass = 0; pass < 2; pass++) {
      wgmma_wait(1 - pass);
      pin<TERMS * WIDTH / 2>(part[pass]);
      if (pass == 0 && !ROOMY) scales.load(consumer, consumer.scales_of(ring));
      if (pass == 0) decoder.decode(0);
      if (pass == 0 && ROOMY) decoder.load(next, 1);
      if (pass == 1) consumer.release(ring);
      UNROLLED_FOR (int i = 0; i < WIDTH / 2; i++)
        total[pass][i] = fmaf(scales[i], both_terms<WIDTH>(part[pass], i), total[pass][i]);
      pin<WIDTH / 2>(total[pass]);
    }
  }
}

// With one scale per token, two blocks go into each sum. An odd one goes first, alone.
template <int WIDTH, class Consumer, class Ring>
INLINE void multiply_row_scaled(Totals& total, const Consumer& consumer, Ring& ring, u32 blocks, u32 row_scales) {
  Decoder<WIDTH, (WIDTH <= 112 ? 4 : 2), Consumer> decoder{consumer};  // as registers allow
  constexpr int UNITS = decoder.UNITS;
  if (blocks % 2) {
    consumer.acquire(ring);
    UNROLLED_FOR (int pass = 0; pass < 2; pass++) {
      float part[WIDTH / 2];
      decoder.load(ring, pass);
      UNROLLED_FOR (int unit = 0; unit < UNITS; unit++)
        decoder.decode(unit), decoder.multiply(part, ring, unit, unit > 0);
      wgmma_wait(0);
      pin<WIDTH / 2>(part);
      UNROLLED_FOR (int i = 0; i < WIDTH / 2; i++) total[pass][i] += part[i];
    }
    consumer.release(ring), ring.next(STAGES);
  }
  if (blocks > 1) consumer.acquire(ring);
  decoder.load(ring, 0), decoder.decode(0);
  ROLLED_FOR (u32 left = blocks / 2; left > 0; left--) {
    const Ring first = ring, second = after(first), next = after(second, left > 1);
    ring = after(second);
    float part[WIDTH / 2];
    // The turn's codes in order: pass 0 of both blocks, pass 1 of both, and pass 0 of the next.
    auto load = [&](int index) {
      const Ring& at = index == 4 ? next : index % 2 ? second : first;
      if (index == 1 || index == 4) consumer.acquire(at);
      decoder.load(at, index / 2 % 2);
    };
    if (UNITS == 1) load(1);
    UNROLLED_FOR (int unit = 0; unit < 4 * UNITS; unit++) {
      const int pass = unit / (2 * UNITS), within = unit % (2 * UNITS);
      decoder.multiply(part, within < UNITS ? first : second, unit % UNITS, within > 0);
      if (within > 0) wgmma_wait(1);
      if (unit == 3 * UNITS) consumer.release(first);
      decoder.decode((unit + 1) % UNITS);
      if ((unit + 2) % UNITS == 0 && unit + 1 < 4 * UNITS) load((unit + 2) / UNITS);
      if (within + 1 < 2 * UNITS) continue;
      wgmma_wait(0);
      pin<WIDTH / 2>(part);
      if (pass == 1) consumer.release(second);
      UNROLLED_FOR (int i = 0; i < WIDTH / 2; i++) total[pass][i] += part[i];
      pin<WIDTH / 2>(total[pass]);
    }
  }
  UNROLLED_FOR (int first = 0; first < WIDTH / 2; first += 8) {
    TokenScales<16> scales;
    scales.load(consumer, row_scales + 8 * first);
    UNROLLED_FOR (int i = 0; i < 16; i++) total[i / 8][first + i % 8] *= scales[i % 8];
  }
}
