// Runs the plan of an algorithm file. Each block takes slices of the chunks through all rounds, over a lane of its own.
//
// A round's messages to one peer fill that lane's slot together. Both ends have them in the same round, so a slot is
// free once the peer has finished an earlier round, and the ranks in the earliest round can always go on.
#pragma once

#include "flag.cuh"
#include "work.cuh"

constexpr u32 TILE_ELEMENTS = 1024;
constexpr int AT_ONCE = 8;

template <typename> constexpr bool is_common = false;
template <typename T> constexpr bool is_common<Type<T, float>> = sizeof(T) > 1;

// The same elements of every chunk, for one warp.
struct Stretch {
  const Plan& plan;
  u64 slice_start;
  u32 start, count;

  __device__ u32 size_of(Operand operand) const { return operand.is_wide ? plan.wide_size : plan.size; }

  __device__ u8* in_buffer(u8* buffer, u32 index) const {
    return buffer + (index * plan.chunk + slice_start + start) * plan.size;
  }

  __device__ u8* address(Operand operand) const {
    u8* slots = plan.scratch + blockIdx.x * SCRATCH_BYTES;
    u32 index = operand.index;
    if (operand.storage == IN_OUTPUT) return in_buffer(plan.output, index);
    if (operand.storage == IN_INPUT && !plan.staged_chunks) return in_buffer(plan.input, index);
    if (operand.storage == IN_INPUT) index += plan.partial_chunks;
    if (operand.storage == TO_PEER) slots = plan.to[operand.peer].lanes + blockIdx.x * LANE_BYTES;
    if (operand.storage == FROM_PEER) slots = plan.from[operand.peer].lanes + blockIdx.x * LANE_BYTES;
    return slots + index * plan.slice * plan.wide_size + start * size_of(operand);
  }

  __device__ void copy(const u8* from, u8* into, u32 size) const { copy_tile({&from, &into, 1, 1, 0, count * size}); }

  template <typename Type>
  __device__ void scale(const u8* from, u8* into) const {
    using Narrow = typename Bits<sizeof(typename Type::T)>::Unit;
    for (u32 first = lane(); first < count; first += WARP) {
      Narrow units[1];
      load(units, from, first, count);
      Total<Type, Narrow, 1>::scale(plan.arithmetic, units);
      store(units, into, first, count);
    }
  }

  // Only what goes into the output is rounded, and that covers all ranks. A thread loads `WIDTH` elements in one piece.
  template <typename Type, int WIDTH>
  __device__ void fold(const Move& move) const {
    using Wide = typename Type::Wide;
    using Unit = typename Bits<WIDTH * sizeof(typename Type::T)>::Unit;
    using WideUnit = typename Bits<WIDTH * sizeof(Wide)>::Unit;
    constexpr bool WIDENS = sizeof(WideUnit) > sizeof(Unit);
    constexpr int N = sizeof(Unit) == 1 ? AT_ONCE / 2 : AT_ONCE;
    const Operator op = plan.arithmetic.op;
    const u32 unit_count = count / WIDTH;
#pragma unroll 1
    for (u32 first = lane(); first < unit_count; first += N * WARP) {
      Total<Type, Unit, N> total = {};
      Unit units[N];
      WideUnit wide_units[N];
#pragma unroll 1
      for (u32 index = 0; index < move.source_count; index++) {
        const Operand source = plan.sources[move.first_source + index];
        Wide values[N * WIDTH];
        if (WIDENS && source.is_wide) {
          load(wide_units, address(source), first, unit_count);
          memcpy(values, wide_units, sizeof(values));
        } else {
          load(units, address(source), first, unit_count);
          total.widen(units, values);
        }
        total.combine(op, index == 0, values);
      }
      if (move.into.is_wide) {
        memcpy(wide_units, total.total, sizeof(wide_units));
        store(wide_units, address(move.into), first, unit_count);
      } else {
        total.finish(op, plan.ranks, units);
        store(units, address(move.into), first, unit_count);
      }
    }
  }

  // Only the types of gradients get wide loads, since the driver has to compile each.
  __device__ void fold(const Move& move) const {
    const u64 buffers = reinterpret_cast<u64>(plan.input) | reinterpret_cast<u64>(plan.output);
    const bool is_aligned = buffers % 16 == 0 && (plan.chunk | plan.slice) % 4 == 0;
    with_type(plan.arithmetic.data_type, [&](auto type) {
      using Type = decltype(type);
      if constexpr (is_common<Type>) {
        if (is_aligned) return fold<Type, 4>(move);
      }
      fold<Type, 1>(move);
    });
  }
};

// Shares out the tiles of so many items among the block's warps.
template <typename Body>
__device__ inline void for_each_stretch(const Plan& plan, u64 slice_start, u32 items, Body body) {
  const u32 count = min(u64(plan.slice), plan.chunk - slice_start), tiles = (count + TILE_ELEMENTS - 1) / TILE_ELEMENTS;
  for (u32 index = threadIdx.x / WARP; index < items * tiles; index += WORK_THREADS / WARP) {
    const u32 start = index % tiles * TILE_ELEMENTS;
    body(index / tiles, Stretch{plan, slice_start, start, min(TILE_ELEMENTS, count - start)});
  }
  __syncthreads();
}

__device__ inline void stage_input(const Plan& plan, u64 slice_start) {
  for_each_stretch(plan, slice_start, plan.staged_chunks, [&](u32 chunk, const Stretch& stretch) {
    u8 *from = stretch.in_buffer(plan.input, chunk), *into = stretch.address({chunk, IN_INPUT});
    if (!plan.scales) return stretch.copy(from, into, plan.size);
    with_type(plan.arithmetic.data_type, [&](auto type) { stretch.scale<decltype(type)>(from, into); });
  });
}

// `stopwatch` is null except in the warp that times the call.
__device__ inline bool run_half(const Plan& plan, const HalfRound& half, u64 slice_start, Stopwatch* stopwatch) {
  const u32 peer = threadIdx.x % WARP, messages = threadIdx.x < WARP ? half.messages[peer] : 0;
  const MessageChannel& channel = (half.sends ? plan.to : plan.from)[peer];
  Flag *awaited = channel.awaited + blockIdx.x, *signalled = channel.signalled + blockIdx.x;
  Period* waiting = stopwatch ? &stopwatch->waiting[peer] : nullptr;
  const u64 expected = half.sends ? NO_SIGNATURE : plan.signature;
  if (!__syncthreads_and(!messages || await_flag(plan.control, channel.peer, awaited, expected, waiting))) return false;
  const u64 began = stopwatch ? now() : 0;
  for_each_stretch(plan, slice_start, half.move_count, [&](u32 index, const Stretch& stretch) {
    const Move move = plan.moves[half.first_move + index];
    if (half.reduces) return stretch.fold(move);
    stretch.copy(stretch.address(plan.sources[move.first_source]), stretch.address(move.into), stretch.size_of(move.into));
  });
  if (messages) hand_over(awaited, signalled, plan.signature, half.sends ? messages * plan.slice * plan.wide_size : 0);
  if (stopwatch && peer == 0) (half.sends ? stopwatch->sending : stopwatch->receiving).add(began, now());
  if (stopwatch && slice_start == 0) (half.sends ? stopwatch->sent : stopwatch->received)[peer] += messages * plan.chunk * plan.size;
  return true;
}

// The call has been opened, and the ranks have compared it.
extern "C" __global__ void __launch_bounds__(WORK_THREADS, 1) rsrun_plan(const __grid_constant__ Plan plan) {
  __shared__ Stopwatch shared_stopwatch;
  if (__syncthreads_or(plan.control.state->dead)) return;
  const TraceTarget& trace = plan.control.trace;
  Stopwatch* stopwatch = is_on(trace) && blockIdx.x == 0 && threadIdx.x < WARP ? &shared_stopwatch : nullptr;
  if (stopwatch) stopwatch->resume(trace);
  bool reduces = false;
  for (u64 start = blockIdx.x * plan.slice; start < plan.chunk; start += gridDim.x * plan.slice) {
    stage_input(plan, start);
    for (u32 index = 0; index < plan.half_count; index++) {
      if (!run_half(plan, plan.halves[index], start, stopwatch)) return;
      reduces |= plan.halves[index].reduces;
    }
  }
  if (stopwatch) stopwatch->write(trace, reduces, true);
}
