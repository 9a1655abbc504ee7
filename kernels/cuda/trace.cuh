// What kernels record. comm/sys/src/ring.rs explains the ring, and record.rs there the words.
#pragma once

#include "types.cuh"

enum Kind : u32 { BEGAN, ENDED, SEND, RECEIVE, REDUCE, WAIT };
constexpr u32 MESSAGES = 9;  // of the operations, the one that is no collective

// In host memory. The slots follow it.
struct alignas(64) RingHeader {
  u64 waited, waits;
};

// For the whole context. They are in device memory, because not every bus has atomics.
struct Counters {
  u64 waited, waits;
  u32 taken;
};

// For one communicator, in device memory, so that a replayed graph counts on.
struct Journal {
  u32 calls, messages;
  u64 call_began, step_began, step_ended;
};

struct Trace {
  RingHeader* ring;  // null if not even waits are tallied
  Counters* counters;
  Journal* journal;
  u64 communicator;
  u64 bytes;  // of the call
  u32 slots;  // 0 unless the call is traced
  u32 member, ranks;
  u16 operation, venue;

  // In a traced job the loader turns the 0 into a 1. In any other, the driver's compiler drops all that records.
  __device__ bool is_on() const {
    u32 job_is_traced;
    asm("mov.u32 %0, 0; // job_is_traced" : "=r"(job_is_traced));
    return job_is_traced && slots;
  }
};

__device__ inline u64 now() {
  u64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

struct Period {
  u64 begin, end, busy;

  __device__ void add(u64 from, u64 until) {
    if (!begin) begin = from;
    end = until;
    busy += until - from;
  }
};

__device__ inline Period since(u64 begin) {
  const u64 end = now();
  return {begin, end, end - begin};
}

__device__ __noinline__ void record(const Trace& trace, Kind kind, u32 call, u32 peer, u64 bytes, Period period) {
  const u32 number = atomicAdd(&trace.counters->taken, 1);
  const u64 what = kind | trace.operation << 8 | trace.venue << 16 | u64(peer) << 32;
  u64 words[8] = {trace.communicator, call | u64(trace.member) << 32, what, bytes, period.begin, period.end, period.busy};
  u64 hash = ~u64(number);
#pragma unroll
  for (int i = 0; i < 7; i++) hash = ((hash << 29 | hash >> 35) ^ words[i]) * 0x9e3779b97f4a7c15ull;
  words[7] = u64(number) << 32 | hash >> 32;
  auto* slot = reinterpret_cast<ulonglong2*>(trace.ring + 1 + number % trace.slots);
#pragma unroll
  for (int i = 0; i < 4; i++) __stwt(slot + i, {words[2 * i], words[2 * i + 1]});
}

// A healthy call waits for less, and so never crosses the bus for the tally.
constexpr u64 SHORTEST_TALLIED_WAIT = 50000;

__device__ inline void tally(const Trace& trace, u64 nanoseconds, u32 weight = 1) {
  if (nanoseconds < SHORTEST_TALLIED_WAIT || !trace.ring) return;
  __stwt(&trace.ring->waited, atomicAdd(&trace.counters->waited, nanoseconds * weight) + nanoseconds * weight);
  __stwt(&trace.ring->waits, atomicAdd(&trace.counters->waits, 1) + 1);
}

// The number of the call that is open, or of the next.
__device__ inline u32 call_number(const Trace& trace) {
  return __ldcg(trace.operation == MESSAGES ? &trace.journal->messages : &trace.journal->calls) + 1;
}

// One thread opens a call, and one closes it.
__device__ inline void open_call(const Trace& trace) {
  const u64 time = trace.journal->call_began = now();
  if (trace.is_on()) record(trace, BEGAN, call_number(trace), trace.ranks, trace.bytes, {time, time, 0});
}

// `calls` have run together, and are recorded as the first of them.
__device__ inline void close_call(const Trace& trace, u32 calls = 1) {
  const u32 call = call_number(trace);
  record(trace, ENDED, call, trace.ranks, trace.bytes, since(__ldcg(&trace.journal->call_began)));
  (trace.operation == MESSAGES ? trace.journal->messages : trace.journal->calls) = call - 1 + calls;
}

// Sums up a call's phases, in the shared memory of one block. That block's first warp has a thread for each rank.
struct Stopwatch {
  Period sending, receiving, waiting[MAX_RANKS];
  u64 sent[MAX_RANKS], received[MAX_RANKS];

  __device__ void reset() {
    sending = receiving = waiting[threadIdx.x] = {};
    sent[threadIdx.x] = received[threadIdx.x] = 0;
    __syncwarp();
  }

  __device__ __noinline__ void write(const Trace& trace, bool reduces) const {
    __syncwarp();
    const u32 call = call_number(trace);
    for (u32 index = threadIdx.x; index < 4 * trace.ranks; index += WARP) {
      const u32 peer = index / 4;
      const Kind kind = Kind(SEND + index % 4);
      const u64 bytes = kind == SEND ? sent[peer] : kind == RECEIVE || (kind == REDUCE && reduces) ? received[peer] : 0;
      const Period period = kind == SEND ? sending : kind == WAIT ? waiting[peer] : receiving;
      if (peer != trace.member && (kind == WAIT ? period.end : bytes)) record(trace, kind, call, peer, bytes, period);
    }
    __syncwarp();
  }
};

// Times one thread's wait for one peer, if it has a period. The threads of a warp leave a loop together, so each
// looks at the clock inside it.
struct WaitTimer {
  Period* period;
  u64 last = period ? now() : 0;

  __device__ void tick() {
    if (!period) return;
    const u64 time = now();
    period->add(last, time);
    last = time;
  }
};
