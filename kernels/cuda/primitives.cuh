// What all kernels share: ordering, and waiting for a peer.
//
// Ordering holds between different GPUs because every flag is written with release and read with acquire
// semantics at system scope, after and before a barrier that takes in all threads which touch the data. These
// are cumulative: what happened before the barrier is visible to whoever has seen the flag.
#pragma once

#include "trace.cuh"

__device__ inline u32 acquire(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

__device__ inline u64 acquire(const u64* flag) {
  u64 value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

__device__ inline void release(u32* flag, u32 value) {
  asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(flag), "r"(value) : "memory");
}

__device__ inline void release(u64* flag, u64 value) {
  asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(flag), "l"(value) : "memory");
}

// From sm_90 on a kernel may be launched while the one before it runs, which hides most of the launch. It must then
// touch no memory before this. The loader takes the comment marks off where the GPU has the instruction.
__device__ inline void await_earlier_kernels() { asm volatile("// sm_90: griddepcontrol.wait;" ::: "memory"); }

__device__ inline void admit_next_kernel() { asm volatile("// sm_90: griddepcontrol.launch_dependents;"); }

enum Trouble : u64 { NONE, MISMATCH, LOST };

// In host memory, so that the host can read and write it without CUDA.
struct Status {
  u32 aborted;
  u32 gone;  // a bit for each peer that will send no more
  struct {
    u64 trouble, ours, theirs;
  } reports[MAX_RANKS];
};

// In the rank's own device memory, and all zeros at first. Whatever changes from call to call is here and not in a
// kernel's parameter, so that a captured graph can be replayed.
struct State {
  u32 dead;  // after an abort, no later kernel may touch a buffer or tell a peer anything; the host sets it too
  u32 started, finished, gate;
  u32 calls[MAX_BLOCKS];
  u64 barriers[MAX_BLOCKS];
};
static_assert(sizeof(State) == 784, "src/cuda.rs has the same size");

struct Watch {
  Status* status;
  State* state;
  Trace trace;
};

// Reads of host memory go over the bus one at a time, so a waiting thread makes one about every millisecond.
constexpr long long CYCLES_BETWEEN_LOOKS = 1 << 20;

// Spins until `missing()` gives no rank's bit, and returns false if the communicator is aborted first. A failure is
// reported to the host, but does not end the wait: the program would go on with an output that is not valid.
template <typename Missing>
__device__ inline bool await(const Watch& watch, Missing missing, Period* waiting = nullptr) {
  WaitTimer timer = {waiting};
  u32 gone = 0;
  long long looked = clock64();
  while (true) {
    const u32 peers = missing();
    timer.tick(peers);
    if (!peers) return true;
    if (clock64() - looked < CYCLES_BETWEEN_LOOKS) continue;
    if (acquire(&watch.status->aborted)) {
      watch.state->dead = 1;
      return false;
    }
    // `gone` is from the last look, so all that those peers have written was there to be seen.
    if (peers & gone) release(&watch.status->reports[__ffs(peers & gone) - 1].trouble, LOST);
    gone = acquire(&watch.status->gone);
    looked = clock64();
  }
}

// Reports that a peer has made another call, and waits for the abort.
__device__ __noinline__ bool disagree(const Watch& watch, int peer, u64 ours, u64 theirs) {
  auto& report = watch.status->reports[peer];
  report.ours = ours;
  report.theirs = theirs;
  release(&report.trouble, MISMATCH);
  while (!acquire(&watch.status->aborted)) __nanosleep(1000000);
  watch.state->dead = 1;
  return false;
}
