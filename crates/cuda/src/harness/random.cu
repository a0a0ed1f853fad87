// Fills memory with test data. Each 4-byte word is a function of the seed and its position alone.
#include "numbers.cuh"

struct Args {
  u8* to;
  u64 bytes, seed;
  u32 kind, dtype;      // a Distribution, and for NORMAL a Dtype
  float first, second;  // the deviation, or the two bounds
};

// The finaliser of SplitMix64.
INLINE u64 mix(u64 bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}
INLINE float unit(u32 bits) { return ((bits >> 9) + 0.5f) * 0x1p-23f; }
INLINE float2 normal_pair(u64 bits, float deviation) {
  const float radius = deviation * sqrtf(fmaxf(-2 * __logf(unit(bits)), 0)), angle = 6.2831853f * unit(bits >> 32);
  return make_float2(radius * __cosf(angle), radius * __sinf(angle));
}

INLINE u32 word_of(const Args& args, u64 bits) {
  if (args.kind == UNIFORM) return __float_as_uint(args.first + (args.second - args.first) * unit(bits));
  if (args.kind == BYTES) {
    u32 word = 0;
    const u32 low = args.first, span = args.second - args.first + 1;
    UNROLLED_FOR (int i = 0; i < 4; i++) word |= (low + (u32(bits >> 16 * i & 0xffff) * span >> 16)) << 8 * i;
    return word;
  }
  const float2 a = normal_pair(bits, args.first);
  if (args.kind == NORMAL) return args.dtype == F32 ? __float_as_uint(a.x) : pack_pair(args.dtype, a.x, a.y);
  const float2 b = normal_pair(mix(bits), args.first);
  return e4m3_codes({a.x, a.y, b.x, b.y});
}

extern "C" __global__ void __launch_bounds__(256) kernel(const __grid_constant__ Args args) {
  wait_for_previous_grid();
  const u64 start = mix(args.seed + 0x9e3779b97f4a7c15);
  for (u64 at = (blockIdx.x * 256ull + threadIdx.x) * 4; at < args.bytes; at += gridDim.x * 1024ull) {
    const u32 word = word_of(args, mix(start + at / 4 * 0x9e3779b97f4a7c15));
    if (at + 4 <= args.bytes && u64(args.to) % 4 == 0) *reinterpret_cast<u32*>(args.to + at) = word;
    else
      for (u64 i = at; i < min(at + 4, args.bytes); i++) args.to[i] = word >> 8 * (i - at);
  }
}
