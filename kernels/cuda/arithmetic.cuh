// The data types and operators.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "primitives.cuh"

// CUDA's conversion is a long routine before sm_89. This keeps one copy of it in the PTX.
template <__nv_fp8_interpretation_t FORMAT>
__device__ __noinline__ u8 encode_fp8(float value) {
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, FORMAT);
}

template <__nv_fp8_interpretation_t FORMAT>
struct Fp8 {
  u8 bits;
  Fp8() = default;
  __device__ explicit Fp8(float value) : bits(encode_fp8<FORMAT>(value)) {}
  // e5m2 is the upper byte of a half. e4m3 has one exponent bit less, and only all ones is not a number.
  __device__ explicit operator float() const {
    if (FORMAT == __NV_E5M2) return __half2float(__ushort_as_half(bits << 8));
    const u16 magnitude = (bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x7f) << 7;
    return __half2float(__ushort_as_half((bits & 0x80) << 8 | magnitude)) * 256;
  }
};

// `Wide` is the type to compute in.
template <typename Narrow, typename Computed = Narrow>
struct Type {
  using T = Narrow;
  using Wide = Computed;
};

// Calls `body` with the `Type` that has this number in NCCL.
template <typename Body>
__device__ inline void with_type(u32 type, Body body) {
  switch (type) {
    case 0: return body(Type<signed char>{});
    case 1: return body(Type<u8>{});
    case 2: return body(Type<int>{});
    case 3: return body(Type<u32>{});
    case 4: return body(Type<long long>{});
    case 5: return body(Type<u64>{});
    case 6: return body(Type<__half, float>{});
    case 7: return body(Type<float>{});
    case 8: return body(Type<double>{});
    case 9: return body(Type<__nv_bfloat16, float>{});
    case 10: return body(Type<Fp8<__NV_E4M3>, float>{});
    default: return body(Type<Fp8<__NV_E5M2>, float>{});
  }
}

// The running result for the elements that `WORDS` words of memory hold.
template <typename Type, typename Word, int WORDS>
struct Total {
  using T = typename Type::T;
  using Wide = typename Type::Wide;
  static constexpr int N = WORDS * sizeof(Word) / sizeof(T);
  Wide total[N];

  // The product is rounded to T, as in the copies that the peers get, so that all ranks add the same numbers.
  __device__ static void scale(const Arithmetic& arithmetic, Word* words) {
    const void* place = arithmetic.factor_address ? arithmetic.factor_address : &arithmetic.factor;
    const Wide factor(*static_cast<const T*>(place));
    T elements[N];
    memcpy(elements, words, sizeof(elements));
#pragma unroll
    for (int i = 0; i < N; i++) elements[i] = T(Wide(Wide(elements[i]) * factor));
    memcpy(words, elements, sizeof(elements));
  }

  __device__ static void widen(const Word* words, Wide* value) {
    T elements[N];
    memcpy(elements, words, sizeof(elements));
    each([&](int i) { value[i] = Wide(elements[i]); });
  }

  __device__ void absorb(Operator op, bool first, const Word* words) {
    Wide value[N];
    widen(words, value);
    combine(op, first, value);
  }

  __device__ void combine(Operator op, bool first, const Wide* value) {
    if (first) {
      each([&](int i) { total[i] = value[i]; });
    } else if (op == SUM || op == AVERAGE) {
      each([&](int i) { total[i] += value[i]; });
    } else if (op == PRODUCT) {
      each([&](int i) { total[i] *= value[i]; });
    } else if (op == MAX) {
      each([&](int i) { total[i] = max(total[i], value[i]); });
    } else {
      each([&](int i) { total[i] = min(total[i], value[i]); });
    }
  }

  __device__ void finish(Operator op, int sources, Word* words) {
    if (op == AVERAGE) each([&](int i) { total[i] /= Wide(sources); });
    T elements[N];
    each([&](int i) { elements[i] = T(total[i]); });
    memcpy(words, elements, sizeof(elements));
  }

  template <typename Body>
  __device__ static void each(Body body) {
#pragma unroll
    for (int i = 0; i < N; i++) body(i);
  }
};
