// The decoder of e2m1 codes, for MXFP4 experts. e4m3.cuh says what each name is for.
//
// Codes    Nibble i of a word is its i-th weight's magnitude. Bit 7 of byte i is the sign of weight i, and bit 3 that
//          of weight 4 + i.
// Scales   A folded row has a u16, whose nibble q raises group q by that many binades, from 2^-5.
#pragma once
#include "panel.cuh"

// The high half of a word, in the low half. As an f16 it must be finite and not negative. A shift would do, but would
// run on the integer unit, which is what limits decoding.
INLINE u32 high_half(u32 word) {
  asm("{.reg .b16 l, h; .reg .b32 t; mov.b32 {l, h}, %0; mov.b32 t, {h, h}; add.rn.f16x2 %0, t, %1;}"
      : "+r"(word)
      : "r"(0));
  return word;
}

// No bf16 factor can lift a subnormal far enough.
constexpr float shortfall(int type) { return FOLDED && type == BF16 ? 128 : 1; }

struct Codes {
  const Share& share;
  u32 words[2][WORDS];
  u32 scales[2];  // each row's E8M0 byte
  u32 nibbles;    // or if folded, both rows' binades

  INLINE void load(const u8* panel, u32 pass) {
    const u8* first_scale = panel + share.scales_at + (Row{0, 0, pass, 0}.scales_at() - CODE_BYTES);
    share.load_nibbles(words, panel, pass);
    if (GROUP_SCALES) scales[0] = first_scale[0], scales[1] = first_scale[4];
    if (FOLDED) nibbles = *reinterpret_cast<const u32*>(first_scale);
  }
  INLINE u32 binades(int h) const { return nibbles >> share.nibble >> 16 * h & 15; }

  // Row h's magnitudes {0, 0.5, 1, 1.5, 2, 3, 4, 6} * 2^(binades - 5), in e4m3 or as the high bytes of f16s.
  INLINE uint2 e4m3_table(int h) const {
    return make_uint2(0x14100800 + binades(h) * 0x08080800, 0x24201c18 + binades(h) * 0x08080808);
  }
  INLINE uint2 f16_table(int h) const {
    return make_uint2(0x2a282400 + binades(h) * 0x04040400, 0x32302e2c + binades(h) * 0x04040404);
  }
  // The entries of 4-bit weights 4j to 4j + 3 of row h in a table of bytes, and their signs.
  INLINE u32 look_up(uint2 table, int h, int j) const {
    u32 magnitudes;  // in PTX, or the compiler masks each half apart
    asm("and.b32 %0, %1, 0x77777777;" : "=r"(magnitudes) : "r"(words[h][j / 2]));
    return permute(table.x, table.y, j % 2 ? high_half(magnitudes) : magnitudes);
  }
  INLINE u32 signs(int h, int j) const { return words[h][j / 2] << j % 2 * 4 & 0x80808080; }

  // Weights 4j + 2 * half and the next of row h, as a 16-bit pair.
  INLINE u32 pair(int type, int h, int j, int half) const {
    const u32 interleave = half ? 0x7362 : 0x5140;
    if (type == F16) return permute(0, look_up(f16_table(h), h, j) | signs(h, j), interleave);
    // With the exponent's high bits clear, a bf16's low byte counts steps of 2^-133. One look-up then gives the
    // magnitudes times 2^-128, and a multiplication, which another unit does, the rest.
    const u32 tiny = permute(look_up(make_uint2(0x30201000, 0xc0806040), h, j), signs(h, j), interleave);
    return multiply_pairs(BF16, tiny, FOLDED ? 0x79807980 + binades(h) * 0x00800080 : 0x7f007f00);
  }

  INLINE void narrow(u32 (&fragment)[4], int step) const {
    UNROLLED_FOR (int i = 0; i < 4; i++) {
      const int h = i % 2, j = 2 * step + i / 2;
      fragment[i] = look_up(e4m3_table(h), h, j) | signs(h, j);
    }
  }

  INLINE void wide(int type, u32 (&fragment)[4], int step) const {
    UNROLLED_FOR (int i = 0; i < 4; i++) {
      fragment[i] = pair(type, i % 2, step, i / 2);
      if (GROUP_SCALES) fragment[i] = multiply_pairs(BF16, fragment[i], 0x40004000);
      if (GROUP_SCALES) fragment[i] = times_e8m0(fragment[i], scales[i % 2]);
    }
  }
};

struct Packing {
  static constexpr u32 MAGNITUDES = 0x77777777;
  static constexpr int BINADES = 11;
  static constexpr float FACTOR = 0x1p-6f;

  static INLINE u32 nan_flags(u32) { return 0; }
  static INLINE float value(u32 code) { return __uint_as_float((code & 7) << 22 | (code & 8) << 28) * 0x1p126f; }
  static INLINE u32 encode(auto value) {
    u32 word = 0;
    UNROLLED_FOR (int i = 0; i < 8; i++) word |= e2m1_code(value(i)) << 4 * i;
    return word;
  }
  static INLINE u32 arrange(u32 word) {
    u32 moved = word & MAGNITUDES;
    UNROLLED_FOR (int i = 0; i < 8; i++) moved |= (word >> (4 * i + 3) & 1) << (i % 4 * 8 + (i < 4 ? 7 : 3));
    return moved;
  }
};
