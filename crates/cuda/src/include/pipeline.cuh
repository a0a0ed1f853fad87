// Hopper's barriers, clusters and asynchronous copies: one named wrapper per PTX instruction.
// With BOUNDED_WAITS a barrier wait traps after about a second instead of hanging.
#pragma once
#include "prelude.cuh"

struct alignas(64) TensorMap {
  char opaque[128];
};

// A position in a ring of stages. Consumers wait on `phase`, producers on `phase ^ 1`.
struct Ring {
  u32 stage = 0, phase = 0;
  INLINE void next(u32 stages) {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
};

INLINE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}
template <int N>
INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}
template <int N>
INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}

INLINE void barrier_init(u32 at, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
}
INLINE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
INLINE void barrier_expect(u32 at, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
}
template <bool IN_CLUSTER = false>
INLINE void barrier_arrive_if(u32 at, u32 yes) {
  if (IN_CLUSTER)
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(at),
                 "r"(yes)
                 : "memory");
  else
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(at), "r"(yes)
                 : "memory");
}
#define TRY_WAIT "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
INLINE void barrier_wait(u32 at, u32 phase) {
#if BOUNDED_WAITS
  asm volatile("{.reg .pred p; .reg .u32 t0, t;" TRY_WAIT "@p bra DONE; mov.u32 t0, %%clock; AGAIN:" TRY_WAIT
               "@p bra DONE; mov.u32 t, %%clock; sub.u32 t, t, t0; setp.lt.u32 p, t, 0x70000000; @p bra AGAIN;"
               "trap; DONE:}" ::"r"(at),
               "r"(phase)
               : "memory");
#else
  asm volatile("{.reg .pred p; AGAIN:" TRY_WAIT "@!p bra AGAIN;}" ::"r"(at), "r"(phase) : "memory");
#endif
}
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
INLINE u32 in_rank(u32 at, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(at) : "r"(rank));
  return at;
}
// Stores four floats in another CTA's shared memory, counting their bytes on its barrier.
INLINE void send(u32 to, const float* v, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "r"(barrier)
      : "memory");
}
INLINE void send(u32 to, u32 word, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(to), "r"(word),
               "r"(barrier)
               : "memory");
}

// The neutral policy is evict_unchanged. evict_normal on lines that every CTA reads costs up to half again.
INLINE u64 l2_policy(bool evict_first) {
  u64 policy;
  if (evict_first) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(policy));
  return policy;
}

INLINE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
INLINE void prefetch_run(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}
INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

#define TMA_LOAD(rank) "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"
// With CTAS > 1 the box lands in each CTA of the mask `ranks`.
template <int CTAS = 1>
INLINE void load_box(u32 to, const TensorMap& map, int col, int row, u32 full, u64 policy, u16 ranks = 0) {
  if (CTAS == 1)
    asm volatile(TMA_LOAD("2d") ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to), "l"(&map), "r"(col),
                 "r"(row), "r"(full), "l"(policy)
                 : "memory");
  else
    asm volatile(TMA_LOAD("2d") ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to),
                 "l"(&map), "r"(col), "r"(row), "r"(full), "h"(ranks), "l"(policy)
                 : "memory");
}
INLINE void load_layer_box(u32 to, const TensorMap& map, int col, int row, int layer, u32 full, u64 policy) {
  asm volatile(TMA_LOAD("3d") ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to), "l"(&map), "r"(col),
               "r"(row), "r"(layer), "r"(full), "l"(policy)
               : "memory");
}
INLINE void prefetch_box(const TensorMap& map, int col, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(col), "r"(row) : "memory");
}
INLINE void store_box(const TensorMap& map, int col, int row, u32 from, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], [%3], %4;" ::"l"(&map),
      "r"(col), "r"(row), "r"(from), "l"(policy)
      : "memory");
}
INLINE void store_run(void* to, u32 from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
}
INLINE void stores_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int PENDING>
INLINE void stores_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

INLINE void load_run(u32 to, const void* from, u32 bytes, u32 full, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(full), "l"(policy)
      : "memory");
}
// The run lands in both CTAs of a cluster of two.
INLINE void load_run_in_pair(u32 to, const void* from, u32 bytes, u32 full, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4, %5;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(full), "h"(u16(3)), "l"(policy)
      : "memory");
}

INLINE void copy_f32(u32 to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}
INLINE void copy_f32_or_zero(u32 to, const float* from, bool live) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(live ? 4 : 0) : "memory");
}
INLINE void copy_16_bytes_if(u32 to, const void* from, u32 yes) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(to),
               "l"(from), "r"(yes)
               : "memory");
}
INLINE void copy_16_bytes_or_zeros(u32 to, const void* from, bool live) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(live ? 16 : 0) : "memory");
}
INLINE void copies_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
INLINE void older_copies_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
INLINE void arrive_after_copies(u32 at) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(at) : "memory");
}
INLINE void copies_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }
