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

  __device__ __noinline__ void begin(const Trace& trace, u64 length) {
    *this = {atomicAdd(&trace.journal->messages, 1) + 1, length, now()};
    record(trace, BEGAN, call, trace.ranks, bytes, {began, began, 0});
  }

  __device__ __noinline__ void end(const Trace& trace, const Channel& channel) const {
    const Period whole = since(began);
    if (waiting.end) record(trace, WAIT, call, channel.peer, 0, waiting);
    record(trace, channel.sends ? SEND : RECEIVE, call, channel.peer, bytes, {began, whole.end, whole.busy - waiting.busy});
    record(trace, ENDED, call, trace.ranks, bytes, whole);
  }
};

// The two sides may have different numbers of blocks, which must divide LANES: the first piece that has not arrived
// is always the next one of some block on each side.
extern "C" __global__ void __launch_bounds__(EXCHANGE_THREADS, 4)
    rsrun_exchange(const __grid_constant__ Exchange exchange) {
  if (__syncthreads_or(exchange.control.state->dead)) return;
  const Channel& channel = exchange.channels[blockIdx.y];
  __shared__ MessageTimer timer;
  const bool is_timer = is_on(exchange.control.trace) && blockIdx.x == 0 && threadIdx.x == 0;
  for (u64 index = 0; index < exchange.message_count; index++) {
    const Message message = exchange.messages[index];
    if (message.packed % (1 << CHANNEL_BITS) != blockIdx.y) continue;
    const u64 length = message.packed >> CHANNEL_BITS;
    const u64 signature = MESSAGE_SIGNATURE | length, end = min(length, exchange.last_byte);
    if (is_timer) timer.begin(exchange.control.trace, end - exchange.first_byte);
    for (u64 start = exchange.first_byte + blockIdx.x * LANE_BYTES; start < end; start += gridDim.x * LANE_BYTES) {
      const u32 lane = start / LANE_BYTES % LANES, bytes = min(u64(LANE_BYTES), end - start);
      const u64 expected = channel.sends ? NO_SIGNATURE : signature;
      Period* waiting = is_timer ? &timer.waiting : nullptr;
      const bool fine = threadIdx.x || await_flag(exchange.control, channel.peer, channel.awaited + lane, expected, waiting);
      if (!__syncthreads_and(fine)) return;
      u8 *slot = channel.lanes + lane * LANE_BYTES, *piece = message.buffer + start;
      const u8* from = channel.sends ? piece : slot;
      u8* into = channel.sends ? slot : piece;
      for (u32 offset = threadIdx.x / WARP * COPY_TILE; offset < bytes; offset += EXCHANGE_THREADS / WARP * COPY_TILE) {
        copy_tile({&from, &into, 1, 1, offset, min(COPY_TILE, bytes - offset)});
      }
      __syncthreads();
      if (threadIdx.x == 0) {
        hand_over(channel.awaited + lane, channel.signalled + lane, signature, channel.sends ? bytes : 0);
      }
    }
    if (is_timer) timer.end(exchange.control.trace, channel);
  }
}
