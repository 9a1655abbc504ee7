// Flags. In host memory a stream can wait for them, and the host can relay them to another node. Where only kernels
// wait, they are in device memory.
//
// A rank writes data into a slot of its peer's inbox, and then sets the flag that says it is filled. The peer reads
// the slot, and sets the flag that says it is free. Whoever has waited for a flag clears it.
#pragma once

#include "primitives.cuh"

// A stream waits for all 64 bits of `set` or `delivered`. The host sets their upper halves to let it through for good.
struct alignas(64) Flag {
  u32 set, set_upper;
  u32 delivered, delivered_upper;  // on a free flag: what filled the slot has reached the other node
  u64 signature;                   // of the call that filled the slot
  u64 bytes;                       // in the slot
};

constexpr u64 LANE_BYTES = 128 << 10;

// One direction to one peer. Each of its lanes has a slot in the receiver's inbox, and a flag on each side.
struct Channel {
  u8* lanes;
  Flag* awaited;
  Flag* signalled;
  u32 peer;
  u32 sends;
};

// What a free flag carries.
constexpr u64 NO_SIGNATURE = 0;

__device__ inline bool await_flag(const Watch& watch, int peer, const Flag* flag, u64 signature, Period* waiting = nullptr) {
  if (!await(watch, [&] { return acquire(&flag->set) ? 0 : 1u << peer; }, waiting)) return false;
  if (signature == NO_SIGNATURE) return true;
  const u64 theirs = acquire(&flag->signature);
  return theirs == signature || disagree(watch, peer, signature, theirs);
}

// Clears the awaited flag, and only then sets the peer's, which invites the next value.
__device__ inline void hand_over(Flag* awaited, Flag* signalled, u64 signature, u64 bytes) {
  awaited->set = 0;
  awaited->delivered = 0;
  signalled->signature = signature;
  signalled->bytes = bytes;
  release(&signalled->set, 1);
}
