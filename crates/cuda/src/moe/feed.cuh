// The frame of a MoE GEMM on Hopper: persistent CTAs, whose last four warps feed the first eight.
// The kernel that includes this supplies `multiply`.
//
// Macros   Those of the headers; ROW_SCALES, for tokens with one scale per row (see rescale.cu); STAGING_BYTES, shared
//          memory for results on their way out; CTAS_PER_SM, 1 or 2.
// Warps    0-7 multiply and finish. 8 takes items and loads their weights. In the first GEMM, 9 and 10 gather their
//          tokens, and 11 passes their arrival on, through the fence that ordinary copies need before wgmma reads
//          them. In the second, 9 loads the intermediate by bulk copies.
// Sync     posted[slot]: warp 8 tells all others that a slot holds the next item (see schedule.cuh).
//          landed[s]: the gathering warps tell warp 11 that a stage's tokens have arrived.
//          full[s] and empty[s]: the loaders tell the math warps that a stage is ready, and are told that it is free.
//          mailed[slot]: in a cluster of two, rank 0 tells rank 1 which ticket it has drawn.
//          A slot needs no barrier to say that it is free, since there are two more slots than stages.
// PDL      The first GEMM waits before anything, and only then admits the second. So the second finds the sort
//          complete, and fills its ring with weights before its own wait.
#pragma once
#include "early_sum.cuh"
#include "gather.cuh"

// Rank 0 draws a cluster's tickets, and mails them to rank 1.
INLINE void share_ticket(u32& ticket, Ring& mail) {
  const u32 box = shared_base() + MAIL_AT + 4 * mail.stage, mailed = shared_base() + MAILED_AT + 8 * mail.stage;
  if (blockIdx.x % RANKS == 0) {
    send(in_rank(box, 1), ticket, in_rank(mailed, 1));
  } else {
    barrier_expect(mailed, 4), barrier_wait(mailed, mail.phase);
    ticket = *shared_address<volatile u32>(box);
  }
  mail.next(SLOTS);
}

INLINE void load_weights(const Args& args) {
  constexpr u32 TICKET_LEAD = 3;  // stages before an item's end, which hide the ticket's round trip
  const u32 base = shared_base(), rank = blockIdx.x % RANKS;
  Schedule schedule(args);
  Ring ring, mail;
  for (Ring slots;; slots.next(SLOTS)) {
    const u32 slot = base + SLOTS_AT + slots.stage * SLOT_BYTES;
    Item item = {};
    const bool more = schedule.next(item);
    *shared_address<Item>(slot) = item;
    barrier_arrive_if(base + POSTED_AT + 8 * slots.stage, true);
    if (!more) break;
    // Weights that no other item reads need not stay in L2.
    const u64 policy = l2_policy(item.tile.tiles() <= RANKS);
    const u64 slab = item.slab(args), first = slab * args.blocks + item.first_block;
    const u32 steps = item.blocks * STAGES_PER_BLOCK;
    ROLLED_FOR (u32 step = 0; step < steps; step++, ring.next(STAGES)) {
      const u32 full = base + FULL_AT + 8 * ring.stage, scales = base + SCALES_AT + ring.stage * SCALE_BYTES;
      barrier_wait(base + EMPTY_AT + 8 * ring.stage, ring.phase ^ 1);
      barrier_expect(full, WEIGHT_BYTES + (BLOCK_SCALES ? 16 : step == 0 ? 1024 : 0));
      const u32 to = base + PANELS_AT + ring.stage * WEIGHT_BYTES, half = rank * (WEIGHT_BYTES / 2);
      const u8* from = args.panels + (first * STAGES_PER_BLOCK + step) * WEIGHT_BYTES;
      if (item.shares_weights()) load_run_in_pair(to + half, from + half, WEIGHT_BYTES / 2, full, policy);
      else load_run(to, from, WEIGHT_BYTES, full, policy);
      if (BLOCK_SCALES)
        load_run(scales + TOKEN_SCALE_BYTES, args.factors + (first + step) * 4, 16, full, l2_policy(false));
      else if (step == 0) load_run(slot + FACTORS_AT, args.factors + slab * 256, 1024, full, policy);
      if (schedule.wants_ticket() && rank == 0 && step + TICKET_LEAD == max(steps, TICKET_LEAD))
        schedule.next_ticket() = atomicAdd(args.tickets, 1);
    }
    if (RANKS > 1 && schedule.wants_ticket()) share_ticket(schedule.next_ticket(), mail);
  }
  // This CTA must outlive its peer's last arrivals.
  if (RANKS > 1)
    ROLLED_FOR (int s = 0; s < STAGES; s++, ring.next(STAGES))
      barrier_wait(base + EMPTY_AT + 8 * ring.stage, ring.phase ^ 1);
}

// Keeps memory busy between the GEMMs. The panels are spread evenly over the tiles and over each expert, so that it
// stays busy while the second catches up.
INLINE void fetch_for_next_gemm(const Args& args) {
  const u32 index = lane_id() * gridDim.x + blockIdx.x, tiles = load_fresh(args.tile_count);
  const u32 fetches = min(u64(args.fetches), u64(tiles) * args.next_expert_panels);
  if (index >= fetches) return;
  const u64 first = u64(load_fresh(args.tiles + index % tiles).expert) * args.next_expert_panels;
  prefetch_run(args.next_panels + (first + index * args.next_expert_panels / fetches) * PANEL_BYTES, PANEL_BYTES);
}

INLINE void multiply(const Args& args, u32 warp);

// Narrow MMAs leave registers free, so that the launches on either side can wait on the same SM.
constexpr bool NARROW = TERMS * TOKENS <= 32;
// Otherwise, and for two CTAs unless their warp MMAs need few, the loaders give some of theirs to the math warps.
constexpr bool TRADES = CTAS_PER_SM == 2 ? !WIDE || TOKENS > 8 : BIG;
constexpr int LOADER_REGISTERS = BIG ? 40 : 32, MATH_REGISTERS = BIG ? 232 : 104;
extern "C" __global__ void __launch_bounds__(NARROW && !TRADES ? 512 : 384, CTAS_PER_SM)
    kernel(const __grid_constant__ Args args) {
  const u32 warp = warp_id(), at = shared_base() + 8 * threadIdx.x;
  if (threadIdx.x < STAGES)
    barrier_init(at + FULL_AT, STAGE == 1 ? 2 : 34), barrier_init(at + EMPTY_AT, 8 * RANKS),
        barrier_init(at + LANDED_AT, 64);
  if (threadIdx.x < SLOTS) barrier_init(at + POSTED_AT, 1), barrier_init(at + MAILED_AT, 1), fence_barrier_init();
#if SUMMED_TOPK
  if (const u32 ctas = summing_ctas(args); blockIdx.x < ctas) Summer<SUMMED_TOPK>(args, warp, ctas).run();
#endif
  __syncthreads();
  if (RANKS > 1) cluster_arrive(), cluster_wait();

  if (warp >= 8) {
    if (TRADES) shrink_registers<LOADER_REGISTERS>();
    if (STAGE == 1 || warp > 8) wait_for_previous_grid(), admit_next_grid();
    if (warp == 8) {
      if (elect_one()) load_weights(args);
      __syncwarp();
      if (STAGE == 1 && args.fetches) fetch_for_next_gemm(args);
    } else if constexpr (STAGE == 1) {
      warp == 11 ? relay_tokens() : gather_tokens(args, warp - 9);
    } else if (warp == 9) {
      load_intermediate(args);
    }
  } else {
    if (TRADES) grow_registers<MATH_REGISTERS>();
    wait_for_previous_grid();
    multiply(args, warp);
  }
}
