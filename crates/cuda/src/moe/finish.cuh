// What a MoE GEMM's 256 math threads do with an item's sums. total[pass][4j + 2h + e] of lane 4g + q is row (pass, h) of
// panel.cuh for the tile's token 8j + 2q + e. Columns past the tile's rows hold anything, and are never stored.
//
// Macros   GELU, in place of the sigmoid forms.
#pragma once
#include "schedule.cuh"
#include "tokens.cuh"

constexpr int ACC = TOKENS / 2, MATH_THREADS = 256, MATH_BARRIER = 1;
using Totals = float[2][ACC];

// The intermediate crosses the warps through two buffers of up to 32 tokens. The pitch keeps the banks apart.
constexpr u32 ROUND = TOKENS < 32 ? TOKENS : 32, EXCHANGE_PITCH = 272, EXCHANGE_BYTES = ROUND * EXCHANGE_PITCH;
constexpr u32 FINISH_BYTES = STAGE == 1 ? 2 * EXCHANGE_BYTES + 16 : 0;

INLINE float activate(const Args& args, float gate, float up) {
  gate = min_or_nan(gate, args.limit), up = max_or_nan(min_or_nan(up, args.limit), -args.limit);
  if (GELU) return 0.5f * gate * (1 + erff(gate * 0.70710678f)) * up;
  return __fdividef(gate, 1 + __expf(-args.alpha * gate)) * (up + args.up_offset);
}

// Owns FINISH_BYTES of shared memory at AT.
template <u32 AT>
class Finisher {
  u32 buffer = 0;

  // Leaves this CTA's part in memory. The last to arrive adds all parts in their order, and gets true.
  INLINE bool add_parts(const Args& args, const Item& item, Totals& total) {
    auto place = [&](u32 part, int j, int pass) { return args.partials + ((part * (ACC / 4) + j) * 2 + pass) * MATH_THREADS + threadIdx.x; };
    UNROLL for (int i = 0; i < ACC / 2; i++) {
      float* four = total[i % 2] + i / 2 * 4;
      if (i / 2 * 8 < item.tile.rows) __stcg(place(item.part_at, i / 2, i % 2), make_float4(four[0], four[1], four[2], four[3]));
      four[0] = four[1] = four[2] = four[3] = 0;
    }
    u32* arrived = shared_at<u32>(AT + 2 * EXCHANGE_BYTES);
    named_sync(MATH_BARRIER, MATH_THREADS);
    if (threadIdx.x == 0)
      asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(*arrived) : "l"(args.counters + item.first_at) : "memory");
    named_sync(MATH_BARRIER, MATH_THREADS);
    if (*arrived != item.parts - 1) return false;
    // Small tiles fetch several parts at once, as this latency is the tail of a call with few tokens.
    constexpr int BATCH = TOKENS <= 16 ? 32 / TOKENS : 1;
    ROLLED for (u32 first = 0; first < item.parts; first += BATCH) {
      UNROLL for (int i = 0; i < ACC / 2; i++) {
        float* four = total[i % 2] + i / 2 * 4;
        UNROLL for (int b = 0; b < BATCH; b++) {
          const bool live = first + b < item.parts && i / 2 * 8 < item.tile.rows;
          const float4 part = live ? __ldcg(place(item.first_at + first + b, i / 2, i % 2)) : float4{};
          four[0] += part.x, four[1] += part.y, four[2] += part.z, four[3] += part.w;
        }
      }
    }
    return true;
  }

  // Activates, rounds to the operator's type as the reference does, and quantises: an item is one block of each row.
  INLINE void store_intermediate(const Args& args, const Item& item, const Totals& total, float4 factor, float4 bias) {
    const u32 q = threadIdx.x % 4, rows = item.tile.rows;
    UNROLL for (u32 first = 0; first < TOKENS; first += ROUND) {
      if (first >= rows) break;
      const u32 exchange = AT + buffer * EXCHANGE_BYTES;
      buffer ^= 1;
      UNROLL for (u32 c = first / 4; c < min(first + ROUND, TOKENS) / 4; c++) {
        const u32 token = c / 2 * 8 + 2 * q + c % 2, i = c / 2 * 4 + c % 2;
        const float weight = args.weight_of_row ? args.weight_of_row[item.tile.first_row + min(token, rows - 1)] : 1.f;
        const float low = activate(args, fmaf(total[0][i] * factor.x, weight, bias.x), fmaf(total[1][i] * factor.z, weight, bias.z));
        const float high = activate(args, fmaf(total[0][i + 2] * factor.y, weight, bias.y), fmaf(total[1][i + 2] * factor.w, weight, bias.w));
        shared_at<u32>(exchange + (token - first) * EXCHANGE_PITCH)[threadIdx.x / 4] = pack_pair(DTYPE, low, high);
      }
      named_sync(MATH_BARRIER, MATH_THREADS);
      if (threadIdx.x / 32 * 4 >= min(ROUND, rows - first)) continue;
      const u32 token = first + threadIdx.x / 8, run = (item.tile.first_row + token) * args.row_tiles + item.row_tile;
      Values v;
      load_values<DTYPE>(v, shared_at<u8>(exchange + threadIdx.x / 8 * EXCHANGE_PITCH), 0, 128, true);
      store_block(v, token < rows, args.out + u64(run) * BLOCK_BYTES, args.out_scales + run);
    }
  }

  // A lane's four rows are neighbours, so a warp writes 64 bytes of each token with no transpose.
  INLINE void store_results(const Args& args, const Item& item, const Totals& total, float4 factor, float4 bias) {
    const u32 first = threadIdx.x % 4 * 2, pitch = args.row_tiles * 64;
    uint2* to = reinterpret_cast<uint2*>(args.out) + u64(item.tile.first_row + first) * pitch + item.row_tile * 64 + threadIdx.x / 4;
    UNROLL for (int c = 0; c < ACC / 2; c++) {
      const int token = c / 2 * 8 + c % 2, i = c / 2 * 4 + c % 2;
      if (token % 16 == 0 && token >= item.tile.rows) break;
      const u32 low = pack_pair(DTYPE, fmaf(total[0][i], factor.x, bias.x), fmaf(total[0][i + 2], factor.y, bias.y));
      const u32 high = pack_pair(DTYPE, fmaf(total[1][i], factor.z, bias.z), fmaf(total[1][i + 2], factor.w, bias.w));
      if (first + token < item.tile.rows) to[token * pitch] = make_uint2(low, high);
    }
  }

 public:
  // `factor` is the lane's four row factors.
  INLINE void finish(const Args& args, const Item& item, Totals& total, float4 factor) {
    if (STAGE == 1 && item.parts > 1 && !add_parts(args, item, total)) return;
    const float4 bias = args.bias ? reinterpret_cast<const float4*>(args.bias)[item.slab(args) * 64 + threadIdx.x / 4] : float4{};
    if constexpr (STAGE == 1) store_intermediate(args, item, total, factor, bias);
    else store_results(args, item, total, factor, bias);
  }
};
