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
// touch no memory before this.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Reads of host memory go over the bus one at a time, so a waiting thread makes one about every millisecond.
constexpr long long CYCLES_BETWEEN_LOOKS = 1 << 20;

__device__ inline void report(const Control& control, u32 peer, u64 cause) {
  auto& error = control.status->errors[min(peer, DISTANT)];
  error.peer = peer;
  release(&error.cause, cause);
}

// Spins until `missing()` gives no peer's bit, and returns false if the communicator is aborted first. A failure is
// reported to the host, but does not end the wait: the program would go on with an output that is not valid.
template <typename Missing>
__device__ inline bool await(const Control& control, Missing missing, Period* waiting = nullptr) {
  WaitTimer timer = {waiting};
  u32 gone = 0;
  long long looked = clock64();
  while (true) {
    const auto peers = missing();
    timer.tick(peers);
    if (!peers) return true;
    if (clock64() - looked < CYCLES_BETWEEN_LOOKS) continue;
    if (acquire(&control.status->aborted)) {
      control.state->dead = 1;
      return false;
    }
    // `gone` is from the last look, so all that those peers have written was there to be seen.
    if (peers & gone) report(control, __ffs(u32(peers & gone)) - 1, LOST);
    gone = acquire(&control.status->gone);
    looked = clock64();
  }
}

// Reports a failure, unless the communicator is aborted already, and waits for the abort.
__device__ __noinline__ bool fail(const Control& control, u32 peer, u64 cause, u64 ours, u64 theirs) {
  auto& error = control.status->errors[min(peer, DISTANT)];
  error.ours = ours;
  error.theirs = theirs;
  if (!acquire(&control.status->aborted)) report(control, peer, cause);
  while (!acquire(&control.status->aborted)) __nanosleep(1000000);
  control.state->dead = 1;
  return false;
}
