// Kernels of one thread that read the GPU's clock. They compile in no time, so a rank that only forwards can have them.
#pragma once

#include "trace.cuh"

// `calls` have run together, and are recorded as the first of them.
__device__ inline void close_call(const TraceTarget& trace, u32 calls) {
  const u32 call = call_number(trace);
  record(trace, ENDED, call, trace.ranks, trace.bytes, since(__ldcg(&trace.journal->call_began)));
  (trace.operation == MESSAGES ? trace.journal->messages : trace.journal->calls) = call - 1 + calls;
}

extern "C" __global__ void rsrun_mark(const __grid_constant__ Mark mark) {
  if (mark.calls == 0) return open_call(mark.trace);
  if (mark.weight) tally(mark.trace, now() - mark.trace.journal->call_began, mark.weight);
  if (is_on(mark.trace)) close_call(mark.trace, mark.calls);
}

extern "C" __global__ void rsrun_clock(u64* reading) { __stwt(reading, now()); }
