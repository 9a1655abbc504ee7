// The example's kernel, and its add and norm as a kernel of their own, which follows NCCL's all-reduce.
#include "../examples/allreduce_norm.cu"

__global__ void __launch_bounds__(1024)
    norm_alone(const Eight* sums, Eight* residuals, const Eight* weights, Eight* output, float epsilon) {
  const size_t at = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  Eight residual = residuals[at];
  output[at] = add_and_norm(sums[at], residual, weights[threadIdx.x], epsilon);
  residuals[at] = residual;
}

extern "C" int launch_norm(const Eight* sums, Eight* residual, const Eight* weight, Eight* output, cudaStream_t stream,
                           int tokens, int hidden, float epsilon) {
  norm_alone<<<tokens, hidden / 8, 0, stream>>>(sums, residual, weight, output, epsilon);
  return cudaGetLastError();
}
