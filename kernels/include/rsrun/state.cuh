// What kernels share with the library, and how they wait. It is no part of the interface of <rsrun/channels.cuh>.
//
// comm/core/src/channels/state.rs has the same structures. A change to them needs a new RSRUN_CHANNELS_VERSION.
#pragma once

#include "channels.h"
#include "primitives.cuh"

namespace rsrun {

constexpr int MAX_RANKS = 64;
// Of each kind, to each peer.
constexpr int MAX_CHANNELS = 256;

namespace detail {

constexpr u64 BUFFER_OFFSET = 320 << 10;
constexpr u64 QUEUE_SLOTS = 1024, TRACE_SLOTS = 4096;
// In nanoseconds. A look at the host crosses the bus, so a waiting thread seldom takes one.
constexpr u64 BETWEEN_LOOKS = 500000, LONG_WAIT = 500000000, SHORTEST_TRACED_WAIT = 5000;
constexpr int UNTIMED_POLLS = 16;

enum Kind : u32 { MEMORY, PORT };
enum Action : u32 { PUT, SIGNAL, FLUSH };
enum Fault : u32 { NO_FAULT, BAD_PEER, BAD_INDEX, NO_MEMORY_CHANNEL, PORT_TO_SELF, OUT_OF_BOUNDS };

// The `number` of this and the next counts from 1, and is written last.
struct Request {
  u64 number;
  u32 action, peer;
  // A signal has its channel's index in `to`.
  u64 to, from, bytes;
};

struct TracedWait {
  u64 number, peer, begin, end;
};

// In pinned host memory.
struct HostState {
  // Every version begins with these two.
  u32 is_aborted, other_version;
  u32 fault, unused;
  long long fault_details[2];
  // A thread in a long wait keeps setting this, and the host keeps clearing it.
  u32 is_awaited[2][MAX_RANKS];
  u64 requests_done;
  Request requests[QUEUE_SLOTS];
  TracedWait waits[TRACE_SLOTS];
  u32 port_signals[MAX_RANKS][MAX_CHANNELS];
};

// In device memory, before the buffer. All counts are here and none is a kernel's argument, so graphs can be replayed.
struct State {
  // Every version begins with these five.
  u32 version;
  int rank, ranks;
  u32 is_traced;
  HostState* host;
  u64 bytes;
  // Null for a peer whose memory is out of reach.
  State* peers[MAX_RANKS];

  // The library leaves the rest as zeros.
  u64 has_seen_abort, faults, requests, waits, traced_until[MAX_RANKS];
  u32 flags[MAX_CHANNELS];
  u32 signals_sent[MAX_RANKS][MAX_CHANNELS], signals[MAX_RANKS][MAX_CHANNELS];
  u32 signals_taken[2][MAX_RANKS][MAX_CHANNELS];
};
static_assert(sizeof(State) <= BUFFER_OFFSET, "the state reaches into the buffer");

// A thread that has failed stays until the abort, because the program would go on with an output that is not valid.
RSRUN_COLD void await_abort(HostState* host) {
  while (!load(&host->is_aborted)) pause();
}

RSRUN_COLD void fail(State* state, Fault fault, long long first, long long second) {
  if (take_number(&state->faults) == 0) {
    state->host->fault_details[0] = first;
    state->host->fault_details[1] = second;
    release(&state->host->fault, u32(fault));
  }
  await_abort(state->host);
}

RSRUN_INLINE bool require(State* state, bool holds, Fault fault, long long first, long long second = 0) {
  if (!holds) fail(state, fault, first, second);
  return holds;
}

RSRUN_INLINE bool check_index(State* state, int index) {
  if (state->version == RSRUN_CHANNELS_VERSION) return require(state, u32(index) < u32(MAX_CHANNELS), BAD_INDEX, index);
  store(&state->host->other_version, u32(RSRUN_CHANNELS_VERSION));
  await_abort(state->host);
  return false;
}

RSRUN_INLINE bool check_channel(State* state, int peer, int index) {
  return check_index(state, index) && require(state, u32(peer) < u32(state->ranks), BAD_PEER, peer);
}

RSRUN_INLINE u64 offset_of(const State* state, const void* place) { return u64(place) - u64(state) - BUFFER_OFFSET; }

RSRUN_INLINE bool check_bounds(State* state, const void* place, u64 bytes) {
  const u64 offset = offset_of(state, place);
  return require(state, offset <= state->bytes && bytes <= state->bytes - offset, OUT_OF_BOUNDS, offset, bytes);
}

// Many threads wait for a peer at once, so each records only the time that no other has.
RSRUN_COLD void trace_wait(State* state, int peer, u64 begin, u64 shortest) {
  const u64 end = nanoseconds();
  if (end < begin + shortest || end < load(&state->traced_until[peer]) + shortest) return;
  const u64 traced = exchange(&state->traced_until[peer], end);
  if (end < traced + shortest) return;
  const u64 number = take_number(&state->waits);
  TracedWait* wait = &state->host->waits[number % TRACE_SLOTS];
  wait->peer = peer;
  wait->begin = begin > traced ? begin : traced;
  wait->end = end;
  release(&wait->number, number + 1);
}

// Returns whether to go on waiting.
RSRUN_COLD bool look_at_host(State* state, Kind kind, int peer, u64 begin) {
  if (load(&state->host->is_aborted)) {
    store(&state->has_seen_abort, u64(1));
    return false;
  }
  if (nanoseconds() - begin > LONG_WAIT) {
    store(&state->host->is_awaited[kind][peer], u32(1));
    // A wait that never ends is in the trace too.
    if (state->is_traced) trace_wait(state, peer, begin, LONG_WAIT);
  }
  return true;
}

// Returns false if the channels are aborted first.
template <typename Condition>
RSRUN_INLINE bool await(State* state, Kind kind, int peer, Condition has_come) {
  RSRUN_NOT_UNROLLED
  for (int polls = 0; polls < UNTIMED_POLLS; polls++) {
    if (has_come()) return true;
  }
  if (load(&state->has_seen_abort)) return false;
  const u64 begin = nanoseconds();
  bool may_wait = true;
  for (u64 looked = begin; may_wait && !has_come();) {
    if (nanoseconds() - looked < BETWEEN_LOOKS) continue;
    may_wait = look_at_host(state, kind, peer, begin);
    looked = nanoseconds();
  }
  if (state->is_traced) trace_wait(state, peer, begin, SHORTEST_TRACED_WAIT);
  return may_wait;
}

RSRUN_INLINE bool await_signal(State* state, Kind kind, int peer, int index, const u32* signals) {
  const u32 wanted = ++state->signals_taken[kind][peer][index];
  // The counts wrap around.
  return await(state, kind, peer, [=] { return int(acquire(signals) - wanted) >= 0; });
}

// Hands a request to the library's thread. Returns its number, or 0 after an abort.
RSRUN_INLINE u64 submit(State* state, Action action, int peer, u64 to, u64 from, u64 bytes) {
  HostState* host = state->host;
  const u64 number = take_number(&state->requests) + 1;
  if (!await(state, PORT, peer, [=] { return number <= acquire(&host->requests_done) + QUEUE_SLOTS; })) return 0;
  Request* request = &host->requests[(number - 1) % QUEUE_SLOTS];
  request->action = action;
  request->peer = peer;
  request->to = to;
  request->from = from;
  request->bytes = bytes;
  release(&request->number, number);
  return number;
}

template <int BYTES>
struct alignas(BYTES) Unit {
  char bytes[BYTES];
};

template <int BYTES>
RSRUN_INLINE void copy_units(char* to, const char* from, u64 bytes, u64 thread, u64 threads) {
  for (u64 i = thread; i < bytes / BYTES; i += threads) {
    reinterpret_cast<Unit<BYTES>*>(to)[i] = reinterpret_cast<const Unit<BYTES>*>(from)[i];
  }
  for (u64 i = bytes - bytes % BYTES + thread; i < bytes; i += threads) to[i] = from[i];
}

RSRUN_INLINE void copy(void* to, const void* from, u64 bytes, u64 thread, u64 threads) {
  char* target = static_cast<char*>(to);
  const char* source = static_cast<const char*>(from);
  const u64 low_bits = u64(to) | u64(from);
  if (low_bits % 16 == 0) {
    copy_units<16>(target, source, bytes, thread, threads);
  } else if (low_bits % 4 == 0) {
    copy_units<4>(target, source, bytes, thread, threads);
  } else {
    copy_units<1>(target, source, bytes, thread, threads);
  }
}

}  // namespace detail
}  // namespace rsrun
