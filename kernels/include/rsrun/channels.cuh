// Channels, by which a CUDA kernel talks to other ranks. docs/channels.md is the manual. It needs sm_70 and C++11.
//
// Every rank has a buffer of the same size. A place in a peer's buffer is named by the same place in one's own.
//
// A call that returns bool gives false if the channels were aborted before it could finish. A call with a bad argument
// is reported to the host, and does not return until the abort.
#pragma once

#include "state.cuh"

namespace rsrun {

// Room for eight packets of up to 16 bytes each. Every word has 4 bytes of data beside the flag and arrives whole, so
// packets need no signal. Their halves are interleaved, so that eight threads write a whole cache line at a time.
struct alignas(128) Packets {
  detail::u64 halves[2][8][2];
};

// To a rank on the same node. The calling threads move the data themselves.
class MemoryChannel {
 public:
  // The peer's address for a place in the buffer, for ordinary loads and stores. It is not checked.
  template <typename T>
  RSRUN_INLINE T* remote(T* place) const {
    return reinterpret_cast<T*>(detail::u64(place) - detail::u64(state) + detail::u64(theirs));
  }

  // Copies from any local memory to the peer's buffer. `threads` threads share the work, numbered from 0.
  RSRUN_INLINE bool put(void* to, const void* from, size_t bytes, int thread, int threads) const {
    if (!reaches(to, bytes)) return false;
    detail::copy(remote(to), from, bytes, thread, threads);
    return true;
  }

  // Copies from the peer's buffer to any local memory.
  RSRUN_INLINE bool get(void* to, const void* from, size_t bytes, int thread, int threads) const {
    if (!reaches(from, bytes)) return false;
    detail::copy(to, remote(from), bytes, thread, threads);
    return true;
  }

  // For one thread. Once the peer's wait returns, it sees what this thread wrote before, and what this block wrote
  // before its last __syncthreads().
  RSRUN_INLINE bool signal() const {
    if (theirs) detail::release(&theirs->signals[state->rank][index], ++state->signals_sent[peer][index]);
    return theirs != nullptr;
  }

  // For one thread. The n-th wait returns after the peer's n-th signal on the channel with the same index.
  RSRUN_INLINE bool wait() const {
    return theirs && detail::await_signal(state, detail::MEMORY, peer, index, &state->signals[peer][index]);
  }

  // Writes the packet with this number into an inbox in the peer's buffer. The peer must have read the one that was there.
  template <typename T>
  RSRUN_INLINE bool put_packet(Packets* inbox, unsigned number, const T& value, unsigned flag) const {
    static_assert(sizeof(T) <= 16, "a packet holds 16 bytes");
    Packets* to = inbox + number / 8;
    if (!reaches(to, sizeof(Packets))) return false;
    detail::u32 data[4] = {};
    detail::copy_bytes(data, &value, sizeof(T));
    detail::u64 words[4];
    for (int i = 0; i < 4; i++) words[i] = detail::u64(flag) << 32 | data[i];
    detail::store_pair(remote(to)->halves[0][number % 8], words);
    detail::store_pair(remote(to)->halves[1][number % 8], words + 2);
    return true;
  }

  // Waits until the peer has put that packet, with this flag, into one's own inbox. It orders no other memory.
  template <typename T>
  RSRUN_INLINE bool wait_packet(const Packets* inbox, unsigned number, T& value, unsigned flag) const {
    static_assert(sizeof(T) <= 16, "a packet holds 16 bytes");
    const Packets* at = inbox + number / 8;
    detail::u64 words[4] = {};
    const bool has_come = reaches(at, sizeof(Packets)) && detail::await(state, detail::MEMORY, peer, [&] {
      detail::load_pair(at->halves[0][number % 8], words);
      detail::load_pair(at->halves[1][number % 8], words + 2);
      detail::u32 differences = 0;
      for (int i = 0; i < 4; i++) differences |= detail::u32(words[i] >> 32) ^ flag;
      return differences == 0;
    });
    detail::u32 data[4];
    for (int i = 0; i < 4; i++) data[i] = detail::u32(words[i]);
    detail::copy_bytes(&value, data, sizeof(T));
    return has_come;
  }

 private:
  friend class Channels;
  RSRUN_INLINE MemoryChannel(detail::State* state, detail::State* theirs, int peer, int index)
      : state(state), theirs(theirs), peer(peer), index(index) {}

  RSRUN_INLINE bool reaches(const void* place, size_t bytes) const {
    return theirs && detail::check_bounds(state, place, bytes);
  }

  // `theirs` is null if the channel was refused.
  detail::State *state, *theirs;
  int peer, index;
};

// To any other rank. One thread makes each call, and the library moves the data while the kernel goes on.
class PortChannel {
 public:
  // Starts a copy from one's own buffer to the peer's. The source must not change until a flush or the peer's answer.
  RSRUN_INLINE bool put(void* to, const void* from, size_t bytes) const {
    return state && detail::check_bounds(state, to, bytes) && detail::check_bounds(state, from, bytes) &&
           detail::submit(state, detail::PUT, peer, detail::offset_of(state, to), detail::offset_of(state, from), bytes);
  }

  // It arrives after the earlier puts.
  RSRUN_INLINE bool signal() const { return state && detail::submit(state, detail::SIGNAL, peer, index, 0, 0); }

  // The n-th wait returns after the peer's n-th signal on the port channel with the same index.
  RSRUN_INLINE bool wait() const {
    return state && detail::await_signal(state, detail::PORT, peer, index, &state->host->port_signals[peer][index]);
  }

  // Waits until the earlier puts and signals have left this rank.
  RSRUN_INLINE bool flush() const {
    const detail::u64 number = state ? detail::submit(state, detail::FLUSH, peer, 0, 0, 0) : 0;
    return number && detail::await(state, detail::PORT, peer, [&] {
      return detail::acquire(&state->host->requests_done) >= number;
    });
  }

 private:
  friend class Channels;
  RSRUN_INLINE PortChannel(detail::State* state, int peer, int index) : state(state), peer(peer), index(index) {}

  // Null if the channel was refused.
  detail::State* state;
  int peer, index;
};

// A kernel takes a pointer to this. Each index, below MAX_CHANNELS, counts its signals and flags by itself, so blocks
// that run at the same time use different ones.
class Channels {
 public:
  Channels(const Channels&) = delete;

  RSRUN_INLINE int rank() const { return state.rank; }
  RSRUN_INLINE int ranks() const { return state.ranks; }

  RSRUN_INLINE bool has_memory_channel(int peer) { return detail::check_channel(&state, peer, 0) && state.peers[peer]; }

  RSRUN_INLINE MemoryChannel memory(int peer, int index = 0) {
    const bool exists = detail::check_channel(&state, peer, index) &&
                        detail::require(&state, state.peers[peer] != nullptr, detail::NO_MEMORY_CHANNEL, peer);
    return MemoryChannel(&state, exists ? state.peers[peer] : nullptr, peer, index);
  }

  RSRUN_INLINE PortChannel port(int peer, int index = 0) {
    const bool exists = detail::check_channel(&state, peer, index) &&
                        detail::require(&state, peer != state.rank, detail::PORT_TO_SELF, peer);
    return PortChannel(exists ? &state : nullptr, peer, index);
  }

  // For all threads of a block together. The n-th call gives the same flag on every rank. Flags are odd and even in
  // turn, and never 0.
  RSRUN_INLINE unsigned next_flag(int index = 0) {
    if (!detail::check_index(&state, index)) return 1;
    const unsigned last = state.flags[index], flag = last == ~0u ? 2 : last + 1;
    detail::join_block();
    if (detail::leads_block()) state.flags[index] = flag;
    detail::join_block();
    return flag;
  }

 private:
  detail::State state;
};

}  // namespace rsrun
