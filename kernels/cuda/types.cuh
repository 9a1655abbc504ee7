#pragma once

#include "layouts.cuh"

constexpr int WARP = 32;
constexpr u32 WHOLE_WARP = ~0u;
static_assert(MAX_RANKS == WARP);

__device__ inline u32 lane() { return threadIdx.x % WARP; }

// How many of the threads in a ballot come before this one.
__device__ inline u32 index_among(u32 ballot) { return __popc(ballot & ((1u << lane()) - 1)); }
