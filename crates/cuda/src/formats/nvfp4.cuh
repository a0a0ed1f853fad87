// The decoder of NVFP4: e2m1 codes, and an e4m3 scale for every 16. e4m3.cuh says what each name is for. Each product
// of a code and a scale is exact in either 16-bit type.
//
// Codes    In a bf16, bits 15, 8, 7 and 6 make an e2m1 that is worth 2^-126 of itself. Weights 2p and 2p + 1 of a word
//          lie there once it is rotated right by 3p, for p up to 2. The last two take the bits that remain in each
//          half: 0 and 1 hold the exponent, 3 the sign and 4 the mantissa, and one multiplication moves them all.
// Scales   The checkpoint's. The row's factor is the matrix's global scale.
#pragma once
#include "panel.cuh"

// The largest scale leaves no room to make up for all that the codes lack.
constexpr float shortfall(int) { return 128; }

struct Codes {
  const Share& share;
  u32 words[2][WORDS];
  u32 scales;  // of both rows' first 16 weights, and then of the rest

  INLINE void load(const u8* panel, u32 pass) {
    share.load_nibbles(words, panel, pass);
    scales = *reinterpret_cast<const u32*>(panel + share.scales_at + pass * PASS_GROUPS);
  }

  INLINE void narrow(u32 (&)[4], int) const { __trap(); }

  // Weights 2p and 2p + 1 of a word. In f16 they are worth 2^-14 of themselves.
  static INLINE u32 pair(int type, u32 word, int p) {
    const u32 moved = p < 3 ? __funnelshift_r(word, word, 3 * p) : (word & 0x001b001b) * 0x1084;
    return type == BF16 ? moved & 0x81c081c0 : moved & 0x80008000 | moved << 3 & 0x0e000e00;
  }

  INLINE void wide(int type, u32 (&fragment)[4], int step) const {
    const u32 lifted = multiply_pairs(type, widen_e4m3(type, scales, step / 4), type == BF16 ? 0x7b007b00 : 0x58005800);
    UNROLLED_FOR (int i = 0; i < 4; i++)
      fragment[i] =
          multiply_pairs(type, pair(type, words[i % 2][step / 2], step % 2 * 2 + i / 2), both_halves(lifted, i % 2));
  }
};

struct Packing {
  static INLINE u32 nan_flags(u32) { return 0; }
  static INLINE u32 arrange(u32 word) {
    u32 moved = 0;
    UNROLLED_FOR (int i = 0; i < 8; i++) {
      const u32 code = word >> 4 * i, in_bf16 = ((code & 7) << 6 | (code & 8) << 12) << i % 2 * 16;
      if (i < 6) moved |= __funnelshift_l(in_bf16, in_bf16, i / 2 * 3);
      else moved |= (code >> 1 & 3 | code & 8 | (code & 1) << 4) << i % 2 * 16;
    }
    return moved;
  }
};
