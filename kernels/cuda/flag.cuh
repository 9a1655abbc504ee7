// Flags. In host memory a stream can wait for them, and the host can relay them to another node. Where only kernels
// wait, they are in device memory.
//
// A rank writes data into a slot of its peer's inbox, and then sets the flag that says it is filled. The peer reads
// the slot, and sets the flag that says it is free. Whoever has waited for a flag clears it.
#pragma once

#include "primitives.cuh"

__device__ inline bool await_flag(const Control& control, int peer, const Flag* flag, u64 signature, Period* waiting = nullptr) {
  if (!await(control, [&] { return acquire(&flag->set) ? 0 : 1u << peer; }, waiting)) return false;
  if (signature == NO_SIGNATURE) return true;
  const u64 theirs = acquire(&flag->signature);
  return theirs == signature || disagree(control, peer, signature, theirs);
}

// Clears the awaited flag, and only then sets the peer's, which invites the next value.
__device__ inline void hand_over(Flag* awaited, Flag* signalled, u64 signature, u64 bytes) {
  awaited->set = 0;
  awaited->delivered = 0;
  signalled->signature = signature;
  signalled->bytes = bytes;
  release(&signalled->set, 1);
}
