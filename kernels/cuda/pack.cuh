// Copies the buffers of several calls into one, or back, so that they can run as one call.
#pragma once

#include "work.cuh"

// The grid has a row for each call.
extern "C" __global__ void __launch_bounds__(WORK_THREADS, 2) rsrun_pack(const __grid_constant__ Pack pack) {
  constexpr u32 WARPS = WORK_THREADS / WARP;
  if (__syncthreads_or(pack.state->dead)) return;
  const FusedCall& call = pack.calls[blockIdx.y];
  const u32 tiles = (call.bytes + COPY_TILE - 1) / COPY_TILE;
  for (u32 item = blockIdx.x * WARPS + threadIdx.x / WARP; item < pack.blocks * tiles; item += gridDim.x * WARPS) {
    const u32 block = item / tiles, offset = item % tiles * COPY_TILE;
    u8* packed = pack.packed + block * pack.block_bytes + 8 * call.first_word;
    const u8* from = pack.unpacks ? packed : call.input + block * call.bytes;
    u8* into = pack.unpacks ? call.output + block * call.bytes : packed;
    copy_tile({&from, &into, 1, 1, offset, min(COPY_TILE, call.bytes - offset)});
  }
}
