// Several calls of any kinds and sizes in one kernel. They have one header. Each large call has a team of blocks, and
// each small one has some warps.
//
// The large calls whose buffers all ranks offer come first, and end with one barrier. The others pass through the
// inboxes after it, because a rank that leaves one of those for an abort must not find a peer at work on its buffers.
#pragma once

#include "large.cuh"
#include "small.cuh"

constexpr u32 WORK_WARPS = WORK_THREADS / WARP;
static_assert(MAX_FUSED <= WORK_THREADS);

// A rank's offers follow its header, which releases them.
__device__ inline Packet* offer_slot(const Collective& c, u32 receiver, u32 sender, u32 call, u32 index) {
  return packet_slot(c, receiver, sender, call) + HEADER_PACKETS + 2 * index;
}

__device__ inline const Offer& own_offer(const FusedGroup& group, u32 index, u32 rank) {
  return reinterpret_cast<const Offer*>(group.calls + group.count)[index * group.collective.ranks + rank];
}

// For the first warp.
__device__ inline bool exchange_offers(const FusedGroup& group, u32 call, Period* waiting) {
  const Collective& c = group.collective;
  const u32 who = lane();
  const bool is_peer = who < c.ranks && who != c.rank;
  for (u32 index = 0; blockIdx.x == 0 && is_peer && index < group.large_count; index++) {
    const Offer& offer = own_offer(group, index, who);
    put(offer_slot(c, who, c.rank, call, index), offer.input, call);
    put(offer_slot(c, who, c.rank, call, index) + 1, offer.output, call);
  }
  // Anything but UNREACHABLE has the header released and acquired.
  Offer any = {group.large_count ? 0 : UNREACHABLE};
  return exchange_headers(c, call, any, waiting);
}

__device__ inline Offer offer_of(const FusedGroup& group, u32 call, u32 index, u32 rank) {
  const Collective& c = group.collective;
  if (rank == c.rank) return own_offer(group, index, rank);
  const Packet* packets = offer_slot(c, c.rank, rank, call, index);
  return {get(packets).data(), get(packets + 1).data()};
}

__device__ inline void become(Collective& c, const GroupCall& call) {
  c.arithmetic = call.arithmetic;
  c.input = call.input;
  c.output = call.output;
  c.bytes = call.bytes;
  c.input_stride = call.has_input_stride ? call.bytes : 0;
  c.output_stride = call.has_output_stride ? call.bytes : 0;
  c.senders = call.senders;
  c.receivers = call.receivers;
  c.pattern = Pattern(call.pattern);
  c.scales = call.scales;
  c.chunk_bytes = call.chunk_bytes;
  c.chunks = call.chunks;
  c.share_bytes = call.share_bytes;
  c.shareless = call.shareless;
  c.is_two_shot = call.is_two_shot;
}

// For one warp, which has `own` to itself.
__device__ inline void become_together(Collective& own, const GroupCall& call) {
  __syncwarp();
  if (lane() == 0) become(own, call);
  __syncwarp();
}

// For one warp. It returns whether any call reduces.
__device__ inline bool note_group_bytes(const FusedGroup& group, Collective& own, Stopwatch& stopwatch) {
  bool any_reduces = false;
  stopwatch.sent[lane()] = stopwatch.received[lane()] = 0;
  for (u32 index = 0; index < group.count; index++) {
    become_together(own, group.calls[index]);
    const bool share = index < group.large_count ? own.pattern == SHARES : own.is_two_shot;
    stopwatch.sent[lane()] += bytes_between(own, own.rank, lane(), share);
    stopwatch.received[lane()] += bytes_between(own, lane(), own.rank, share);
    any_reduces |= reduces(own);
  }
  return any_reduces;
}

// For one warp. Neighbouring warps of a call are in different blocks.
__device__ inline bool run_small_calls(const FusedGroup& group, Collective& own, u32 call) {
  u64 words[MAX_RANKS];
  u32 found = group.large_count;
  for (u32 warp = threadIdx.x / WARP * gridDim.x + blockIdx.x; warp < group.warps; warp += WORK_WARPS * gridDim.x) {
    for (u32 step = MAX_FUSED / 2; step; step /= 2) {
      if (found + step < group.count && group.calls[found + step].first_warp <= warp) found += step;
    }
    const GroupCall& part = group.calls[found];
    become_together(own, part);
    const Item item = item_of(own, (warp - part.first_warp) * WARP + lane());
    bool fine = true;
    if (item.exists) {
      const Word word = find_word(own, item.index);
      if (is_sender(own, own.rank)) load_words(own, word, words);
      fine = exchange_word(own, call, part.first_packet + item.index, item.owner, word, words, nullptr, [] {});
    }
    if (!__all_sync(WHOLE_WARP, fine)) return false;
  }
  return true;
}

extern "C" __global__ void __launch_bounds__(WORK_THREADS, 1) rsrun_group(const __grid_constant__ FusedGroup group) {
  __shared__ Collective of_warp[WORK_WARPS];
  __shared__ Offer offers[MAX_FUSED_OFFERS];
  __shared__ bool is_staged[MAX_FUSED];
  __shared__ Work work;
  __shared__ u32 taken;
  __shared__ Stopwatch stopwatch;
  const Collective& c = group.collective;
  Collective &own = of_warp[threadIdx.x / WARP], &current = of_warp[0];
  for (u32 word = lane(); word < sizeof(c) / 8; word += WARP) {
    reinterpret_cast<u64*>(&own)[word] = reinterpret_cast<const u64*>(&c)[word];
  }
  if (threadIdx.x < MAX_FUSED) is_staged[threadIdx.x] = false;
  await_earlier_kernels();
  const bool plans = threadIdx.x < WARP, times = plans && is_on(c.control.trace) && blockIdx.x == (gridDim.x > 1);
  Barrier barrier = {c, c.control.state->barriers[blockIdx.x], times ? &stopwatch.waiting[lane()] : nullptr};
  u32 call;
  if (!enter(c, call)) return;
  const u64 arrived = now();
  if (times) {
    stopwatch.reset();
    if (lane() == 0) stopwatch.open(c.control.trace, arrived);
  }
  if (!__syncthreads_and(!plans || exchange_offers(group, call, barrier.waiting))) return withdraw_header(c, call);
  if (blockIdx.x == 0 && threadIdx.x == 0) tally(c.control.trace, now() - arrived);
  for (u32 item = threadIdx.x; item < group.large_count * c.ranks; item += WORK_THREADS) {
    offers[item] = offer_of(group, call, item / c.ranks, item % c.ranks);
    if (offers[item].input == UNREACHABLE) is_staged[item / c.ranks] = true;
  }
  __syncthreads();

#pragma unroll 1
  for (int staged = 0; staged <= 1; staged++) {
    bool has_worked = false;
    for (u32 index = 0; index < group.large_count; index++) {
      const GroupCall& part = group.calls[index];
      const Team team = {(blockIdx.x + gridDim.x - part.first_block) % gridDim.x, part.blocks};
      if (is_staged[index] != staged || team.member >= team.size) continue;
      if (threadIdx.x == 0) become(current, part);
      __syncthreads();
      const int first = first_step(current), last = staged ? last_step(current) : first;
      for (int step = first; step <= last; step++) {
        // A call's first step reuses the slots that the last one's has read.
        const bool waits = plans && staged && has_worked;
        if (waits) barrier.arrive();
        if (plans) {
          staged ? plan_staged(current, team, work, step)
                 : plan_direct(current, work, lane() < c.ranks ? offers[index * c.ranks + lane()] : Offer{});
          taken = 0;
        }
        if (!__syncthreads_and(!waits || barrier.wait())) return;
        const u64 began = now();
        perform(work, part.arithmetic, staged ? 0 : team.member, staged ? 1 : team.size, &taken);
        __syncthreads();
        if (times && lane() == 0) stopwatch.sending.add(began, now());
        has_worked = true;
      }
    }
    if (staged) break;
    if (plans && has_worked) {
      barrier.arrive();
      barrier.wait_despite_abort();
    }
    const u64 began = now();
    if (!__syncthreads_and(run_small_calls(group, own, call))) return;
    if (times && lane() == 0 && group.warps) stopwatch.sending.add(began, now());
  }
  if (threadIdx.x == 0) c.control.state->barriers[blockIdx.x] = barrier.passed;
  if (!times) return;
  if (lane() == 0) stopwatch.receiving = stopwatch.sending;
  stopwatch.write(c.control.trace, note_group_bytes(group, own, stopwatch), true);
}
