// Keeps the tensor cores busy on random codes and does nothing else, to measure their ceiling.
// Each turn of each of a CTA's two warpgroups is a 64x128x128 product.
#if __CUDA_ARCH__ == 900
#include "pipeline.cuh"
#include "wgmma.cuh"
#endif
#include "mma.cuh"

struct Args {
  const uint4* codes;  // 32 KiB
  float* sink;
  u64 turns;
};

extern "C" __global__ void __launch_bounds__(256, 1) kernel(const __grid_constant__ Args args) {
  wait_for_previous_grid();
  float total[64] = {};
#if __CUDA_ARCH__ == 900
  for (u32 i = threadIdx.x; i < 2048; i += 256) shared_at<uint4>(0)[i] = args.codes[i];
  fence_async_proxy();
  __syncthreads();
  const u32 b = descriptor_address(shared_base()), a = b + 1024 + warp_id() / 4 * 512;
  for (u64 turn = 0; turn < args.turns; turn += 4) {
    pin<64>(total);
    wgmma_fence();
    UNROLLED_FOR (int k = 0; k < 16; k++) Wgmma<128>::e4m3(total, descriptor(a, k % 4), descriptor(b, k % 4), k);
    wgmma_commit();
    wgmma_wait(0);
    pin<64>(total);
  }
#else
  u32 a[4];
  spread(a, args.codes[threadIdx.x]);
  UNROLLED_FOR (int i = 0; i < 4; i++) a[i] = widen_e4m3_small(a[i], 0);
  for (u64 turn = 0; turn < args.turns; turn++) {
    UNROLLED_FOR (int i = 0; i < 128; i++) mma(F16, total + i % 16 * 4, a, a[i % 4], a[i / 4 % 4]);
  }
#endif
  float sum = 0;
  UNROLLED_FOR (int i = 0; i < 64; i++) sum += total[i];
  args.sink[blockIdx.x * 256 + threadIdx.x] = sum;
}
