// The decoder of 16-bit weights, which only fetches them. e4m3.cuh says what each name is for. Warpgroup MMAs need
// none of it: they read such weights from shared memory.
#pragma once
#include "panel.cuh"

constexpr float shortfall(int) { return 1; }

struct Codes {
  const Share& share;
  u32 words[2][WORDS];

  INLINE void load(const u8* panel, u32 pass) {
    UNROLLED_FOR (u32 i = 0; i < 8; i++) {
      const u8* row = panel + Row{0, 0, pass, i / 4}.chunk_at(0);
      spread(words[i / 4] + i % 4 * 4, *reinterpret_cast<const uint4*>(row + (share.codes_at ^ i % 4 * 16)));
    }
  }

  INLINE void narrow(u32 (&)[4], int) const { __trap(); }

  INLINE void wide(int, u32 (&fragment)[4], int step) const {
    UNROLLED_FOR (int i = 0; i < 4; i++) fragment[i] = words[i % 2][2 * step + i / 2];
  }
};

struct Packing {
  static INLINE u32 nan_flags(u32) { return 0; }
  static INLINE u32 arrange(u32 word) { return word; }
};
