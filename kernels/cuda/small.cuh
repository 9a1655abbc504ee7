// Small collectives. In one shot, each thread sends eight bytes to every receiver as packets, and awaits the same eight
// bytes from every sender. In two, it sends them to their owner, and awaits the result. Block 0 checks the headers
// meanwhile. Several calls of one kind may run as one.
#pragma once

#include "collective.cuh"

// So many loads are in flight at once.
constexpr int BATCH = 8;

__device__ __noinline__ u64 load_bytes(const u8* from, u32 bytes) {
  u64 word = 0;
  for (u32 i = 0; i < bytes; i++) word |= u64(from[i]) << 8 * i;
  return word;
}

__device__ __noinline__ void store_bytes(u8* into, u64 word, u32 bytes) {
  for (u32 i = 0; i < bytes; i++) into[i] = word >> 8 * i;
}

__device__ inline bool is_word(const u8* address, u32 bytes) {
  return bytes == 8 && reinterpret_cast<u64>(address) % 8 == 0;
}

__device__ inline u64 load_word(const u8* from, u32 bytes) {
  return is_word(from, bytes) ? __ldcg(reinterpret_cast<const u64*>(from)) : load_bytes(from, bytes);
}

__device__ inline void store_word(u8* into, u64 word, u32 bytes) {
  is_word(into, bytes) ? __stcg(reinterpret_cast<u64*>(into), word) : store_bytes(into, word, bytes);
}

__device__ __noinline__ u64 scale_word(const Arithmetic& arithmetic, u64 word) {
  with_type(arithmetic.data_type, [&](auto type) { Total<decltype(type), u64, 1>::scale(arithmetic, &word); });
  return word;
}

__device__ inline u64 fold_words(const Arithmetic& arithmetic, const u64* words, u32 count) {
  u64 result;
  with_type(arithmetic.data_type, [&](auto type) {
    Total<decltype(type), u64, 1> total = {};
#pragma unroll 1
    for (u32 index = 0; index < count; index++) total.absorb(arithmetic.op, index == 0, words + index);
    total.finish(arithmetic.op, count, &result);
  });
  return result;
}

// Fills in the words of the peers among `senders`.
__device__ inline bool receive_words(const Collective& c, u32 senders, u32 call, u32 index, u64* words, Stopwatch* stopwatch) {
  const u64 began = stopwatch ? now() : 0;
  const Packet* first = packet_slot(c, c.rank, 0, call) + HEADER_PACKETS + index;
  for (u32 base = 0; base < c.ranks; base += BATCH) {
    u32 missing = (senders & ~(1u << c.rank)) >> base & ((1 << BATCH) - 1);
    const bool arrived = await(c.control, [&] {
      Packet seen[BATCH] = {};
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (missing >> i & 1) seen[i] = get(first + (base + i) * c.packets_per_slot);
      }
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (missing >> i & 1 && seen[i].is_of(call)) {
          words[base + i] = seen[i].data();
          missing ^= 1 << i;
          if (stopwatch) stopwatch->waiting[base + i].add(began, now());
        }
      }
      return missing << base;
    });
    if (!arrived) return false;
  }
  return true;
}

// Where one thread's bytes are in the first block of each buffer.
struct Word {
  const u8* input;
  u8* output;
  u32 bytes, block_bytes;
};

__device__ inline Word find_word(const Collective& c, u32 index) {
  return {c.input + 8 * index, c.output + 8 * index, min(8u, u32(c.bytes) - 8 * index), u32(c.bytes)};
}

__device__ inline Word find_word(const Fused& fused, u32 index) {
  u32 found = 0;
  for (u32 step = MAX_FUSED / 2; step; step /= 2) {
    if (found + step < fused.count && fused.calls[found + step].first_word <= index) found += step;
  }
  const FusedCall& call = fused.calls[found];
  const u32 offset = 8 * (index - call.first_word);
  return {call.input + offset, call.output + offset, min(8u, call.bytes - offset), call.bytes};
}

// Fills in what this rank has for each receiver; with no stride, only in its own place.
__device__ inline void load_words(const Collective& c, const Word& word, u64* words) {
  const u32 bytes = word.bytes;
  const u8* from = word.input;
  if (c.input_stride == 0) {
    words[c.rank] = load_word(from, bytes);
    return;
  }
  for (u32 base = 0; base < c.ranks; base += BATCH) {
    u64 batch[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (base + i < c.ranks) batch[i] = load_word(from + (base + i) * word.block_bytes, bytes);
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) words[base + i] = batch[i];
  }
}

// For one warp.
__device__ inline void compare_headers(const Collective& c, u32 call) {
  const u32 peer = threadIdx.x;
  const bool is_peer = peer < c.ranks && peer != c.rank;
  if (is_peer) put(packet_slot(c, peer, c.rank, call) + SIGNATURE, c.signature, call);
  const u64 began = now();
  Packet header[1];
  if (is_peer) await_header(c, peer, call, header, nullptr);
  __syncwarp();
  if (peer == 0) tally(c.control.trace, now() - began);
}

// What a thread has to do in one pass. In two shots a warp's words have one owner: a thread that forwards a result must
// not wait for one that awaits another. So a share's last warp may have idle threads.
struct Item {
  u32 index, owner;
  bool exists;
};

__device__ inline u32 owners(const Collective& c) { return c.ranks - (c.shareless < c.ranks); }

__device__ inline u32 item_count(const Collective& c) {
  return c.is_two_shot ? owners(c) * ((u32(c.share_bytes) / 8 + WARP - 1) / WARP * WARP) : (u32(c.bytes) + 7) / 8;
}

__device__ inline Item item_of(const Collective& c, u32 number) {
  if (!c.is_two_shot) return {number, c.rank, 8 * number < u32(c.bytes)};
  const u32 row = number / WARP / owners(c), turn = number / WARP - row * owners(c);
  const u32 share = u32(c.share_bytes) / 8, within = row * WARP + lane(), index = turn * share + within;
  return {index, turn + (turn >= c.shareless), within < share && 8 * index < u32(c.bytes)};
}

// Sends the words that have been loaded, and stores the result. It returns false after an abort.
template <typename Sent>
__device__ inline bool exchange_word(const Collective& c, u32 call, u32 packet, u32 owner, const Word& word, u64* words,
                                     Stopwatch* stopwatch, Sent when_sent) {
  const auto send = [&](u32 receivers, auto word_for) {
    for (u32 peers = receivers & ~(1u << c.rank); peers; peers &= peers - 1) {
      put(packet_slot(c, __ffs(peers) - 1, c.rank, call) + HEADER_PACKETS + packet, word_for(__ffs(peers) - 1), call);
    }
  };
  const bool forwards = c.is_two_shot && owner == c.rank;
  if (is_sender(c, c.rank)) {
    const u32 first = c.input_stride ? 0 : c.rank, last = c.input_stride ? c.ranks : c.rank + 1;
    for (u32 who = first; c.scales && who < last; who++) words[who] = scale_word(c.arithmetic, words[who]);
    send(c.is_two_shot ? 1u << owner : c.receivers, [&](u32 peer) { return words[c.input_stride ? peer : c.rank]; });
  }
  when_sent();
  // The root of a broadcast is then no receiver.
  if (c.is_two_shot && c.senders == 1u << c.rank) store_word(word.output, words[c.rank], word.bytes);
  if (!is_receiver(c, c.rank) && !forwards) return true;
  if (!receive_words(c, owner == c.rank ? c.senders : 1u << owner, call, packet, words, stopwatch)) return false;
  const u64 began = stopwatch ? now() : 0;
  if (reduces(c) || c.is_two_shot) {
    const u64 result = owner != c.rank ? words[owner]
                       : reduces(c)    ? fold_words(c.arithmetic, words, c.ranks)
                                       : words[__ffs(c.senders) - 1];
    if (forwards) send(c.receivers, [&](u32) { return result; });
    if (is_receiver(c, c.rank)) store_word(word.output, result, word.bytes);
  } else {
    for (u32 senders = c.senders; senders; senders &= senders - 1) {
      const u32 sender = __ffs(senders) - 1;
      store_word(word.output + (c.output_stride ? sender * word.block_bytes : 0), words[sender], word.bytes);
    }
  }
  if (stopwatch) stopwatch->receiving.add(began, now());
  return true;
}

template <typename Buffers>
__device__ inline void run_small(const Collective& c, const Buffers& buffers) {
  u64 words[MAX_RANKS];
  const u32 count = item_count(c), start = (blockIdx.x - 1) * blockDim.x + threadIdx.x;
  Item item = item_of(c, start);
  Word word = find_word(buffers, item.index);
  const bool sends = blockIdx.x > 0 && is_sender(c, c.rank);
  // The first word of each pass stands for all.
  __shared__ Stopwatch shared_stopwatch;
  const bool times = is_on(c.control.trace) && blockIdx.x == 1 && threadIdx.x < WARP;
  if (times) {
    shared_stopwatch.reset();
    note_bytes(c, shared_stopwatch, c.is_two_shot);
  }
  warm(c);
  await_earlier_kernels();
  // Block 0 does so by ending, once all peers have begun. Until then the next kernel could wait for long, and keep
  // another communicator's off the GPU.
  if (blockIdx.x > 0) admit_next_kernel();
  if (sends && item.exists) load_words(c, word, words);
  u32 call;
  if (!enter(c, call)) return;
  if (blockIdx.x == 0) {
    if (threadIdx.x < WARP) compare_headers(c, call);
    return;
  }
  Stopwatch* stopwatch = times && threadIdx.x == 0 ? &shared_stopwatch : nullptr;
  for (u32 number = start; number < count; number += (gridDim.x - 1) * blockDim.x) {
    const u64 began = stopwatch ? now() : 0;
    if (number != start) {
      item = item_of(c, number);
      word = find_word(buffers, item.index);
      if (sends && item.exists) load_words(c, word, words);
    }
    const auto when_sent = [&] {
      if (stopwatch) stopwatch->sending.add(began, now());
      if (stopwatch && number == start) stopwatch->open(c.control.trace, began);
    };
    if (item.exists && !exchange_word(c, call, item.index, item.owner, word, words, stopwatch, when_sent)) return;
  }
  if (times) shared_stopwatch.write(c.control.trace, reduces(c), true);
}

extern "C" __global__ void __launch_bounds__(SMALL_THREADS, 1) rsrun_small(const __grid_constant__ Collective c) {
  run_small(c, c);
}

extern "C" __global__ void __launch_bounds__(SMALL_THREADS, 1) rsrun_fused(const __grid_constant__ Fused fused) {
  run_small(fused.collective, fused);
}
