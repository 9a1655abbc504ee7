// What `rsrun tune` runs around the collectives: their data, its checks, and a load to stand for a model.
#pragma once

#include "types.cuh"

__device__ inline u32 random_word(u64 seed, u32 rank, u64 index) {
  u64 mixed = (seed * MAX_RANKS + rank) * 0xD1B54A32D192ED03 + index * 0x9E3779B97F4A7C15;
  mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9;
  return (mixed ^ mixed >> 29) >> 16;
}

template <typename Body>
__device__ inline void for_each_index(u64 count, Body body) {
  for (u64 index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x) body(index);
}

// Whole numbers from `least` to `least + mask`.
extern "C" __global__ void rsrun_fill(void* into, u64 count, NumberEncoding encoding, u32 least, u32 mask, u64 seed, u32 rank) {
  for_each_index(count, [&](u64 index) {
    const u32 value = least + (random_word(seed, rank, index) & mask);
    switch (encoding) {
      case INTEGER8: static_cast<u8*>(into)[index] = value; break;
      case INTEGER32: static_cast<u32*>(into)[index] = value; break;
      case INTEGER64: static_cast<u64*>(into)[index] = value; break;
      case FLOAT16: asm("cvt.rn.f16.u32 %0, %1;" : "=h"(static_cast<u16*>(into)[index]) : "r"(value)); break;
      case BRAIN_FLOAT16: static_cast<u16*>(into)[index] = __float_as_uint(value) >> 16; break;
      case FLOAT32: static_cast<float*>(into)[index] = value; break;
      case FLOAT64: static_cast<double*>(into)[index] = value; break;
    }
  });
}

extern "C" __global__ void rsrun_compare(const u64* one, const u64* other, u64 count, u32* is_wrong) {
  for_each_index(count, [&](u64 index) {
    if (one[index] != other[index]) *is_wrong = 1;
  });
}

// Block `b` of the output is the sum of `summed` ranks' words from `offset` on, beginning with rank `first + b`.
extern "C" __global__ void rsrun_check(const u32* output, u64 count, u32 blocks, u64 offset, u32 first, u32 summed,
                                       u64 seed, u32* is_wrong) {
  for_each_index(count, [&](u64 index) {
    for (u32 block = 0; block < blocks; block++) {
      u32 sum = 0;
      for (u32 rank = first + block; rank < first + block + summed; rank++) sum += random_word(seed, rank, offset + index);
      if (output[block * count + index] != sum) *is_wrong = 1;
    }
  });
}

extern "C" __global__ void rsrun_delay(u32 nanoseconds) { __nanosleep(nanoseconds); }

// Each block of 256 threads makes a tile of 64 by 64 of the square product. Both factors have `depth` rows.
extern "C" __global__ void __launch_bounds__(256) rsrun_product(const float* left, const float* right, float* product, u32 depth) {
  constexpr int TILE = 64, STEP = 16, EACH = 4;
  __shared__ float lefts[STEP][TILE], rights[STEP][TILE];
  const u32 width = gridDim.x * TILE, row = threadIdx.x / 16 * EACH, column = threadIdx.x % 16 * EACH;
  float sums[EACH][EACH] = {};
  for (u32 start = 0; start < depth; start += STEP) {
    for (u32 index = threadIdx.x; index < STEP * TILE; index += blockDim.x) {
      const u32 line = index / TILE, place = index % TILE;
      lefts[line][place] = left[(start + line) * width + blockIdx.y * TILE + place];
      rights[line][place] = right[(start + line) * width + blockIdx.x * TILE + place];
    }
    __syncthreads();
#pragma unroll 4
    for (int line = 0; line < STEP; line++) {
      for (int i = 0; i < EACH; i++) {
        for (int j = 0; j < EACH; j++) sums[i][j] = fmaf(lefts[line][row + i], rights[line][column + j], sums[i][j]);
      }
    }
    __syncthreads();
  }
  for (int i = 0; i < EACH; i++) {
    for (int j = 0; j < EACH; j++) {
      product[(blockIdx.y * TILE + row + i) * width + blockIdx.x * TILE + column + j] = sums[i][j];
    }
  }
}
