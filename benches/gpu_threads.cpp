// Times the libnccl.so.2 that the loader finds, with a thread for each rank on one GPU. gpu_collectives.py runs it.
//
// Usage: gpu_threads RANKS BYTES... Each line of output is a name, a size and microseconds.
#include <cuda_runtime.h>
#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <thread>
#include <vector>

#define CHECK(call)                                                                      \
  if (const int code = (call)) {                                                         \
    std::fprintf(stderr, "%s failed with %d: %s\n", #call, code, ncclGetLastError(nullptr)); \
    std::_Exit(1);                                                                       \
  }

// Calls move along the buffers, so that large ones do not find their data in the cache.
constexpr size_t BUFFER_BYTES = 256 << 20;
constexpr size_t LARGEST_IN_A_GRAPH = 64 << 10;
constexpr int CALLS_IN_A_GRAPH = 100, CALLS_IN_A_ROW = 20, REPEATS = 5;

struct Rank {
  int number;
  ncclComm_t comm;
  cudaStream_t stream;
  cudaEvent_t start, stop;
  cudaGraphExec_t graph;
  float *input, milliseconds;
};

std::vector<Rank> ranks;

double microseconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

void on_ranks(const std::function<void(Rank&)>& work) {
  std::atomic<size_t> ready{0};
  std::vector<std::thread> threads;
  for (Rank& rank : ranks) {
    threads.emplace_back([&] {
      CHECK(cudaSetDevice(0));
      for (ready++; ready < ranks.size();) std::this_thread::yield();
      work(rank);
    });
  }
  for (auto& thread : threads) thread.join();
}

double median(const std::function<double()>& measure) {
  std::vector<double> samples(REPEATS);
  std::generate(samples.begin(), samples.end(), measure);
  std::sort(samples.begin(), samples.end());
  return samples[REPEATS / 2];
}

// The slowest rank's time. `align` lets the ranks catch up with each other first.
double time_on_gpu(const std::function<void(Rank&)>& align, const std::function<void(Rank&)>& work) {
  return median([&] {
    on_ranks([&](Rank& rank) {
      align(rank);
      CHECK(cudaEventRecord(rank.start, rank.stream));
      work(rank);
      CHECK(cudaEventRecord(rank.stop, rank.stream));
      CHECK(cudaEventSynchronize(rank.stop));
      CHECK(cudaEventElapsedTime(&rank.milliseconds, rank.start, rank.stop));
    });
    float longest = 0;
    for (const Rank& rank : ranks) longest = std::max(longest, rank.milliseconds);
    return longest * 1e3;
  });
}

void all_reduce(Rank& rank, size_t bytes, int turn) {
  float* data = rank.input + turn % (BUFFER_BYTES / bytes) * (bytes / sizeof(float));
  CHECK(ncclAllReduce(data, data, bytes / sizeof(float), ncclFloat, ncclSum, rank.comm, rank.stream));
}

float value(size_t rank, size_t index) { return (index * 2654435761u >> 8) % 1021 + rank; }

void check_result(size_t bytes) {
  const size_t count = bytes / sizeof(float), size = ranks.size(), last = size - 1;
  std::vector<float> data(count);
  for (Rank& rank : ranks) {
    for (size_t index = 0; index < count; index++) data[index] = value(rank.number, index);
    CHECK(cudaMemcpy(rank.input, data.data(), bytes, cudaMemcpyDefault));
    for (size_t filled = bytes; filled < std::min(BUFFER_BYTES, CALLS_IN_A_GRAPH * bytes); filled *= 2) {
      CHECK(cudaMemcpy(rank.input + filled / sizeof(float), rank.input, filled, cudaMemcpyDefault));
    }
  }
  CHECK(cudaDeviceSynchronize());
  on_ranks([&](Rank& rank) { all_reduce(rank, bytes, 0); });
  CHECK(cudaDeviceSynchronize());
  CHECK(cudaMemcpy(data.data(), ranks[last].input, bytes, cudaMemcpyDefault));
  for (size_t index = 0; index < count; index++) CHECK(data[index] != value(0, index) * size + size * last / 2);
}

double time_all_reduce(size_t bytes) {
  check_result(bytes);
  const auto repeat = [&](Rank& rank, int calls) {
    for (int turn = 1; turn <= calls; turn++) all_reduce(rank, bytes, turn);
  };
  if (bytes > LARGEST_IN_A_GRAPH) {
    const auto align = [&](Rank& rank) { all_reduce(rank, bytes, 0); };
    return time_on_gpu(align, [&](Rank& rank) { repeat(rank, CALLS_IN_A_ROW); }) / CALLS_IN_A_ROW;
  }
  on_ranks([&](Rank& rank) {
    cudaGraph_t graph;
    CHECK(cudaStreamBeginCapture(rank.stream, cudaStreamCaptureModeThreadLocal));
    repeat(rank, CALLS_IN_A_GRAPH);
    CHECK(cudaStreamEndCapture(rank.stream, &graph));
    CHECK(cudaGraphInstantiate(&rank.graph, graph, 0));
    CHECK(cudaGraphUpload(rank.graph, rank.stream));
    CHECK(cudaGraphDestroy(graph));
  });
  const auto replay = [](Rank& rank) { CHECK(cudaGraphLaunch(rank.graph, rank.stream)); };
  const double time = time_on_gpu([&](Rank& rank) { replay(rank), replay(rank); }, replay) / CALLS_IN_A_GRAPH;
  for (Rank& rank : ranks) CHECK(cudaGraphExecDestroy(rank.graph));
  return time;
}

// From the abort until the stream of a rank whose peers never came is free.
double time_abort() {
  for (int turn = 0; turn < CALLS_IN_A_ROW; turn++) all_reduce(ranks[0], 1 << 20, turn);
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  return microseconds_of([] {
    CHECK(ncclCommAbort(ranks[0].comm));
    CHECK(cudaStreamSynchronize(ranks[0].stream));
  });
}

int main(int count, char** arguments) {
  ranks.resize(std::atoi(arguments[1]));
  for (Rank& rank : ranks) {
    rank.number = &rank - ranks.data();
    CHECK(cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking));
    CHECK(cudaEventCreate(&rank.start) || cudaEventCreate(&rank.stop));
    CHECK(cudaMalloc(&rank.input, BUFFER_BYTES));
    // When threads first use their streams and events all at once, CUDA can queue one rank's kernel behind another's.
    CHECK(cudaMemsetAsync(rank.input, 0, 1024, rank.stream));
    CHECK(cudaEventRecord(rank.start, rank.stream) || cudaEventRecord(rank.stop, rank.stream));
  }
  CHECK(cudaDeviceSynchronize());
  const double creation = microseconds_of([] {
    ncclUniqueId id;
    CHECK(ncclGetUniqueId(&id));
    on_ranks([&](Rank& rank) { CHECK(ncclCommInitRank(&rank.comm, ranks.size(), id, rank.number)); });
  });
  std::printf("create 0 %f\n", creation);
  std::fflush(stdout);

  for (int index = 2; index < count; index++) {
    std::printf("all_reduce %s %f\n", arguments[index], time_all_reduce(std::atoll(arguments[index])));
  }
  if (std::getenv("TIME_ABORT")) std::printf("abort 0 %f\n", time_abort());
  std::fflush(stdout);
  std::_Exit(0);
}
