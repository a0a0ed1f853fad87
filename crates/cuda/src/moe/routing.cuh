// What the sort leaves for the GEMMs. A slot is one of a token's top-k; a row is a slot's place once sorted by expert.
#pragma once
#include "prelude.cuh"

// Up to TOKENS neighbouring rows of one expert.
struct alignas(16) Tile {
  u32 expert, first_row, rows;
  u32 pairing;  // byte 0: the expert's tiles, up to 3. Byte 1: this one's `Side`. The rest: the rows of its partner

  // An expert's tiles pair up in order, and an odd last one is left alone.
  enum Side { ALONE, FIRST, SECOND };
  static INLINE u32 pairing_of(u32 tiles, u32 side, u32 partner_rows) {
    return min(tiles, 3) | side << 8 | partner_rows << 16;
  }
  INLINE u32 tiles() const { return pairing & 0xff; }
  INLINE u32 side() const { return pairing >> 8 & 0xff; }
  INLINE Tile partner() const {
    const u32 its_rows = pairing >> 16;
    return {expert, side() == FIRST ? first_row + rows : first_row - its_rows, its_rows, pairing};
  }
};

// Reads past L1, which may hold the last call's lines when a kernel starts before its predecessor ends.
INLINE u32 load_fresh(const void* from) {
  u32 word;
  asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  return word;
}
INLINE u32 load_fresh_if(bool live, const u32* from) {
  u32 word = 0;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.cg.u32 %0, [%1];}"
               : "+r"(word)
               : "l"(from), "r"(int(live))
               : "memory");
  return word;
}
INLINE Tile load_fresh(const Tile* from) {
  Tile tile;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(tile.expert), "=r"(tile.first_row), "=r"(tile.rows), "=r"(tile.pairing)
               : "l"(from)
               : "memory");
  return tile;
}
