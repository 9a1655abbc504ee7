// Moving and combining data. Work is cut into tiles, each for one warp, in which every thread has eight loads in
// flight: that is what lets a few blocks fill the memory system.
#pragma once

#include "arithmetic.cuh"

constexpr u32 COPY_TILE = 8 * WARP * sizeof(uint4);
constexpr u32 FOLD_TILE = COPY_TILE / 2;
// For one block.
constexpr u64 MANY_TILES_BYTES = 1 << 20;

// Data is used once, so it passes the first-level cache by. A thread whose unit is past the end loads the last one.
template <typename Unit, int UNITS>
__device__ inline void load(Unit (&units)[UNITS], const u8* from, u32 first, u32 count) {
#pragma unroll
  for (int i = 0; i < UNITS; i++) {
    units[i] = __ldcg(reinterpret_cast<const Unit*>(from) + min(first + i * WARP, count - 1));
  }
}

template <typename Unit, int UNITS>
__device__ inline void store(const Unit (&units)[UNITS], u8* into, u32 first, u32 count) {
#pragma unroll
  for (int i = 0; i < UNITS; i++) {
    if (first + i * WARP < count) __stcg(reinterpret_cast<Unit*>(into) + first + i * WARP, units[i]);
  }
}

// The same stretch of a few buffers.
struct Tile {
  const u8* const* sources;
  u8* const* targets;
  int source_count, target_count;
  u64 offset;
  u32 bytes;

  __device__ bool is_aligned(u32 unit) const {
    const u64 source = lane() < source_count ? reinterpret_cast<u64>(sources[lane()]) : 0;
    const u64 target = lane() < target_count ? reinterpret_cast<u64>(targets[lane()]) : 0;
    return __all_sync(WHOLE_WARP, (source | target) % unit == 0);
  }

  __device__ void skip(u32 done) {
    offset += done;
    bytes -= done;
  }
};

template <typename Unit>
__device__ inline void copy_units(Tile& tile) {
  const u32 count = tile.bytes / sizeof(Unit);
  const u8* from = tile.sources[0];
#pragma unroll 1
  for (u32 first = lane(); first < count; first += 8 * WARP) {
    Unit units[8];
    load(units, from + tile.offset, first, count);
#pragma unroll 1
    for (int target = 0; target < tile.target_count; target++) {
      if (tile.targets[target] != from) store(units, tile.targets[target] + tile.offset, first, count);
    }
  }
  tile.skip(count * sizeof(Unit));
}

__device__ inline void copy_tile(Tile tile) {
  if (tile.is_aligned(16)) {
    copy_units<uint4>(tile);
  } else if (tile.is_aligned(4)) {
    copy_units<u32>(tile);
  } else if (tile.is_aligned(2)) {
    copy_units<u16>(tile);
  }
  copy_units<u8>(tile);
}

template <typename Type, typename Unit, int UNITS>
__device__ inline void fold_units(const Arithmetic& arithmetic, Tile& tile, int scaled_source) {
  const u32 count = tile.bytes / sizeof(Unit);
  const Operator op = arithmetic.op;
#pragma unroll 1
  for (u32 first = lane(); first < count; first += UNITS * WARP) {
    // Left undefined, these would count as live through the whole kernel, for every type at once.
    Total<Type, Unit, UNITS> total = {};
    Unit units[UNITS] = {}, next[UNITS] = {};
#pragma unroll 1
    for (int source = 0; source < tile.source_count; source++) {
      if (source % 2 == 0) {
        load(units, tile.sources[source] + tile.offset, first, count);
        if (source + 1 < tile.source_count) load(next, tile.sources[source + 1] + tile.offset, first, count);
      } else {
        memcpy(units, next, sizeof(units));
      }
      if (source == scaled_source) total.scale(arithmetic, units);
      total.absorb(op, source == 0, units);
    }
    total.finish(op, tile.source_count, units);
#pragma unroll 1
    for (int target = 0; target < tile.target_count; target++) {
      store(units, tile.targets[target] + tile.offset, first, count);
    }
  }
  tile.skip(count * sizeof(Unit));
}

template <int BYTES> struct Bits;
template <> struct Bits<1> { using Unit = u8; };
template <> struct Bits<2> { using Unit = u16; };
template <> struct Bits<4> { using Unit = u32; };
template <> struct Bits<8> { using Unit = u64; };
template <> struct Bits<16> { using Unit = uint4; };

__device__ inline void fold_tile(const Arithmetic& arithmetic, Tile tile, int scaled_source) {
  const bool aligned = tile.is_aligned(16);
  with_type(arithmetic.data_type, [&](auto type) {
    using Type = decltype(type);
    constexpr int SIZE = sizeof(typename Type::T);
    // More single bytes at once would multiply the code that the driver has to compile.
    if (aligned) fold_units<Type, uint4, SIZE == 1 ? 1 : 4>(arithmetic, tile, scaled_source);
    fold_units<Type, typename Bits<SIZE>::Unit, SIZE == 1 ? 1 : 4>(arithmetic, tile, scaled_source);
  });
}

// Does every `parts`th tile, from the `part`th. The block's warps take them in turn by counting `taken` up from zero.
// The fold's tiles take longest, so they come first. The copies take turns, so that all links are busy at once.
__device__ inline void perform(const Work& work, const Arithmetic& arithmetic, u32 part, u32 parts, u32* taken) {
  const Fold& fold = work.fold;
  // Taking a tile costs a warp some time with no load in flight, so where there are many they are made longer.
  const u32 scale = max(fold.bytes, work.copy_count * work.longest_copy) >= parts * MANY_TILES_BYTES ? 4 : 1;
  const u32 copy_tile_bytes = scale * COPY_TILE, fold_tile_bytes = fold.source_count == 1 ? copy_tile_bytes : scale * FOLD_TILE;
  const u32 fold_tiles = (fold.bytes + fold_tile_bytes - 1) / fold_tile_bytes;
  const u32 tiles = fold_tiles + work.copy_count * u32((work.longest_copy + copy_tile_bytes - 1) / copy_tile_bytes);
  while (true) {
    const u32 index = part + parts * __shfl_sync(WHOLE_WARP, lane() == 0 ? atomicAdd(taken, 1) : 0, 0);
    if (index >= tiles) return;
    Tile tile;
    int scaled_source;
    if (index < fold_tiles) {
      const u64 offset = u64(index) * fold_tile_bytes;
      const u32 bytes = min(u64(fold_tile_bytes), fold.bytes - offset);
      tile = {fold.sources, fold.targets, fold.source_count, fold.target_count, offset, bytes};
      scaled_source = fold.scaled_source;
    } else {
      const u32 row = (index - fold_tiles) / work.copy_count, which = (index - fold_tiles + row) % work.copy_count;
      const ByteCopy& copy = work.copies[which];
      const u64 offset = u64(row) * copy_tile_bytes;
      if (offset >= copy.bytes) continue;
      tile = {&copy.from, &copy.into, 1, 1, offset, u32(min(u64(copy_tile_bytes), copy.bytes - offset))};
      scaled_source = which < work.scaled_copies ? 0 : -1;
    }
    if (tile.source_count == 1 && scaled_source < 0) {
      copy_tile(tile);
    } else {
      fold_tile(arithmetic, tile, scaled_source);
    }
  }
}
