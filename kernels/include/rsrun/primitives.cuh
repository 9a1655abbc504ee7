// The memory accesses under <rsrun/channels.cuh>. They are no part of its interface.
//
// Without a GPU the library makes channels on host memory, so a C++ compiler gets the same accesses for a CPU thread.
#pragma once

#ifndef __CUDACC__
#include <time.h>
#endif

namespace rsrun {
namespace detail {

typedef unsigned int u32;
typedef unsigned long long u64;

#ifdef __CUDACC__
#define RSRUN_INLINE __device__ __forceinline__
// For what is rare, so that it costs the caller no registers.
#define RSRUN_COLD static __device__ __noinline__
#define RSRUN_NOT_UNROLLED _Pragma("unroll 1")

RSRUN_INLINE u32 acquire(const u32* place) {
  u32 value;
  asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(place) : "memory");
  return value;
}

RSRUN_INLINE u64 acquire(const u64* place) {
  u64 value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(place) : "memory");
  return value;
}

RSRUN_INLINE void release(u32* place, u32 value) {
  asm volatile("st.release.sys.u32 [%0], %1;" : : "l"(place), "r"(value) : "memory");
}

RSRUN_INLINE void release(u64* place, u64 value) {
  asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(place), "l"(value) : "memory");
}

// Each of the two words is read or written whole.
RSRUN_INLINE void load_pair(const u64* place, u64* words) {
  asm volatile("ld.volatile.v2.u64 {%0, %1}, [%2];" : "=l"(words[0]), "=l"(words[1]) : "l"(place) : "memory");
}

RSRUN_INLINE void store_pair(u64* place, const u64* words) {
  asm volatile("st.volatile.v2.u64 [%0], {%1, %2};" : : "l"(place), "l"(words[0]), "l"(words[1]) : "memory");
}

RSRUN_INLINE u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

RSRUN_INLINE u64 take_number(u64* counter) { return atomicAdd(counter, 1ull); }
RSRUN_INLINE u64 exchange(u64* place, u64 value) { return atomicExch(place, value); }
RSRUN_INLINE void copy_bytes(void* to, const void* from, u64 bytes) { memcpy(to, from, bytes); }
RSRUN_INLINE void join_block() { __syncthreads(); }
RSRUN_INLINE bool leads_block() { return (threadIdx.x | threadIdx.y | threadIdx.z) == 0; }
RSRUN_INLINE void pause() { __nanosleep(500000); }

#else
#define RSRUN_INLINE inline
#define RSRUN_COLD static inline
#define RSRUN_NOT_UNROLLED

template <typename T>
inline T acquire(const T* place) { return __atomic_load_n(place, __ATOMIC_ACQUIRE); }
template <typename T>
inline void release(T* place, T value) { __atomic_store_n(place, value, __ATOMIC_RELEASE); }
inline void load_pair(const u64* place, u64* words) { words[0] = acquire(place), words[1] = acquire(place + 1); }
inline void store_pair(u64* place, const u64* words) { release(place, words[0]), release(place + 1, words[1]); }

inline u64 nanoseconds() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

inline u64 take_number(u64* counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }
inline u64 exchange(u64* place, u64 value) { return __atomic_exchange_n(place, value, __ATOMIC_RELAXED); }
inline void copy_bytes(void* to, const void* from, u64 bytes) { __builtin_memcpy(to, from, bytes); }
inline void join_block() {}
inline bool leads_block() { return true; }

inline void pause() {
  const timespec moment = {0, 500000};
  nanosleep(&moment, nullptr);
}
#endif

// These order nothing, and only keep the value out of registers and the L1 cache.
template <typename T>
RSRUN_INLINE T load(const T* place) { return *static_cast<const volatile T*>(place); }
template <typename T>
RSRUN_INLINE void store(T* place, T value) { *static_cast<volatile T*>(place) = value; }

}  // namespace detail
}  // namespace rsrun
