// The decoder of INT4 codes. e4m3.cuh says what each name is for. It gives (code - zero) * scale rounded once, which is
// what dequantising the checkpoint gives. With zero points and bf16, `remainder` gives what that rounding lost.
//
// Codes    Nibbles i and 4 + i of a word are its weights 2i and 2i + 1.
// Scales   f16 ones are the checkpoint's. bf16 ones are lifted by a power of two that brings their row's largest to
//          just under 2^128, and the row's factor undoes that. They then turn subnormals into weights.
#pragma once
#include "panel.cuh"

constexpr float shortfall(int) { return 1; }

struct Codes {
  const Share& share;
  u32 words[2][WORDS];
  u32 scales, zeros;  // of both rows

  INLINE void load(const u8* panel, u32 pass) {
    share.load_nibbles(words, panel, pass);
    scales = *reinterpret_cast<const u32*>(panel + share.scales_at + pass * PASS_GROUPS * SCALE_SIZE);
    zeros = ZERO_POINTS ? *reinterpret_cast<const u16*>(panel + share.zeros_at + pass * PASS_GROUPS) : 0x0808;
  }

  INLINE void narrow(u32 (&)[4], int) const { __trap(); }

  // Weights 2p and 2p + 1 of a word of row h.
  INLINE u32 pair(int type, u32 word, int h, int p, bool is_remainder = false) const {
    const int shift = p % 2 * 4;
    const u32 nibbles = word >> p / 2 * 8 & 0x000f000f << shift;
    const u32 zero = (ZERO_POINTS ? permute(zeros, 0, h ? 0x4141 : 0x4040) : 0x00080008) << shift;
    if (type == F16) {
      // Under either exponent, the nibble's lowest bit is worth 1.
      const u32 exponent = shift ? 0x54005400 : 0x64006400;
      u32 biased;
      asm("lop3.b32 %0, %1, %2, %3, 0xea;"
          : "=r"(biased)
          : "r"(word >> p / 2 * 8), "r"(0x000f000f << shift), "r"(exponent));
      return multiply_pairs(F16, fma_pairs(F16, zero | exponent, 0xbc00bc00, biased), both_halves(scales, h));
    }
    // With the exponent's high bits clear, a bf16's low byte counts steps of 2^-133.
    const u32 scale = both_halves(shift ? multiply_pairs(BF16, scales, 0x3d803d80) : scales, h);
    if (ZERO_POINTS) {
      const u32 steps = fma_pairs(BF16, zero, 0xbf80bf80, nibbles), rounded = multiply_pairs(BF16, steps, scale);
      return is_remainder ? fma_pairs(BF16, steps, scale, negate_bf16_pair(rounded)) : rounded;
    }
    // Eight times a scale is exact, so the subtraction can follow the product.
    return fma_pairs(BF16, nibbles, scale, both_halves(multiply_pairs(BF16, scales, 0x80088008), h));
  }

  INLINE void wide(int type, u32 (&fragment)[4], int step) const {
    UNROLLED_FOR (int i = 0; i < 4; i++) fragment[i] = pair(type, words[i % 2][step / 2], i % 2, step % 2 * 2 + i / 2);
  }
  INLINE void remainder(u32 (&fragment)[4], int step) const {
    UNROLLED_FOR (int i = 0; i < 4; i++)
      fragment[i] = pair(BF16, words[i % 2][step / 2], i % 2, step % 2 * 2 + i / 2, true);
  }
};

struct Packing {
  static INLINE u32 nan_flags(u32) { return 0; }
  static INLINE u32 arrange(u32 word) {
    u32 moved = 0;
    UNROLLED_FOR (int i = 0; i < 8; i++) moved |= (word >> 4 * i & 15) << (i / 2 + i % 2 * 4) * 4;
    return moved;
  }
};
