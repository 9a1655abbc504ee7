// The GPU's side of a collective between nodes. comm/core/src/cuda/network/ explains the slots and the workers.
#pragma once

#include "work.cuh"

__device__ inline void copy_rows(const RowCopy& copy) {
  constexpr u32 WARPS = WORK_THREADS / WARP;
  if (copy.row_count == 0) return;
  const u32 tiles = (copy.part_bytes + COPY_TILE - 1) / COPY_TILE;
  const u32 parts = (copy.slice_bytes + copy.part_bytes - 1) / copy.part_bytes;
  for (u32 item = blockIdx.x * WARPS + threadIdx.x / WARP; item < copy.row_count * parts * tiles; item += gridDim.x * WARPS) {
    const u32 within = item % tiles * COPY_TILE, part = item / tiles % parts, start = part * copy.part_bytes + within;
    if (start >= copy.slice_bytes) continue;
    const Row row = copy.rows ? copy.rows[item / tiles / parts] : Row{0, copy.only_row};
    u8* in_buffer = copy.buffer + row.block * copy.block_bytes + start;
    u8* in_slot = copy.slot + u64(part) * copy.region_bytes + u64(row.row) * copy.part_bytes + within;
    const u8* from = copy.fills_slot ? in_buffer : in_slot;
    u8* into = copy.fills_slot ? in_slot : in_buffer;
    copy_tile({&from, &into, 1, 1, 0, min(COPY_TILE, min(copy.part_bytes - within, copy.slice_bytes - start))});
  }
}

// Each rank of the node takes part in each slice, and the workers run in their processes.
__device__ inline bool await_workers(const ProxyStep& step) {
  const u64 began = now();
  if (!await(step.control, [&] { return acquire(&step.done->set) ? 0 : step.neighbours; })) return false;
  step.done->set = 0;
  tally(step.control.trace, now() - began);
  return true;
}

// A step that posts or waits has one block.
extern "C" __global__ void __launch_bounds__(WORK_THREADS, 2) rsrun_proxy(const __grid_constant__ ProxyStep step) {
  await_earlier_kernels();
  if (__syncthreads_or(step.control.state->dead)) return;
  if (step.posted && threadIdx.x < step.workers) release(step.posted + threadIdx.x * MAX_RANKS, step.signature);
  __syncthreads();
  if (!__syncthreads_and(!step.done || threadIdx.x || await_workers(step))) return;
  copy_rows(step.copy);
}
