// A group of sends and receives.
//
// Unlike a collective's messages, these must progress independently, because the peers may have grouped theirs
// differently. So each direction to each peer, a channel, gets blocks of its own, which spin on their flags.
#pragma once

#include "flag.cuh"
#include "work.cuh"

// Each message is recorded as a call of its own.
struct MessageTimer {
  u32 call;
  u64 bytes, began;
  Period waiting;

  __device__ __noinline__ void begin(const TraceTarget& trace, u64 length) {
    *this = {atomicAdd(&trace.journal->messages, 1) + 1, length, now()};
    record(trace, BEGAN, call, trace.ranks, bytes, {began, began, 0});
  }

  __device__ __noinline__ void end(const TraceTarget& trace, const MessageChannel& channel) const {
    const Period whole = since(began);
    if (waiting.end) record(trace, WAIT, call, channel.rank, 0, waiting);
    record(trace, channel.sends ? SEND : RECEIVE, call, channel.rank, bytes, {began, whole.end, whole.busy - waiting.busy});
    record(trace, ENDED, call, trace.ranks, bytes, whole);
  }
};

// Copies every `parts`th stretch of as many tiles as the block has warps, from the `part`th.
__device__ inline void copy_bytes(const u8* from, u8* into, u64 bytes, u32 part, u32 parts) {
  constexpr u32 STRETCH = WORK_THREADS / WARP * COPY_TILE;
  for (u64 offset = part * STRETCH + threadIdx.x / WARP * COPY_TILE; offset < bytes; offset += parts * STRETCH) {
    copy_tile({&from, &into, 1, 1, offset, u32(min(u64(COPY_TILE), bytes - offset))});
  }
}

// A message that the receiver reads in the sender's buffer takes each lane once. A block has a thread for each of its lanes.
struct Offered {
  const Control& control;
  const MessageChannel& channel;
  u64 signature;
  Period* waiting;

  __device__ u32 own_lane() const { return blockIdx.x + threadIdx.x * channel.blocks; }
  __device__ bool await_lane(u64 expected) const {
    return own_lane() >= LANES || await_flag(control, channel.peer, channel.awaited + own_lane(), expected, waiting);
  }
  __device__ void hand_lane_over(const u8* address) const {
    if (own_lane() < LANES) hand_over(channel.awaited + own_lane(), channel.signalled + own_lane(), signature, 0, address);
  }

  __device__ bool send(const u8* buffer) const {
    if (!__syncthreads_and(await_lane(NO_SIGNATURE))) return false;
    hand_lane_over(buffer);
    __syncthreads();
    const bool is_read = await_lane(NO_SIGNATURE);
    // After an abort the program may reuse its buffer, so a peer that comes late must not find it on offer.
    if (!is_read) release(&channel.signalled[own_lane()].set, 0);
    return __syncthreads_and(is_read);
  }

  __device__ bool receive(const u8* from, u8* into, u64 bytes) const {
    if (!__syncthreads_and(await_lane(signature))) return false;
    copy_bytes(from, into, bytes, blockIdx.x, channel.blocks);
    __syncthreads();
    hand_lane_over(nullptr);
    __syncthreads();
    return true;
  }
};

// The two sides may have different numbers of blocks, which must divide LANES: the first piece that has not arrived
// is always the next one of some block on each side.
extern "C" __global__ void __launch_bounds__(WORK_THREADS, 2) rsrun_exchange(const __grid_constant__ Exchange exchange) {
  const Control& control = exchange.control;
  const MessageChannel& channel = exchange.channels[blockIdx.y];
  if (blockIdx.x >= channel.blocks || __syncthreads_or(control.state->dead)) return;
  __shared__ MessageTimer timer;
  __shared__ const u8* on_offer;
  const bool is_timer = is_on(control.trace) && blockIdx.x == 0 && threadIdx.x == 0;
  Period* waiting = is_timer ? &timer.waiting : nullptr;
  for (u64 index = 0; index < exchange.message_count; index++) {
    const Message message = exchange.messages[index];
    if (message.packed % OFFERED != blockIdx.y) continue;
    const u64 length = message.packed >> CHANNEL_BITS;
    const u64 signature = MESSAGE_SIGNATURE | length, end = min(length, exchange.last_byte);
    const Offered offered = {control, channel, signature, waiting};
    if (is_timer) timer.begin(control.trace, end - exchange.first_byte);
    if (message.packed & OFFERED && !offered.send(message.buffer)) return;
    u64 start = message.packed & OFFERED ? end : exchange.first_byte + blockIdx.x * LANE_BYTES;
    for (; start < end; start += channel.blocks * LANE_BYTES) {
      const u32 lane = start / LANE_BYTES % LANES, bytes = min(u64(LANE_BYTES), end - start);
      bool fine = true;
      if (threadIdx.x == 0) {
        const Flag* flag = channel.awaited + lane;
        fine = await_flag(control, channel.peer, flag, channel.sends ? NO_SIGNATURE : signature, waiting);
        const bool may_be_offered = !channel.sends && start < LANES * LANE_BYTES && length > LANES * LANE_BYTES;
        on_offer = may_be_offered ? reinterpret_cast<const u8*>(acquire(&flag->address)) : nullptr;
      }
      if (!__syncthreads_and(fine)) return;
      if (on_offer) {
        if (!offered.receive(on_offer, message.buffer, length)) return;
        break;
      }
      u8 *slot = channel.lanes + lane * LANE_BYTES, *piece = message.buffer + start;
      copy_bytes(channel.sends ? piece : slot, channel.sends ? slot : piece, bytes, 0, 1);
      __syncthreads();
      if (threadIdx.x == 0) {
        hand_over(channel.awaited + lane, channel.signalled + lane, signature, channel.sends ? bytes : 0);
      }
    }
    if (is_timer) timer.end(control.trace, channel);
    // The next message may give a lane's flags to another thread.
    __syncthreads();
  }
}
