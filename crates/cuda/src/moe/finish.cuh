// What a MoE GEMM's 256 math threads do with an item's sums: add its parts, activate, requantise and store.
//
// Macros   Those of totals.cuh.
//          DOWEIGHT, to apply routing weights: in stage 1 before the bias, and in stage 2 after it.
//          IN_PLACE, for a second GEMM whose `out` is a masked call's output, in whole rows.
#pragma once
#include "rows.cuh"
#include "schedule.cuh"
#include "tokens.cuh"
#include "totals.cuh"

// The intermediate crosses the warps through two buffers of up to 32 tokens. The pitch keeps the banks apart.
constexpr u32 ROUND = TOKENS < 32 ? TOKENS : 32, EXCHANGE_PITCH = 272, EXCHANGE_BYTES = ROUND * EXCHANGE_PITCH;
constexpr u32 ARRIVED_AT = STAGE == 1 ? 2 * EXCHANGE_BYTES : 0, FINISH_BYTES = SPLITS_K ? ARRIVED_AT + 16 : 0;

// Leaves this CTA's part in memory. The last to arrive adds all parts in their order, and gets true.
// `rows` bounds the accumulators in use, four to every 8.
INLINE bool add_parts(const Args& args, const Item& item, Totals& total, u32 rows, u32 finish_at) {
  const u32 parts = uniform(item.parts);
  auto place = [&](u32 part) { return args.partials + (part * (ACC / 2 * MATH_THREADS) + threadIdx.x); };
  float4* own = place(item.part_at);
  UNROLLED_FOR (int i = 0; i < ACC / 2; i++) {
    if (i % 8 == 0 && i * 4 >= rows) break;
    const float* four = total[i % 2] + i / 2 * 4;
    __stcg(own + i * MATH_THREADS, make_float4(four[0], four[1], four[2], four[3]));
  }
  u32* arrived = shared_at<u32>(finish_at + ARRIVED_AT);
  named_sync(MATH_BARRIER, MATH_THREADS);
  if (threadIdx.x == 0)
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
                 : "=r"(*arrived)
                 : "l"(args.counters + item.first_at)
                 : "memory");
  named_sync(MATH_BARRIER, MATH_THREADS);
  if (uniform(*arrived) != parts - 1) return false;
  if (threadIdx.x == 0) args.counters[item.first_at] = 0;  // for the call's next GEMM
  // Eight loads are in flight at a time, from several parts if tiles are small: this is the tail of a short call.
  constexpr int LOADS = ROUND / 4, BATCH = 8 / LOADS;
  UNROLLED_FOR (int start = 0; start < ACC / 2; start += LOADS) {
    if (start * 4 >= rows) break;
    float4 sums[LOADS] = {};
    ROLLED_FOR (u32 first = 0; first < parts; first += BATCH) {
      const float4* from = place(item.first_at + first) + start * MATH_THREADS;
      UNROLLED_FOR (int i = 0; i < BATCH * LOADS; i++) {
        const float4 part =
            first + i / LOADS < parts && start + i % LOADS < ACC / 2 ? __ldcg(from + i * MATH_THREADS) : float4{};
        float4& sum = sums[i % LOADS];
        sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
      }
    }
    UNROLLED_FOR (int i = 0; i < min(LOADS, ACC / 2 - start); i++) {
      float* four = total[i % 2] + (start + i) / 2 * 4;
      four[0] = sums[i].x, four[1] = sums[i].y, four[2] = sums[i].z, four[3] = sums[i].w;
    }
  }
  return true;
}

// Applies a routing weight, if this kernel is to apply them at the point that belongs to `stage`.
INLINE float4 weighted(int stage, float4 sums, float weight) {
  return DOWEIGHT && STAGE == stage ? times(sums, weight) : sums;
}
INLINE float routing_weight(const Args& args, const Item& item, u32 token) {
  return DOWEIGHT ? args.weight_of_row[item.tile.first_row + min(token, item.tile.rows - 1)] : 1.f;
}
// Quantises one token's block of the intermediate from shared memory. Eight lanes share it, and the whole warp calls.
INLINE void requantize(const Args& args, const Item& item, u32 token, u32 from) {
  const u32 row = item.tile.first_row + token, pitch = args.plane_rows * 128;
  const Place to{args.out + (item.row_tile * BLOCK_PLANES * pitch + row * 128), pitch, swizzle_of(token)};
  Values v;
  load_values<DTYPE>(v, shared_at<u8>(from), 0, 128, true);
  store_block(v, token < item.tile.rows, to, args.out_scales + (row * args.row_tiles + item.row_tile));
  __syncwarp();
}
// Four neighbouring results of the second GEMM, in the operator's type.
INLINE uint2 round_results(float4 sums) {
  return make_uint2(pack_pair(DTYPE, sums.x, sums.y), pack_pair(DTYPE, sums.z, sums.w));
}
INLINE u8* results_plane(const Args& args, const Item& item) {
  return args.out + u64(item.row_tile * args.plane_rows) * RESULT_BYTES;
}
INLINE u8* in_output(const Args& args, const Item& item, u32 row) {
  return args.out + (u64(row) * args.expert_tiles + item.row_tile) * RESULT_BYTES;
}
// The biases of the rows (w, g), where `index` is 8w + g.
INLINE float4 biases(const Args& args, const Item& item, u32 index) {
  return args.bias ? reinterpret_cast<const float4*>(args.bias)[item.slab(args) * 64 + index] : float4{};
}

// Finishes sums whose columns are tokens. Columns past the tile's rows hold anything, and are never stored. Owns
// FINISH_BYTES of shared memory at AT.
template <u32 AT>
class Finisher {
  u32 buffer = 0;

  // Activates, rounds to the operator's type as the reference does, and quantises: an item is one block of each row.
  INLINE void store_intermediate(const Args& args, const Item& item, u32 warp, const Totals& total, float4 factor,
                                 float4 bias) {
    const u32 q = threadIdx.x % 4, rows = uniform(item.tile.rows);
    u32 pairs[ACC / 2] = {};
    UNROLLED_FOR (int c = 0; c < ACC / 2; c++) {
      if (c % 4 == 0 && 4 * c >= rows) break;
      const float weight = routing_weight(args, item, c / 2 * 8 + 2 * q + c % 2);
      pairs[c] = activate_pair(args, affine(weighted(1, four_rows(total, c), weight), factor, bias));
    }
    ROLLED_FOR (u32 first = 0; first < rows; first += ROUND) {
      const u32 exchange = AT + buffer * EXCHANGE_BYTES;
      buffer ^= 1;
      UNROLLED_FOR (int c = 0; c < ROUND / 4; c++)
        shared_at<u32>(exchange + (c / 2 * 8 + 2 * q + c % 2) * EXCHANGE_PITCH)[threadIdx.x / 4] = pairs[c];
      UNROLLED_FOR (int c = ROUND / 4; c < ACC / 2; c++) pairs[c - ROUND / 4] = pairs[c];
      named_sync(MATH_BARRIER, MATH_THREADS);
      if (warp * 4 < min(ROUND, rows - first))
        requantize(args, item, first + threadIdx.x / 8, exchange + threadIdx.x / 8 * EXCHANGE_PITCH);
    }
  }

  // A lane's four rows are neighbours, so a warp writes 64 bytes of each token with no transpose.
  INLINE void store_results(const Args& args, const Item& item, const Totals& total, float4 factor, float4 bias) {
    const u32 first = threadIdx.x % 4 * 2, rows = uniform(item.tile.rows);
    u8* to[2];
    const u32 pitch = IN_PLACE ? args.expert_tiles * RESULT_BYTES : RESULT_BYTES;
    UNROLLED_FOR (int e = 0; e < 2; e++) {
      const u32 row = item.tile.first_row + first + e, byte = threadIdx.x / 4 * 8;
      to[e] = IN_PLACE ? in_output(args, item, row) + byte : results_plane(args, item) + result_at(row, byte);
    }
    UNROLLED_FOR (int c = 0; c < ACC / 2; c++) {
      const int token = c / 2 * 8 + c % 2;
      if (token % 16 == 0 && token >= rows) break;
      const float weight = routing_weight(args, item, first + token);
      store_if(int(rows - first) > token, to[c % 2] + c / 2 * 8 * pitch,
               round_results(weighted(2, affine(four_rows(total, c), factor, bias), weight)));
    }
  }

 public:
  // `factor` is the lane's four row factors.
  INLINE void finish(const Args& args, const Item& item, u32 warp, Totals& total, float4 factor) {
    if (SPLITS_K && uniform(item.parts) > 1 && !add_parts(args, item, total, uniform(item.tile.rows), AT)) return;
    const float4 bias = biases(args, item, threadIdx.x / 4);
    make_up_shortfall(total);
    if constexpr (STAGE == 1) store_intermediate(args, item, warp, total, factor, bias);
    else store_results(args, item, total, factor, bias);
  }
};
