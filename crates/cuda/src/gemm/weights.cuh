// Loading a GEMM's weights by TMA. A box is some K blocks of some rows, and lands as [block][row / 8][1,024 bytes].
// Row-major weights are viewed as (128 bytes, row, block) and swizzled. With SHUFFLED they are AITER's
// [n / 16][k / 16][16 rows][16 bytes], viewed as (8 rows x 16 bytes, 8 columns, 2 halves, n / 16, block), which lands
// as unswizzled core matrices.
#pragma once
#include "pipeline.cuh"
#include "wgmma.cuh"

#if SHUFFLED
#define WEIGHT_RANK "5d"
#define WEIGHT_BOX(row, block) "{0, 0, 0, " row ", " block "}"
#else
#define WEIGHT_RANK "3d"
#define WEIGHT_BOX(row, block) "{0, " row ", " block "}"
#endif

template <int CTAS = 1>
INLINE void load_weight_box(u32 to, const TensorMap& map, u32 row, u32 block, u32 full, u64 policy, u16 ranks = 0) {
  if (SHUFFLED) row /= 16;
  if (CTAS == 1)
    asm volatile(TMA_LOAD(WEIGHT_RANK) ".L2::cache_hint [%0], [%1, " WEIGHT_BOX("%2", "%3") "], [%4], %5;" ::"r"(to),
                 "l"(&map), "r"(row), "r"(block), "r"(full), "l"(policy)
                 : "memory");
  else
    asm volatile(TMA_LOAD(WEIGHT_RANK) ".multicast::cluster.L2::cache_hint [%0], [%1, " WEIGHT_BOX(
                     "%2", "%3") "], [%4], %5, %6;" ::"r"(to),
                 "l"(&map), "r"(row), "r"(block), "r"(full), "h"(ranks), "l"(policy)
                 : "memory");
}

INLINE void prefetch_weight_box(const TensorMap& map, u32 row, u32 block) {
  asm volatile("cp.async.bulk.prefetch.tensor." WEIGHT_RANK ".L2.global [%0, " WEIGHT_BOX("%1", "%2") "];" ::"l"(&map),
               "r"(SHUFFLED ? row / 16 : row), "r"(block)
               : "memory");
}

INLINE u64 weight_descriptor(u32 address, int step) { return descriptor<!SHUFFLED>(address, step); }
