// One half of a schedule's round: its sends, or its folds.
//
// This kernel does not spin for a peer. The stream waits for its flags before it starts, which leaves the GPU to
// other work, and to other processes that share it.
#pragma once

#include "flag.cuh"
#include "work.cuh"

enum Gate : u32 { UNDECIDED, OPEN, SHUT };

// The stream's wait shows as the time between two steps of a call.
__device__ inline void note_beginning(const StreamStep& step) {
  const TraceTarget& trace = step.control.trace;
  if (!trace.ring) return;
  if (step.opens && is_on(trace)) open_call(trace);
  const u64 time = trace.journal->step_began = now();
  if (!step.opens) tally(trace, time - trace.journal->step_ended);
}

// For the first warp. A stream waits for all peers at once, so each gets the whole wait.
__device__ inline void note_end(const StreamStep& step) {
  __shared__ Stopwatch stopwatch;
  const TraceTarget& trace = step.control.trace;
  if (is_on(trace)) {
    const u64 began = __ldcg(&trace.journal->step_began);
    stopwatch.resume(trace);
    if (threadIdx.x == 0) stopwatch.sending = stopwatch.receiving = since(began);
    if (!step.opens) stopwatch.waiting[threadIdx.x].add(__ldcg(&trace.journal->step_ended), began);
    stopwatch.sent[threadIdx.x] = step.peers[threadIdx.x].sent;
    stopwatch.received[threadIdx.x] = step.peers[threadIdx.x].received;
    stopwatch.write(trace, step.work.fold.bytes, step.closes);
  }
  if (threadIdx.x == 0 && trace.ring) trace.journal->step_ended = now();
}

// Only the first block to start reads the flags in host memory, and tells the others through device memory. Once the
// gate is SHUT it stays so, for later kernels too.
__device__ inline bool begin(const StreamStep& step) {
  KernelState& state = *step.control.state;
  bool fine = true;
  if (__syncthreads_or(threadIdx.x == 0 && atomicAdd(&state.started, 1) == 0)) {
    fine = !state.dead;
    if (fine && threadIdx.x < MAX_RANKS && step.peers[threadIdx.x].awaited) {
      fine = await_flag(step.control, threadIdx.x, step.peers[threadIdx.x].awaited, step.expected);
    }
    fine = __syncthreads_and(fine);
    if (threadIdx.x == 0 && fine) note_beginning(step);
    if (threadIdx.x == 0) release(&state.gate, fine ? OPEN : SHUT);
  } else if (threadIdx.x == 0) {
    u32 gate;
    while ((gate = acquire(&state.gate)) == UNDECIDED) {}
    fine = gate == OPEN;
  }
  return __syncthreads_and(fine);
}

// The last block to finish tells the peers.
__device__ inline void end(const StreamStep& step) {
  KernelState& state = *step.control.state;
  bool last = false;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence_system();
    last = atomicAdd(&state.finished, 1) == gridDim.x - 1;
    if (last) {
      __threadfence_system();
      state.started = state.finished = state.gate = 0;
    }
  }
  if (__syncthreads_or(last) && threadIdx.x < MAX_RANKS) {
    const auto& peer = step.peers[threadIdx.x];
    if (peer.awaited) hand_over(peer.awaited, peer.signalled, step.announced, peer.sent);
    note_end(step);
  }
}

extern "C" __global__ void __launch_bounds__(WORK_THREADS, 1) rsrun_step(const __grid_constant__ StreamStep step) {
  __shared__ u32 taken;
  if (threadIdx.x == 0) taken = 0;
  if (!begin(step)) return;
  perform(step.work, step.arithmetic, blockIdx.x, gridDim.x, &taken);
  end(step);
}
