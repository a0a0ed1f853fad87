// The 16x8x16 warp MMA of sm_80. Its accumulators are laid out as the first four of a warpgroup MMA.
#pragma once
#include "numbers.cuh"

#define MMA_16X8X16(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))

INLINE void mma(int type, float* d, const u32 (&a)[4], u32 b_low, u32 b_high) {
  if (type == BF16) MMA_16X8X16("bf16");
  else MMA_16X8X16("f16");
}

// Four 8x8 matrices of 16-bit values from shared memory. Lane 8i + r gives the address of row r of matrix i.
INLINE void load_matrices(u32* words, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}
