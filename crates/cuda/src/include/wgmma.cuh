// Warpgroup MMAs. Accumulator 4j + i of lane 4g + q in warp w is row 16w + g + 8(i / 2), column 8j + 2q + i % 2.
// A loop's body must end with no MMA in flight, or ptxas serialises them all.
#pragma once
#include "prelude.cuh"
// Written by the host: Wgmma<N>::e4m3, ::bf16 and ::f16, each (d, a, b, add), with `a` a descriptor or four registers.
#include "wgmma_widths.cuh"

// A descriptor's low word. In a cluster, a shared address carries the CTA's rank above the 18 bits that it holds.
INLINE u32 descriptor_address(u32 at) { return at % 0x40000 / 16; }

// Describes 32-byte column `step` of a tile whose groups of 8 rows take 1,024 bytes. Within a group the rows are either
// 128 bytes with the 128-byte swizzle, or eight 8x16-byte core matrices.
// Volatile on purpose: otherwise an unrolled body's descriptors are hoisted out of the loop, and the kernel spills.
template <bool SWIZZLED = true>
INLINE u64 descriptor(u32 address, int step) {
  u64 bits;
  asm volatile("{.reg .b32 t; add.u32 t, %1, %2; mov.b64 %0, {t, %3};}"
               : "=l"(bits)
               : "r"(address), "r"(SWIZZLED ? 2 * step : 0x80000 + 16 * step), "n"(SWIZZLED ? 0x40000040 : 0x40));
  return bits;
}

// Keeps the compiler from moving uses of accumulators across a fence or a wait.
template <int COUNT>
INLINE void pin(float* d) {
  UNROLLED_FOR (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(d[i])::"memory");
}
// A barrier's arrival can overtake loads from shared memory that another CTA's traffic holds up, and a bulk copy then
// overwrites what they have yet to read. So a warp must use all that it loads of such a copy before it frees the stage.
// This keeps the work that gives these sums, and so its loads, ahead of what follows.
template <int COUNT>
INLINE void finish_reads(auto*... sums) {
  (pin<COUNT>(sums), ...);
  scheduling_fence();
}
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// `pending` must be a constant once the caller's loops are unrolled.
INLINE void wgmma_wait(int pending) {
  if (pending == 0) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  if (pending == 1) asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
  if (pending == 2) asm volatile("wgmma.wait_group.sync.aligned 2;" ::: "memory");
  if (pending == 3) asm volatile("wgmma.wait_group.sync.aligned 3;" ::: "memory");
}
