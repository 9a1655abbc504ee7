// What kernels record. comm/sys/src/ring.rs explains the ring, and record.rs there the words.
#pragma once

#include "types.cuh"

// compile.py builds each module with and without recording.
__device__ inline bool is_on(const TraceTarget& trace) { return TRACED && trace.slots; }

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

// A slot of the ring.
struct Entry {
  ulonglong2 quarters[4];
};

__device__ inline Entry entry(const TraceTarget& trace, u32 number, Kind kind, u32 call, u32 peer, u64 bytes, Period period) {
  const u64 what = kind | trace.operation << 8 | trace.venue << 16 | u64(peer) << 32;
  u64 words[8] = {trace.communicator, call | u64(trace.member) << 32, what, bytes, period.begin, period.end, period.busy};
  u64 hash = ~u64(number);
#pragma unroll
  for (int i = 0; i < 7; i++) hash = ((hash << 29 | hash >> 35) ^ words[i]) * 0x9e3779b97f4a7c15ull;
  words[7] = u64(number) << 32 | hash >> 32;
  return {{{words[0], words[1]}, {words[2], words[3]}, {words[4], words[5]}, {words[6], words[7]}}};
}

__device__ inline void store_quarter(const TraceTarget& trace, u32 number, u32 quarter, ulonglong2 words) {
  __stwt(reinterpret_cast<ulonglong2*>(trace.ring + 1 + (number & (trace.slots - 1))) + quarter, words);
}

__device__ inline void record(const TraceTarget& trace, Kind kind, u32 call, u32 peer, u64 bytes, Period period) {
  const u32 number = atomicAdd(&trace.counters->taken, 1);
  const Entry whole = entry(trace, number, kind, call, peer, bytes, period);
#pragma unroll
  for (int i = 0; i < 4; i++) store_quarter(trace, number, i, whole.quarters[i]);
}

// A healthy call waits for less, and so never crosses the bus for the tally.
constexpr u64 SHORTEST_TALLIED_WAIT = 50000;

__device__ inline void tally(const TraceTarget& trace, u64 nanoseconds, u32 weight = 1) {
  if (nanoseconds < SHORTEST_TALLIED_WAIT || !trace.ring) return;
  __stwt(&trace.ring->waited, atomicAdd(&trace.counters->waited, nanoseconds * weight) + nanoseconds * weight);
  __stwt(&trace.ring->waits, atomicAdd(&trace.counters->waits, 1) + 1);
}

// The number of the call that is open, or of the next.
__device__ inline u32 call_number(const TraceTarget& trace) {
  return __ldcg(trace.operation == MESSAGES ? &trace.journal->messages : &trace.journal->calls) + 1;
}

// Returns the call's number.
__device__ inline u32 record_beginning(const TraceTarget& trace, u64 time) {
  const u32 call = call_number(trace);
  record(trace, BEGAN, call, trace.ranks, trace.bytes, {time, time, 0});
  return call;
}

// For one thread.
__device__ inline void open_call(const TraceTarget& trace) {
  const u64 time = trace.journal->call_began = now();
  if (is_on(trace)) record_beginning(trace, time);
}

// Sums up a collective's phases, in the shared memory of one block. That block's first warp has a thread for each rank.
struct Stopwatch {
  u32 call;
  u64 began;
  Period sending, receiving, waiting[MAX_RANKS];
  u64 sent[MAX_RANKS], received[MAX_RANKS];
  Entry entries[WARP];

  __device__ void reset() {
    sending = receiving = waiting[threadIdx.x] = {};
    __syncwarp();
  }

  // For a call that an earlier kernel, or another block, has opened.
  __device__ void resume(const TraceTarget& trace) {
    call = call_number(trace);
    began = __ldcg(&trace.journal->call_began);
    sent[threadIdx.x] = received[threadIdx.x] = 0;
    reset();
  }

  // For any one thread of the block, at a time when it would only wait.
  __device__ void open(const TraceTarget& trace, u64 time) {
    began = time;
    call = record_beginning(trace, time);
  }

  // The stream waits for this, so the warp takes its slots at once and sends them over the bus in one piece.
  __device__ void write(const TraceTarget& trace, bool reduces, bool closes) {
    __syncwarp();
    for (u32 base = 0; base < 4 * trace.ranks; base += WARP) {
      const u32 peer = (base + threadIdx.x) / 4;
      const Kind kind = Kind(SEND + threadIdx.x % 4);
      const u64 bytes = kind == SEND ? sent[peer] : kind == RECEIVE || (kind == REDUCE && reduces) ? received[peer] : 0;
      const Period period = kind == SEND ? sending : kind == WAIT ? waiting[peer] : receiving;
      const bool is_own = peer == trace.member;
      // The rank has no phases with itself, so one of those threads has the end of the call.
      const bool has_record = is_own ? closes && kind == SEND : peer < trace.ranks && (kind == WAIT ? period.end : bytes);
      const u32 writers = __ballot_sync(WHOLE_WARP, has_record), place = index_among(writers);
      const u32 first = __shfl_sync(WHOLE_WARP, threadIdx.x ? 0 : atomicAdd(&trace.counters->taken, __popc(writers)), 0);
      if (has_record) {
        entries[place] = entry(trace, first + place, is_own ? ENDED : kind, call, is_own ? trace.ranks : peer,
                               is_own ? trace.bytes : bytes, is_own ? since(began) : period);
      }
      __syncwarp();
      for (u32 index = threadIdx.x; index < 4 * __popc(writers); index += WARP) {
        store_quarter(trace, first + index / 4, index % 4, entries[index / 4].quarters[index % 4]);
      }
      __syncwarp();
    }
    if (closes && threadIdx.x == 0) trace.journal->calls = call;
  }
};

// Times one thread's wait for one peer, if it has a period. The threads of a warp leave a loop together, so each
// looks at the clock inside it.
struct WaitTimer {
  Period* period;
  u64 last = period ? now() : 0;
  bool was_missing = false;

  // After each poll. The time up to the one that ends a wait counts too: another process may have had the GPU for most.
  __device__ void tick(bool is_missing) {
    if (!period) return;
    const u64 time = now();
    if (is_missing || was_missing) period->add(last, time);
    last = time;
    was_missing = is_missing;
  }
};
