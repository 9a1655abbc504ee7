// Flags. In host memory a stream can wait for them, and the host can pass them on to another node. Where only kernels
// wait, they are in device memory.
//
// A rank writes data into a slot of its peer's inbox, and then sets the flag that says it is filled. The peer reads
// the slot, and sets the flag that says it is free. Whoever has waited for a flag clears it.
#pragma once

#include "primitives.cuh"

// The host tells of a distant peer's end through the flag's upper half.
__device__ inline bool await_flag(const Control& control, u32 peer, const Flag* flag, u64 signature, Period* waiting = nullptr) {
  const auto missing = [&] {
    return acquire(&flag->set) || (peer >= DISTANT && acquire(&flag->set_upper)) ? 0 : 1ull << min(peer, DISTANT);
  };
  if (!await(control, missing, waiting)) return false;
  if (peer >= DISTANT && !acquire(&flag->set)) return fail(control, peer, LOST, 0, 0);
  if (signature == NO_SIGNATURE) return true;
  const u64 theirs = acquire(&flag->signature);
  return theirs == signature || fail(control, peer, MISMATCH, signature, theirs);
}

// Clears the awaited flag, and only then sets the peer's, which invites the next value.
__device__ inline void hand_over(Flag* awaited, Flag* signalled, u64 signature, u64 bytes, const u8* address = nullptr) {
  awaited->set = 0;
  awaited->delivered = 0;
  signalled->signature = signature;
  signalled->bytes = bytes;
  signalled->address = reinterpret_cast<u64>(address);
  release(&signalled->set, 1);
}
