// An all-reduce, a residual add and an RMSNorm in one kernel, for bf16 on one node. allreduce_norm.py calls it.
// A block has a few tokens under way at a time, and each of its threads has eight values of each.
#include <cuda_bf16.h>

#include <rsrun/channels.cuh>

constexpr int BATCH = 4;

struct alignas(16) Eight {
  __nv_bfloat16 values[8];
};

// Adds to the residual, and returns the norm of the result. All threads of the block call it together.
__device__ inline Eight add_and_norm(Eight addend, Eight& residual, Eight weight, float epsilon, int turn = 0) {
  __shared__ float squares_of_turn[BATCH][32];
  float* squares_of_warp = squares_of_turn[turn];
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
  for (int i = 0; i < 8; i++) weight.values[i] = float(residual.values[i]) * scale * float(weight.values[i]);
  return weight;
}

// `inbox` is this thread's packet from rank 0, and those from the other ranks follow at intervals of a block.
__device__ inline Eight sum_and_share(rsrun::Channels* channels, rsrun::Packet* inbox, Eight own, unsigned flag) {
  const int rank = channels->rank(), ranks = channels->ranks();
  float sums[8] = {};
  for (int peer = 0; peer < ranks; peer++) {
    Eight part = own;
    if (peer != rank) channels->memory(peer).wait_packet(inbox + peer * blockDim.x, part, flag);
    for (int i = 0; i < 8; i++) sums[i] += float(part.values[i]);
  }
  for (int i = 0; i < 8; i++) own.values[i] = __float2bfloat16(sums[i]);
  for (int peer = 0; ranks > 2 && peer < ranks; peer++) {
    if (peer != rank) channels->memory(peer).put_packet(inbox + rank * blockDim.x, own, flag);
  }
  return own;
}

__global__ void __launch_bounds__(1024)
    fused_norm(rsrun::Channels* channels, rsrun::Packet* packets, const Eight* input, Eight* residuals,
               const Eight* weights, Eight* output, int tokens, float epsilon) {
  const int rank = channels->rank(), ranks = channels->ranks();
  const Eight weight = weights[threadIdx.x];
  for (int first = blockIdx.x; first < tokens; first += BATCH * gridDim.x) {
    Eight values[BATCH], residual[BATCH];
    const auto at = [&](int turn) { return size_t(first + turn * gridDim.x) * blockDim.x + threadIdx.x; };
    const auto each_token = [&](auto step) {
#pragma unroll
      for (int turn = 0; turn < BATCH; turn++) if (first + turn * gridDim.x < tokens) step(turn);
    };
    each_token([&](int turn) { values[turn] = input[at(turn)], residual[turn] = residuals[at(turn)]; });
    const unsigned flag = channels->next_flag(blockIdx.x);
    // A peer can be one batch ahead, so the block uses two sets of inboxes in turn.
    const int first_inbox = (2 * blockIdx.x + flag % 2) * BATCH;
    const auto inbox = [&](int turn) { return packets + (first_inbox + turn) * ranks * blockDim.x + threadIdx.x; };
    // Each warp's values have one rank that sums them for all. Two ranks save a trip by both summing.
    const auto summer = [&](int turn) { return ranks == 2 ? rank : (threadIdx.x / 32 + turn) % ranks; };
    each_token([&](int turn) {
      const int peer = ranks == 2 ? 1 - rank : summer(turn);
      if (peer != rank) channels->memory(peer).put_packet(inbox(turn) + rank * blockDim.x, values[turn], flag);
    });
    each_token([&](int turn) {
      if (summer(turn) == rank) values[turn] = sum_and_share(channels, inbox(turn), values[turn], flag);
    });
    each_token([&](int turn) {
      const int peer = summer(turn);
      if (peer != rank) channels->memory(peer).wait_packet(inbox(turn) + peer * blockDim.x, values[turn], flag);
      output[at(turn)] = add_and_norm(values[turn], residual[turn], weight, epsilon, turn);
      residuals[at(turn)] = residual[turn];
    });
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
