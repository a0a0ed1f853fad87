// Counts the elements whose exponent bits are all set. It reads as fast as memory allows, so it also measures that.
#include "prelude.cuh"

struct Args {
  const u8* from;
  u64* count;
  u64 bytes;
  u32 element_bytes, exponent_mask;
};

INLINE u32 count_in(const Args& args, u32 word) {
  const u32 mask = args.exponent_mask;
  return ((word & mask) == mask) + (args.element_bytes == 2 && (word >> 16 & mask) == mask);
}

extern "C" __global__ void __launch_bounds__(256) kernel(const __grid_constant__ Args args) {
  wait_for_previous_grid();
  const u64 whole = u64(args.from) % 16 ? 0 : args.bytes / 16384 * 16384, at = blockIdx.x * 16384ull;
  u32 count = 0;
  if (at < whole) {
    uint4 words[4];
    UNROLLED_FOR (int i = 0; i < 4; i++)
      words[i] = reinterpret_cast<const uint4*>(args.from + at)[256 * i + threadIdx.x];
    UNROLLED_FOR (int i = 0; i < 4; i++)
      count += count_in(args, words[i].x) + count_in(args, words[i].y) + count_in(args, words[i].z) +
               count_in(args, words[i].w);
  } else {
    const u32 size = args.element_bytes;
    for (u64 i = at + threadIdx.x * size; i + size <= min(at + 16384, args.bytes); i += 256 * size)
      count += count_in(args, size == 2 ? *reinterpret_cast<const u16*>(args.from + i)
                                        : *reinterpret_cast<const u32*>(args.from + i));
  }
  count = __reduce_add_sync(ALL_LANES, count);
  if (count && lane_id() == 0) atomicAdd(args.count, u64(count));
}
