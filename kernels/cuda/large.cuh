// Large collectives. If every rank's header offers its buffers, the ranks work straight on each other's. Otherwise
// the data is pipelined through their inboxes in chunks.
//
// A block only ever waits for the blocks with its own number on the peers. Its first warp plans each step's work,
// with a thread for each rank.
#pragma once

#include "collective.cuh"
#include "work.cuh"

// The blocks of threads that work on a call, and this one's number among them.
struct Team {
  u32 member, size;
};

// Makes lists of the pointers of those threads that have one.
__device__ inline void plan_fold(Fold& fold, u64 bytes, const u8* source, u8* target, int scaled_source) {
  const u32 sources = __ballot_sync(WHOLE_WARP, source != nullptr);
  const u32 targets = __ballot_sync(WHOLE_WARP, target != nullptr);
  if (source) fold.sources[index_among(sources)] = source;
  if (target) fold.targets[index_among(targets)] = target;
  if (lane() > 0) return;
  fold.bytes = sources && targets ? bytes : 0;
  fold.source_count = __popc(sources);
  fold.target_count = __popc(targets);
  fold.scaled_source = scaled_source;
}

// Each thread has two copies, either of which may be empty. The first ones are scaled if the call scales.
__device__ inline void plan_copies(const Collective& c, Work& work, ByteCopy first, ByteCopy second, u64 longest) {
  const u32 firsts = __ballot_sync(WHOLE_WARP, first.bytes > 0), seconds = __ballot_sync(WHOLE_WARP, second.bytes > 0);
  if (first.bytes) work.copies[index_among(firsts)] = first;
  if (second.bytes) work.copies[__popc(firsts) + index_among(seconds)] = second;
  if (lane() > 0) return;
  work.copy_count = __popc(firsts) + __popc(seconds);
  work.scaled_copies = c.scales ? __popc(firsts) : 0;
  work.longest_copy = longest;
}

// The offer is that of this thread's rank.
__device__ inline void plan_direct(const Collective& c, Work& work, Offer offer) {
  const u8* input = reinterpret_cast<u8*>(offer.input);
  u8* output = reinterpret_cast<u8*>(offer.output);
  const u32 who = lane(), me = c.rank;
  const Part own = part_of(c, me);
  const u8* source = nullptr;
  u8* target = nullptr;
  ByteCopy copy = {};
  if (c.pattern == SHARES) {
    if (is_sender(c, who)) source = input + own.start;
    if (is_receiver(c, who)) target = output + own.start;
  } else if (c.pattern == GATHERS) {
    if (who == me) source = input;
    if (is_receiver(c, who)) target = output + me * c.output_stride;
  } else if (reduces(c)) {
    if (is_sender(c, who)) source = input + me * c.input_stride;
    if (who == me) target = output;
  } else if (c.input_stride == 0) {
    // The senders push to the one receiver, so that all ranks share the work.
    if (is_receiver(c, who)) copy = {output + me * c.output_stride, c.input, c.bytes};
  } else if (is_sender(c, who)) {
    copy = {c.output + who * c.output_stride, input + me * c.input_stride, c.bytes};
  }
  plan_fold(work.fold, own.bytes, source, target, -1);
  plan_copies(c, work, copy, {}, c.bytes);
}

// A chunk goes through up to three stages, one in each step and with a barrier between: the senders push it to its
// owner, the owner folds or copies it, and the receivers pull the result from the owner's own slot. A slot is written
// every other step and read in the step between.
__device__ inline void plan_staged(const Collective& c, Team team, Work& work, int step) {
  const u32 who = lane(), me = c.rank;
  const bool is_peer = who < c.ranks && who != me;
  const auto chunk_of = [&](u32 owner, int chunk) -> Part {
    const Part part = part_of(c, owner);
    const u64 offset = (u64(chunk) * team.size + team.member) * c.chunk_bytes;
    if (chunk < 0 || offset >= part.bytes) return {};
    return {part.start + offset, min(u64(c.chunk_bytes), part.bytes - offset)};
  };
  const auto slot = [&](u32 owner, u32 writer, int chunk) {
    return c.inboxes[owner] + c.staging_offset + ((blockIdx.x * 2 + (chunk & 1)) * c.ranks + writer) * c.slot_bytes;
  };

  ByteCopy push = {}, collect = {};
  if (is_peer && c.pattern != GATHERS && is_sender(c, me) && (c.pattern == SHARES || is_receiver(c, who))) {
    const Part chunk = chunk_of(who, step);
    push = {slot(who, me, step), c.input + who * c.input_stride + chunk.start, chunk.bytes};
  }

  const Part own = chunk_of(me, step - 1);
  const u8* pushed = who == me ? c.input + me * c.input_stride + own.start : slot(me, who, step - 1);
  const u8* source = nullptr;
  u8* target = nullptr;
  if (c.pattern == PAIRS && !reduces(c) && !c.scales) {
    if (is_sender(c, who) && is_receiver(c, me)) collect = {c.output + who * c.output_stride + own.start, pushed, own.bytes};
  } else {
    if (c.pattern == GATHERS ? who == me : is_sender(c, who)) source = pushed;
    if (who == 0 && is_receiver(c, me)) target = c.output + me * c.output_stride + own.start;
    if (who == 1 && c.pattern != PAIRS) target = slot(me, me, step - 1);
  }

  if (is_peer && c.pattern != PAIRS && is_receiver(c, me)) {
    const Part chunk = chunk_of(who, step - 2);
    collect = {c.output + who * c.output_stride + chunk.start, slot(who, who, step - 2), chunk.bytes};
  }
  plan_fold(work.fold, own.bytes, source, target, c.scales ? int(me) : -1);
  plan_copies(c, work, push, collect, c.chunk_bytes);
}

__device__ inline int first_step(const Collective& c) { return c.pattern == GATHERS; }
__device__ inline int last_step(const Collective& c) { return c.chunks + (c.pattern != PAIRS); }

// While the first warp waits for the peers, the others bring the start of a chunk's input into the cache.
__device__ inline void prefetch_input(const Collective& c, bool direct, int chunk) {
  constexpr u32 LINE_BYTES = 128, BYTES = 128 << 10;
  if (!is_sender(c, c.rank)) return;
  const u32 owners = c.pattern == GATHERS ? 1 : c.ranks;
  const u32 bytes = min(BYTES / owners / LINE_BYTES * LINE_BYTES, c.chunk_bytes);
  const u64 start = direct ? blockIdx.x * bytes : (u64(chunk) * gridDim.x + blockIdx.x) * c.chunk_bytes;
  for (u32 line = threadIdx.x - WARP; line < owners * bytes / LINE_BYTES; line += WORK_THREADS - WARP) {
    const u32 owner = line % owners;
    const Part part = part_of(c, owner);
    const u64 offset = start + line / owners * LINE_BYTES;
    const u8* address = c.input + owner * c.input_stride + part.start + offset;
    if (offset < part.bytes) asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
  }
}

// The first warp's half of a barrier between this block and its peers.
struct Barrier {
  const Collective& c;
  u64 passed;
  Period* waiting;

  __device__ bool is_peer() const { return lane() < c.ranks && lane() != c.rank; }
  __device__ u64* flag(u32 owner, u32 writer) const {
    return reinterpret_cast<u64*>(c.inboxes[owner]) + blockIdx.x * MAX_RANKS + writer;
  }

  __device__ void arrive() {
    passed++;
    if (is_peer()) release(flag(lane(), c.rank), passed);
  }

  __device__ bool wait() const {
    return !is_peer() || await(c.control, [&] { return acquire(flag(c.rank, lane())) >= passed ? 0 : 1u << lane(); }, waiting);
  }

  // After an abort, a peer that has begun may still be writing to this rank's buffers. It arrives soon, or is dead.
  __device__ void wait_despite_abort() const {
    constexpr long long MOST_CYCLES = 1ll << 31;
    if (wait()) return;
    const long long began = clock64();
    while (acquire(flag(c.rank, lane())) < passed && clock64() - began < MOST_CYCLES) {}
  }

  // Shows only that the peers' blocks are running, and so needs no release.
  __device__ void greet() {
    passed++;
    if (is_peer()) *static_cast<volatile u64*>(flag(lane(), c.rank)) = passed;
    wait();
  }
};

// Learns the buffers of this thread's rank. The fence and the acquire make what earlier kernels wrote to them visible,
// and keep this call's writes behind those kernels' reads. The inboxes need neither: a header comes from a rank whose
// last kernel has ended, so its loads from them have returned, and its stores were released by a barrier.
__device__ inline bool exchange_headers(const Collective& c, u32 call, Offer& offer, Period* waiting) {
  auto& [input, output] = offer;
  const u32 peer = lane();
  if (peer >= c.ranks || peer == c.rank) return true;
  if (blockIdx.x == 0) {
    Packet* header = packet_slot(c, peer, c.rank, call);
    if (input != UNREACHABLE) asm volatile("fence.acq_rel.sys;" ::: "memory");
    put(header + INPUT, input, call);
    put(header + OUTPUT, output, call);
    put(header + SIGNATURE, c.signature, call);
  }
  Packet header[3];
  if (!await_header(c, peer, call, header, waiting)) return false;
  input = header[INPUT].data();
  output = header[OUTPUT].data();
  if (input != UNREACHABLE) acquire(&packet_slot(c, c.rank, peer, call)[SIGNATURE].low);
  return true;
}

// After an abort the program may reuse its buffers, so a peer that comes late must not find them on offer.
__device__ inline void withdraw_header(const Collective& c, u32 call) {
  if (threadIdx.x < c.ranks && threadIdx.x != c.rank) {
    put(packet_slot(c, threadIdx.x, c.rank, call) + INPUT, 0, call - 1);
  }
}

extern "C" __global__ void __launch_bounds__(WORK_THREADS, 1) rsrun_large(const __grid_constant__ Large large) {
  __shared__ Work work;
  __shared__ u32 taken;
  __shared__ Stopwatch stopwatch;
  const Collective& c = large.collective;
  Offer offer = threadIdx.x < c.ranks ? large.offers[threadIdx.x] : Offer{};
  warm(c, large.offers[0].input);
  await_earlier_kernels();
  const bool plans = threadIdx.x < WARP;
  // Block 0 has a fence before its header, which would wait for a record to cross the bus.
  const bool is_timed = is_on(c.control.trace) && blockIdx.x == (gridDim.x > 1), times = is_timed && plans;
  Barrier barrier = {c, c.control.state->barriers[blockIdx.x], times ? &stopwatch.waiting[lane()] : nullptr};
  u32 call;
  if (!enter(c, call)) return;
  if (times) stopwatch.reset();

  const u64 arrived = now();
  if (is_timed && threadIdx.x / WARP == 1) {
    note_bytes(c, stopwatch, c.pattern == SHARES);
    if (lane() == 0) stopwatch.open(c.control.trace, arrived);
  }
  if (!plans) prefetch_input(c, large.offers[0].input != UNREACHABLE, 0);
  const bool agreed = !plans || exchange_headers(c, call, offer, barrier.waiting);
  if (!__syncthreads_and(agreed)) return withdraw_header(c, call);
  if (blockIdx.x == 0 && threadIdx.x == 0) tally(c.control.trace, now() - arrived);
  const bool direct = __syncthreads_and(offer.input != UNREACHABLE);
  const int first = first_step(c), last = direct ? first : last_step(c);
  for (int step = first; step <= last; step++) {
    bool fine = true;
    if (plans) {
      if (step > first) barrier.arrive();
      direct ? plan_direct(c, work, offer) : plan_staged(c, {blockIdx.x, gridDim.x}, work, step);
      taken = 0;
      if (step > first) fine = barrier.wait();
    } else if (step > first) {
      prefetch_input(c, false, step - first);
    }
    if (!__syncthreads_and(fine)) return;
    // One pass sends, receives and reduces for all peers.
    if (times && lane() == 0) stopwatch.receiving.begin = now();
    if (plans && direct) barrier.greet();
    perform(work, c.arithmetic, direct ? blockIdx.x : 0, direct ? gridDim.x : 1, &taken);
    __syncthreads();
    if (times && lane() == 0) {
      stopwatch.sending.add(stopwatch.receiving.begin, now());
      stopwatch.receiving = stopwatch.sending;
    }
  }
  // Its blocks wait on multiprocessors. Any sooner, they could keep a peer's off a shared GPU, or the computation.
  admit_next_kernel();
  if (!plans) return;
  // The buffers are the program's again once no peer reads or writes them.
  if (direct) {
    barrier.arrive();
    barrier.wait_despite_abort();
  }
  if (threadIdx.x == 0) c.control.state->barriers[blockIdx.x] = barrier.passed;
  if (times) stopwatch.write(c.control.trace, reduces(c), true);
}
