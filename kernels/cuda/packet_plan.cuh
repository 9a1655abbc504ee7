// Runs the plan of an algorithm file on a small call. Its messages are packets, so no round needs a fence or a flag.
// A block takes the same words of every chunk through all rounds, with a thread for each word of each move.
#pragma once

#include "small.cuh"

// What comes of eight bytes of the input. A partial result of the narrowest types fills all of it.
struct Value {
  u64 words[4];
};

// Values are passed in registers. Behind a reference they would be stored byte by byte, and ptxas 12.2 takes the store
// of a half's low byte for a conversion to an integer.
__device__ __noinline__ Value absorb(const Arithmetic& arithmetic, bool is_first, bool is_wide, Value value, Value sum) {
  with_type(arithmetic.data_type, [&](auto type) {
    Total<decltype(type), u64, 1> total, next;
    memcpy(total.total, &sum, sizeof(total.total));
    is_wide ? void(memcpy(next.total, &value, sizeof(next.total))) : next.widen(value.words, next.total);
    total.combine(arithmetic.op, is_first, next.total);
    memcpy(&sum, total.total, sizeof(total.total));
  });
  return sum;
}

__device__ __noinline__ u64 narrow(const Arithmetic& arithmetic, u32 ranks, Value sum) {
  u64 result;
  with_type(arithmetic.data_type, [&](auto type) {
    Total<decltype(type), u64, 1> total;
    memcpy(total.total, &sum, sizeof(total.total));
    total.finish(arithmetic.op, ranks, &result);
  });
  return result;
}

// One word of every chunk.
struct Column {
  const PacketPlan& plan;
  const Collective& c;
  u32 call, index, count;

  template <typename Body>
  __device__ void each_word(Operand operand, Body body) const {
#pragma unroll
    for (u32 word = 0; word < 4; word++) {
      if (word < (operand.is_wide ? plan.widening : 1)) body(word);
    }
  }

  __device__ u32 bytes() const { return min(8u, u32(c.bytes) - 8 * index); }
  __device__ u64 in_buffer(Operand operand) const { return operand.index * c.bytes + 8 * index; }
  __device__ u64* in_scratch(Operand operand) const { return plan.scratch + operand.index * plan.widening * count + index; }
  __device__ Packet* in_slot(u32 receiver, u32 sender, Operand operand) const {
    return packet_slot(c, receiver, sender, call) + HEADER_PACKETS + operand.index * plan.message_widening * count + index;
  }

  __device__ bool read(Operand from, Value& value) const {
    if (from.storage == FROM_PEER) {
      const Packet* first = in_slot(c.rank, from.peer, from);
      return await(c.control, [&] {
        bool is_whole = true;
        each_word(from, [&](u32 word) {
          const Packet seen = get(first + word * count);
          value.words[word] = seen.data();
          is_whole &= seen.is_of(call);
        });
        return is_whole ? 0 : 1u << from.peer;
      });
    }
    if (from.storage == IN_SCRATCH) {
      each_word(from, [&](u32 word) { value.words[word] = in_scratch(from)[word * count]; });
    } else {
      value.words[0] = load_word((from.storage == IN_INPUT ? c.input : c.output) + in_buffer(from), bytes());
      if (from.storage == IN_INPUT && c.scales) value.words[0] = scale_word(c.arithmetic, value.words[0]);
    }
    return true;
  }

  __device__ void write(Operand into, const Value& value) const {
    if (into.storage == IN_OUTPUT) return store_word(c.output + in_buffer(into), value.words[0], bytes());
    each_word(into, [&](u32 word) {
      if (into.storage == TO_PEER) {
        put(in_slot(into.peer, c.rank, into) + word * count, value.words[word], call);
      } else {
        in_scratch(into)[word * count] = value.words[word];
      }
    });
  }

  __device__ bool perform(const Move& move, const Operand* sources, bool reduces) const {
    Value value = {}, sum = {};
    for (u32 source = 0; source < move.source_count; source++) {
      if (!read(sources[source], value)) return false;
      if (reduces) sum = absorb(c.arithmetic, source == 0, sources[source].is_wide, value, sum);
    }
    if (reduces && !move.into.is_wide) sum.words[0] = narrow(c.arithmetic, c.ranks, sum);
    if (reduces) value = sum;
    write(move.into, value);
    return true;
  }
};

extern "C" __global__ void __launch_bounds__(SMALL_THREADS, 1) rsrun_packet_plan(const __grid_constant__ PacketPlan plan) {
  __shared__ u64 tables[TABLE_BYTES / 8];
  const Collective& c = plan.collective;
  for (u32 word = threadIdx.x; blockIdx.x > 0 && word < plan.table_words; word += blockDim.x) tables[word] = plan.tables[word];
  warm(c);
  await_earlier_kernels();
  if (blockIdx.x > 0) admit_next_kernel();
  u32 call;
  if (!enter(c, call)) return;
  if (blockIdx.x == 0) {
    if (threadIdx.x < WARP) compare_headers(c, call);
    return;
  }
  const HalfRound* halves = reinterpret_cast<const HalfRound*>(tables);
  const Move* moves = reinterpret_cast<const Move*>(halves + plan.half_count);
  const Operand* sources = reinterpret_cast<const Operand*>(moves + plan.move_count);
  const u32 count = (c.bytes + 7) / 8, first = (blockIdx.x - 1) * plan.words_per_block;
  const u32 words = min(plan.words_per_block, count - first);
  for (const HalfRound* half = halves; half < halves + plan.half_count; half++) {
    bool fine = true;
    for (u32 item = threadIdx.x; fine && item < half->move_count * words; item += blockDim.x) {
      const Move& move = moves[half->first_move + item / words];
      fine = Column{plan, c, call, first + item % words, count}.perform(move, sources + move.first_source, half->reduces);
    }
    if (!__syncthreads_and(fine)) return;
  }
}
