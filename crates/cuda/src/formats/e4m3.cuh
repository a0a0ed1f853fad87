// The decoder of e4m3 codes, for FP8 and MXFP8 experts. Every decoder defines the names that this one does, but
// only those for E8M0 scales need all of `Packing`.
// Folding divides a row's codes by its factor, so they then need no scales.
#pragma once
#include "panel.cuh"

// How many times too small the decoded weights are in a 16-bit type.
constexpr float shortfall(int) { return 1; }

// A lane's 32 weights from each of the two rows of a pass.
struct Codes {
  const Share& share;
  u32 words[2][WORDS];
  u32 scales[2];  // each row's E8M0 byte

  INLINE void load(const u8* panel, u32 pass) {
    const u8* first_scale = panel + share.scales_at + (Row{0, 0, pass, 0}.scales_at() - CODE_BYTES);
    UNROLLED_FOR (u32 h = 0; h < 2; h++) {
      const u8* row = panel + Row{0, 0, pass, h}.chunk_at(0);
      spread(words[h], *reinterpret_cast<const uint4*>(row + share.codes_at));
      spread(words[h] + 4, *reinterpret_cast<const uint4*>(row + (share.codes_at ^ 16)));
      if (GROUP_SCALES) scales[h] = first_scale[4 * h];
    }
  }

  // The e4m3 A fragment of k32 step 0 to 3. NATIVE codes need none: those MMAs read them from shared memory.
  INLINE void narrow(u32 (&)[4], int) const { __trap(); }

  // The A fragment of k16 step 0 to 7, in a 16-bit type.
  INLINE void wide(int type, u32 (&fragment)[4], int step) const {
    UNROLLED_FOR (int i = 0; i < 4; i++) {
      fragment[i] = widen_e4m3(type, words[i % 2][step], i / 2);
      if (GROUP_SCALES) fragment[i] = times_e8m0(fragment[i], scales[i % 2]);
    }
  }
};

// What packing needs to know of the codes.
struct Packing {
  static constexpr u32 MAGNITUDES = 0x7f7f7f7f;  // the bits of a word that are not signs
  static constexpr int BINADES = 0;              // how far below its row's largest scale a folded group may stay
  static constexpr float FACTOR = 1;             // what a folded row's factor is, relative to that scale

  // The top bit of each byte says whether it holds a NaN.
  static INLINE u32 nan_flags(u32 word) { return (word & MAGNITUDES) + 0x01010101; }
  // The value of the code in the low bits.
  static INLINE float value(u32 code) { return __uint_as_float((code & 127) << 20 | (code & 128) << 24) * 0x1p120f; }
  // The word of codes that are nearest to value(0), value(1) and so on.
  static INLINE u32 encode(auto value) { return e4m3_codes({value(0), value(1), value(2), value(3)}); }
  // A word of a checkpoint as a panel holds it.
  static INLINE u32 arrange(u32 word) { return word; }
};
