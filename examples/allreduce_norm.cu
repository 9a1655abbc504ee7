// An all-reduce, a residual add and an RMSNorm in one kernel, for bf16 on one node. allreduce_norm.py calls it.
// A block takes one token at a time, and each of its threads has eight values of that token.
#include <cuda_bf16.h>

#include <rsrun/channels.cuh>

// In one inbox. That is enough for up to 32 ranks.
constexpr int PACKETS_PER_THREAD = 3;

struct alignas(16) Eight {
  __nv_bfloat16 values[8];
};

// Adds to the residual, and returns the norm of the result. All threads of the block call it together.
__device__ inline Eight add_and_norm(Eight addend, Eight& residual, Eight weight, float epsilon) {
  __shared__ float squares_of_warp[32];
  float squares = 0;
  for (int i = 0; i < 8; i++) {
    residual.values[i] = __float2bfloat16(float(residual.values[i]) + float(addend.values[i]));
    squares += float(residual.values[i]) * float(residual.values[i]);
  }
  for (int step = 16; step > 0; step /= 2) squares += __shfl_xor_sync(~0u, squares, step);
  if (threadIdx.x % 32 == 0) squares_of_warp[threadIdx.x / 32] = squares;
  __syncthreads();
  squares = threadIdx.x % 32 < blockDim.x / 32 ? squares_of_warp[threadIdx.x % 32] : 0;
  for (int step = 16; step > 0; step /= 2) squares += __shfl_xor_sync(~0u, squares, step);
  const float scale = rsqrtf(squares / (8 * blockDim.x) + epsilon);
  Eight output;
  for (int i = 0; i < 8; i++) {
    output.values[i] = __float2bfloat16(float(residual.values[i]) * scale * float(weight.values[i]));
  }
  return output;
}

// Each rank sums a share of the token for all, with a thread for each rank's term. Two ranks save a trip by both summing.
__device__ inline Eight all_reduce(rsrun::Channels* channels, rsrun::Packets* inbox, Eight own, unsigned flag) {
  const int rank = channels->rank(), ranks = channels->ranks(), thread = threadIdx.x, threads = blockDim.x;
  rsrun::Packets *sums = inbox, *terms = inbox + threads / 8;
  if (ranks == 2) {
    Eight other;
    channels->memory(1 - rank).put_packet(terms, thread, own, flag);
    channels->memory(1 - rank).wait_packet(terms, thread, other, flag);
    for (int i = 0; i < 8; i++) own.values[i] = __float2bfloat16(float(own.values[i]) + float(other.values[i]));
    return own;
  }
  // Neighbouring threads write neighbouring packets, which cross a link together.
  __shared__ Eight arrived[1024 + 32];
  const int share = (threads + ranks - 1) / ranks, first = rank * share;
  const rsrun::MemoryChannel summer = channels->memory(thread / share);
  summer.put_packet(terms, first + thread % share, own, flag);
  for (int term = thread; term < share * ranks; term += threads) {
    Eight addend = {};
    if (first + term % share < threads) channels->memory(term / share).wait_packet(terms, term, addend, flag);
    arrived[term] = addend;
  }
  __syncthreads();
  for (int term = thread; term < share * ranks; term += threads) {
    const int place = term % share;
    float totals[8] = {};
    for (int peer = 0; peer < ranks; peer++) {
      const Eight addend = arrived[peer * share + place];
      for (int i = 0; i < 8; i++) totals[i] += float(addend.values[i]);
    }
    Eight sum;
    for (int i = 0; i < 8; i++) sum.values[i] = __float2bfloat16(totals[i]);
    if (first + place < threads) channels->memory(term / share).put_packet(sums, first + place, sum, flag);
  }
  summer.wait_packet(sums, thread, own, flag);
  return own;
}

__global__ void __launch_bounds__(1024)
    fused_norm(rsrun::Channels* channels, rsrun::Packets* packets, const Eight* input, Eight* residuals,
               const Eight* weights, Eight* output, int tokens, float epsilon) {
  const Eight weight = weights[threadIdx.x];
  for (int token = blockIdx.x; token < tokens; token += gridDim.x) {
    const size_t at = size_t(token) * blockDim.x + threadIdx.x;
    Eight own = input[at], residual = residuals[at];
    const unsigned flag = channels->next_flag(blockIdx.x);
    // A peer can be one token ahead, so the block uses two inboxes in turn.
    rsrun::Packets* inbox = packets + (2 * blockIdx.x + flag % 2) * PACKETS_PER_THREAD * blockDim.x / 8;
    output[at] = add_and_norm(all_reduce(channels, inbox, own, flag), residual, weight, epsilon);
    residuals[at] = residual;
  }
}

// `hidden` is a multiple of 256, up to 8192. Returns a cudaError_t.
extern "C" int launch_fused_norm(rsrun::Channels* channels, rsrun::Packets* packets, const Eight* input,
                                 Eight* residual, const Eight* weight, Eight* output, cudaStream_t stream, int tokens,
                                 int hidden, int blocks, float epsilon) {
  fused_norm<<<tokens < blocks ? tokens : blocks, hidden / 8, 0, stream>>>(channels, packets, input, residual, weight,
                                                                          output, tokens, epsilon);
  return cudaGetLastError();
}
