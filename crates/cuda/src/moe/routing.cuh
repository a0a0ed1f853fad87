// What the sort leaves for the GEMMs. A slot is one of a token's top-k; a row is a slot's place once sorted by expert.
#pragma once
#include "prelude.cuh"

// Up to TOKENS neighbouring rows of one expert.
struct alignas(16) Tile {
  u32 expert, first_row, rows;
  u32 only;  // the expert has no other tile, so its weights need not stay in L2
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
               : "=r"(tile.expert), "=r"(tile.first_row), "=r"(tile.rows), "=r"(tile.only)
               : "l"(from)
               : "memory");
  return tile;
}
