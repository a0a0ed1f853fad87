// What every kernel needs and NVRTC, which has no headers, lacks. Shared-memory addresses are 32-bit throughout.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// The host writes this header from its own enums, and ends each kernel's text with a HOST_FIELD for each argument.
#include "enums.cuh"
#define HOST_FIELD(name, at, bytes)                                                   \
  static_assert(__INTADDR__(&((Args*)0)->name) == at && sizeof(Args{}.name) == bytes, \
                "the host lays out " #name " otherwise")

#define INLINE __device__ __forceinline__
#define UNROLLED_FOR _Pragma("unroll") for
#define ROLLED_FOR _Pragma("unroll 1") for

constexpr u32 ALL_LANES = ~0u;
// Compilers after 13.0 keep more values across a loop, and need hints of their own not to spill.
constexpr bool LATER_COMPILER = __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ > 1300;

extern __shared__ __align__(1024) char shared[];
INLINE u32 shared_base() { return __cvta_generic_to_shared(shared); }
template <class T>
INLINE T* shared_at(u32 offset) {
  return reinterpret_cast<T*>(shared + offset);
}

template <class T>
INLINE T* shared_address(u32 address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

INLINE u32 lane_id() { return threadIdx.x % 32; }
// The shuffle tells ptxas that a value is the same across the warp, and stops it from being worked out again in a loop.
// Descriptors stay in uniform registers only if every branch around them depends on such values alone.
INLINE u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }
INLINE u32 warp_id() { return uniform(threadIdx.x / 32); }
// The same cure for a value that differs between lanes.
INLINE u32 held(u32 value) { return __shfl_xor_sync(ALL_LANES, value, 0); }

// A point that ptxas moves no work across. The event only counts if a profiler asks for it.
// After a row of loads, it keeps them all in flight: ptxas would rather save registers, and wait for each in turn.
INLINE void scheduling_fence() { asm volatile("pmevent 0;" ::: "memory"); }

// Programmatic dependent launch. Every kernel waits before it ends, so waiting for one grid waits for all before it.
INLINE void wait_for_previous_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
INLINE void admit_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

INLINE void named_sync(u32 id, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
INLINE void named_arrive(u32 id, u32 threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// A store with no branch around it, so that the work for several of them can overlap.
INLINE void store_if(bool live, void* to, uint2 words) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2};}" ::"l"(to), "r"(words.x),
               "r"(words.y), "r"(int(live))
               : "memory");
}
INLINE void store_if(bool live, float4* to, float4 four) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.f32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
               "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w), "r"(int(live))
               : "memory");
}

INLINE void spread(auto* to, auto four) { to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w; }

INLINE u32 permute(u32 low, u32 high, u32 selectors) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}
