// An all-reduce, a residual add and an RMSNorm in one kernel, for bf16 on one node. allreduce_norm.py calls it.
// A block takes one token at a time, and each of its threads has eight values of that token.
#include <cuda_bf16.h>

#include <rsrun/channels.cuh>

// In one inbox. That is enough for up to 32 ranks.
constexpr int PACKETS_PER_THREAD = 4;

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
__device__ inline Eight all_reduce(rsrun::Channels* channels, rsrun::Packet* inbox, Eight own, unsigned flag) {
  const int rank = channels->rank(), ranks = channels->ranks(), thread = threadIdx.x, threads = blockDim.x;
  rsrun::Packet *sums = inbox, *terms = inbox + threads;
  if (ranks == 2) {
    Eight other;
    channels->memory(1 - rank).put_packet(terms + thread, own, flag);
    channels->memory(1 - rank).wait_packet(terms + thread, other, flag);
    for (int i = 0; i < 8; i++) own.values[i] = __float2bfloat16(float(own.values[i]) + float(other.values[i]));
    return own;
  }
  const int share = (threads + ranks - 1) / ranks, lanes = 1 << (32 - __clz(ranks - 1));
  const rsrun::MemoryChannel summer = channels->memory(thread / share);
  summer.put_packet(terms + thread % share * lanes + rank, own, flag);
  for (int term = thread; term - thread % 32 < share * lanes; term += threads) {
    const int peer = term % lanes, place = rank * share + term / lanes;
    const bool exists = peer < ranks && term < share * lanes && place < threads;
    Eight sum = {};
    if (exists) channels->memory(peer).wait_packet(terms + term, sum, flag);
    float totals[8];
    for (int i = 0; i < 8; i++) totals[i] = sum.values[i];
    for (int step = lanes / 2; step > 0; step /= 2) {
      for (int i = 0; i < 8; i++) totals[i] += __shfl_xor_sync(~0u, totals[i], step);
    }
    for (int i = 0; i < 8; i++) sum.values[i] = __float2bfloat16(totals[i]);
    if (exists) channels->memory(peer).put_packet(sums + place, sum, flag);
  }
  summer.wait_packet(sums + thread, own, flag);
  return own;
}

__global__ void __launch_bounds__(1024)
    fused_norm(rsrun::Channels* channels, rsrun::Packet* packets, const Eight* input, Eight* residuals,
               const Eight* weights, Eight* output, int tokens, float epsilon) {
  const Eight weight = weights[threadIdx.x];
  for (int token = blockIdx.x; token < tokens; token += gridDim.x) {
    const size_t at = size_t(token) * blockDim.x + threadIdx.x;
    Eight own = input[at], residual = residuals[at];
    const unsigned flag = channels->next_flag(blockIdx.x);
    // A peer can be one token ahead, so the block uses two inboxes in turn.
    rsrun::Packet* inbox = packets + (2 * blockIdx.x + flag % 2) * PACKETS_PER_THREAD * blockDim.x;
    output[at] = add_and_norm(all_reduce(channels, inbox, own, flag), residual, weight, epsilon);
    residuals[at] = residual;
  }
}

// `hidden` is a multiple of 256, up to 8192. Returns a cudaError_t.
extern "C" int launch_fused_norm(rsrun::Channels* channels, rsrun::Packet* packets, const Eight* input,
                                 Eight* residual, const Eight* weight, Eight* output, cudaStream_t stream, int tokens,
                                 int hidden, int blocks, float epsilon) {
  fused_norm<<<tokens < blocks ? tokens : blocks, hidden / 8, 0, stream>>>(channels, packets, input, residual, weight,
                                                                          output, tokens, epsilon);
  return cudaGetLastError();
}
