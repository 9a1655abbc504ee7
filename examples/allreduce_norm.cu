// An all-reduce, a residual add and an RMSNorm in one kernel, for bf16 on one node. allreduce_norm.py calls it.
// A block takes one token at a time, and each of its threads has eight values of that token.
#include <cuda_bf16.h>

#include <rsrun/channels.cuh>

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

// Each warp's values have one rank that sums them and sends the sum to the others. Two ranks save a trip by both
// summing. `inbox` has a row of packets for each sender.
__device__ inline Eight all_reduce(rsrun::Channels* channels, rsrun::Packet* inbox, Eight own, unsigned flag) {
  const int rank = channels->rank(), ranks = channels->ranks();
  const int summer = ranks == 2 ? rank : threadIdx.x / 32 % ranks;
  const auto from = [&](int sender) { return inbox + sender * blockDim.x + threadIdx.x; };
  Eight sum;
  if (ranks == 2) channels->memory(1 - rank).put_packet(from(rank), own, flag);
  if (rank != summer) {
    const rsrun::MemoryChannel channel = channels->memory(summer);
    channel.put_packet(from(rank), own, flag);
    channel.wait_packet(from(summer), sum, flag);
    return sum;
  }
  float sums[8] = {};
  for (int peer = 0; peer < ranks; peer++) {
    Eight part = own;
    if (peer != rank) channels->memory(peer).wait_packet(from(peer), part, flag);
    for (int i = 0; i < 8; i++) sums[i] += float(part.values[i]);
  }
  for (int i = 0; i < 8; i++) sum.values[i] = __float2bfloat16(sums[i]);
  for (int peer = 0; ranks > 2 && peer < ranks; peer++) {
    if (peer != rank) channels->memory(peer).put_packet(from(rank), sum, flag);
  }
  return sum;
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
    rsrun::Packet* inbox = packets + (2 * blockIdx.x + flag % 2) * channels->ranks() * blockDim.x;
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
