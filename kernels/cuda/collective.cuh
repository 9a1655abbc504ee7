// A collective as one kernel, for ranks that run at the same time and reach each other's device memory.
//
// Every call opens with a header from each rank to every other, which says what the call is. So a mismatch is always
// seen, and no rank finishes a call before all have finished the one before. Hence two areas for packets, used in
// turn, are enough: nobody still reads the one that is written next.
#pragma once

#include "arithmetic.cuh"

__device__ inline bool is_sender(const Collective& c, u32 who) { return c.senders >> who & 1; }
__device__ inline bool is_receiver(const Collective& c, u32 who) { return c.receivers >> who & 1; }
__device__ inline bool reduces(const Collective& c) { return c.output_stride == 0 && c.senders & (c.senders - 1); }

// The first read of each line of a kernel's parameter misses the cache. This takes the misses while the kernel before
// still runs: for the fields, the first inboxes and one `further` word. The pause keeps the compiler from dropping them.
__device__ inline void warm(const Collective& c, u32 further = 0) {
#pragma unroll
  for (u32 word = 0; word < 64; word += 8) further ^= reinterpret_cast<const u32*>(&c)[word];
  if (further == 0x9e3779b9) __nanosleep(0);
}

// Eight bytes of data. Each half shares a word with the call's number, and an aligned 64-bit access is atomic at
// system scope. So whoever reads the number has the data too, and no fence is needed.
struct alignas(16) Packet {
  u64 low, high;

  __device__ bool is_of(u32 call) const { return u32(low >> 32) == call && u32(high >> 32) == call; }
  __device__ u64 data() const { return high << 32 | u32(low); }
};

static_assert(sizeof(Packet) == PACKET_BYTES);

// The packets of a header.
enum Header { SIGNATURE, INPUT, OUTPUT };

__device__ inline void put(Packet* packet, u64 data, u32 call) {
  const u64 number = u64(call) << 32;
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};"
               : : "l"(packet), "l"(number | u32(data)), "l"(number | data >> 32) : "memory");
}

__device__ inline Packet get(const Packet* packet) {
  Packet seen;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(seen.low), "=l"(seen.high) : "l"(packet) : "memory");
  return seen;
}

__device__ inline Packet* packet_slot(const Collective& c, u32 receiver, u32 sender, u32 call) {
  return reinterpret_cast<Packet*>(c.inboxes[receiver] + PACKETS_OFFSET) +
         (call % 2 * c.ranks + sender) * c.packets_per_slot;
}

// Numbers come round again, so the last two calls of every 2^30 wipe the area that they do not use. The numbers start
// at those two, which makes zeroed memory safe and has every communicator take this path.
constexpr u32 WIPE_PERIOD = 1 << 30;

// Gives the call its number, and returns false after an abort. Each block keeps a count of its own, so that none
// changes a word which another has yet to read.
__device__ inline bool enter(const Collective& c, u32& call) {
  KernelState& state = *c.control.state;
  const u32 earlier = state.calls[blockIdx.x];
  if (__syncthreads_or(state.dead)) return false;
  if (threadIdx.x == 0) state.calls[blockIdx.x] = earlier + 1;
  call = earlier - 2;
  if (blockIdx.x > 0) return true;
  if (threadIdx.x >= gridDim.x && threadIdx.x < MAX_BLOCKS) state.calls[threadIdx.x] = earlier + 1;
  if (earlier % WIPE_PERIOD < 2) {
    Packet* unused = packet_slot(c, c.rank, 0, call + 1);
    for (u32 index = threadIdx.x; index < c.ranks * c.packets_per_slot; index += blockDim.x) {
      put(unused + index, 0, call);
    }
    // No peer writes there before it has this call's header.
    __threadfence_system();
    __syncthreads();
  }
  return true;
}

// Awaits the first `PACKETS` of a peer's header. One that is in another call may never send more than the signature.
template <int PACKETS>
__device__ inline bool await_header(const Collective& c, u32 peer, u32 call, Packet (&header)[PACKETS], Period* waiting) {
  const Packet* slot = packet_slot(c, c.rank, peer, call);
  const bool arrived = await(c.control, [&] {
    bool whole = true;
#pragma unroll
    for (int i = 0; i < PACKETS; i++) header[i] = get(slot + i);
#pragma unroll
    for (int i = 0; i < PACKETS; i++) whole &= header[i].is_of(call);
    return whole || (header[SIGNATURE].is_of(call) && header[SIGNATURE].data() != c.signature) ? 0 : 1u << peer;
  }, waiting);
  const u64 theirs = header[SIGNATURE].data();
  return arrived && (theirs == c.signature || fail(c.control, peer, MISMATCH, c.signature, theirs));
}

struct Part {
  u64 start, bytes;
};

// The part of a block that `owner` is in charge of.
__device__ inline Part part_of(const Collective& c, u32 owner) {
  if (c.pattern != SHARES) return {0, c.bytes};
  if (owner == c.shareless) return {};
  const u64 start = min(c.bytes, (owner - (owner > c.shareless)) * c.share_bytes);
  return {start, min(c.share_bytes, c.bytes - start)};
}

// If the ranks `share` the work, each gets its part from the senders, and then hands out that part of the result.
__device__ inline u64 bytes_between(const Collective& c, u32 from, u32 to, bool share) {
  if (!share) return is_sender(c, from) * is_receiver(c, to) * c.bytes;
  return is_sender(c, from) * part_of(c, to).bytes + is_receiver(c, to) * part_of(c, from).bytes;
}

// For one warp.
__device__ inline void note_bytes(const Collective& c, Stopwatch& stopwatch, bool share) {
  stopwatch.sent[lane()] = bytes_between(c, c.rank, lane(), share);
  stopwatch.received[lane()] = bytes_between(c, lane(), c.rank, share);
}
