// Several large calls of one kind in one kernel. They have one header, and each has its own team of blocks.
//
// The calls whose buffers all ranks offer come first, and end with one barrier. The others pass through the inboxes
// after it, because a rank that leaves one of those for an abort must not find a peer at work on its buffers.
#pragma once

#include "large.cuh"

// A rank's offers follow its header, which releases them.
__device__ inline Packet* offer_slot(const Collective& c, u32 receiver, u32 sender, u32 call, u32 index) {
  return packet_slot(c, receiver, sender, call) + HEADER_PACKETS + 2 * index;
}

// For the first warp. Fills in the offers of this thread's rank, and a bit for each call that all ranks have offered.
__device__ inline bool exchange_offers(const FusedLarge& fused, u32 call, Offer* offers, u32& offered, Period* waiting) {
  const Collective& c = fused.collective;
  const u32 who = lane();
  const bool is_peer = who < c.ranks && who != c.rank;
  for (u32 index = 0; blockIdx.x == 0 && is_peer && index < fused.count; index++) {
    const Offer& offer = fused.offers[index * c.ranks + who];
    put(offer_slot(c, who, c.rank, call, index), offer.input, call);
    put(offer_slot(c, who, c.rank, call, index) + 1, offer.output, call);
  }
  Offer reachable = {};
  if (!__all_sync(WHOLE_WARP, exchange_headers(c, call, reachable, waiting))) return false;
  // The peer's thread has acquired its header for the whole warp.
  __syncwarp();
  u32 missing = 0;
  for (u32 item = who; item < fused.count * c.ranks; item += WARP) {
    const u32 index = item / c.ranks, rank = item % c.ranks;
    const Packet* packets = offer_slot(c, c.rank, rank, call, index);
    offers[item] = rank == c.rank ? fused.offers[item] : Offer{get(packets).data(), get(packets + 1).data()};
    missing |= u32(offers[item].input == UNREACHABLE) << index;
  }
  for (u32 distance = 1; distance < WARP; distance *= 2) missing |= __shfl_xor_sync(WHOLE_WARP, missing, distance);
  offered = ~missing;
  return true;
}

__device__ inline void become(Collective& c, const LargeCall& call) {
  c.input = call.input;
  c.output = call.output;
  c.bytes = call.bytes;
  if (c.input_stride) c.input_stride = call.bytes;
  if (c.output_stride) c.output_stride = call.bytes;
  c.share_bytes = call.share_bytes;
  c.chunk_bytes = call.chunk_bytes;
  c.chunks = call.chunks;
}

extern "C" __global__ void __launch_bounds__(WORK_THREADS, 1) rsrun_fused_large(const __grid_constant__ FusedLarge fused) {
  __shared__ Collective current;
  __shared__ Offer offers[MAX_FUSED_OFFERS];
  __shared__ Work work;
  __shared__ u32 taken, offered;
  __shared__ Stopwatch stopwatch;
  const Collective& c = fused.collective;
  if (threadIdx.x < sizeof(c) / 8) {
    reinterpret_cast<u64*>(&current)[threadIdx.x] = reinterpret_cast<const u64*>(&c)[threadIdx.x];
  }
  await_earlier_kernels();
  const bool plans = threadIdx.x < WARP, times = plans && is_on(c.control.trace) && blockIdx.x == (gridDim.x > 1);
  Barrier barrier = {c, c.control.state->barriers[blockIdx.x], times ? &stopwatch.waiting[lane()] : nullptr};
  u32 call;
  if (!enter(c, call)) return;
  const u64 arrived = now();
  if (times) {
    stopwatch.reset();
    note_bytes(c, stopwatch, part_of(c, c.rank).bytes, part_of(c, lane()).bytes, c.pattern == SHARES);
    if (lane() == 0) stopwatch.open(c.control.trace, arrived);
  }
  if (!__syncthreads_and(!plans || exchange_offers(fused, call, offers, offered, barrier.waiting))) {
    return withdraw_header(c, call);
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) tally(c.control.trace, now() - arrived);

#pragma unroll 1
  for (int direct = 1; direct >= 0; direct--) {
    bool has_worked = false;
    for (u32 index = 0; index < fused.count; index++) {
      const LargeCall& part = fused.calls[index];
      const Team team = {(blockIdx.x + gridDim.x - part.first_block) % gridDim.x, part.blocks};
      if ((offered >> index & 1) != direct || team.member >= team.size) continue;
      if (threadIdx.x == 0) become(current, part);
      __syncthreads();
      const int first = first_step(current), last = direct ? first : last_step(current);
      for (int step = first; step <= last; step++) {
        // A call's first step reuses the slots that the last one's has read.
        const bool waits = plans && !direct && has_worked;
        if (waits) barrier.arrive();
        if (plans) {
          direct ? plan_direct(current, work, lane() < c.ranks ? offers[index * c.ranks + lane()] : Offer{})
                 : plan_staged(current, team, work, step);
          taken = 0;
        }
        if (!__syncthreads_and(!waits || barrier.wait())) return;
        const u64 began = now();
        perform(work, c.arithmetic, direct ? team.member : 0, direct ? team.size : 1, &taken);
        __syncthreads();
        if (times && lane() == 0) stopwatch.sending.add(began, now());
        has_worked = true;
      }
    }
    if (plans && direct && has_worked) {
      barrier.arrive();
      barrier.wait_despite_abort();
    }
  }
  if (threadIdx.x == 0) c.control.state->barriers[blockIdx.x] = barrier.passed;
  if (!times) return;
  if (lane() == 0) stopwatch.receiving = stopwatch.sending;
  stopwatch.write(c.control.trace, reduces(c), true);
}
