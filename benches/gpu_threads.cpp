// Times the libnccl.so.2 that the loader finds, with a thread for each rank on one GPU. gpu_collectives.py runs it.
//
// Usage: gpu_threads RANKS COLLECTIVES BYTES..., where COLLECTIVES is a comma list that may also name `abort`.
// Each line of output is a name, a size and microseconds. A size is that of the larger buffer, as in nccl-tests.
#include <cuda_runtime.h>
#include <nccl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <sstream>
#include <string>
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
  float *input, *output, milliseconds;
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

// Each rank sends to the next.
ncclResult_t pass_on(Rank& rank, const float* input, float* output, size_t count) {
  const int size = ranks.size();
  CHECK(ncclGroupStart());
  CHECK(ncclSend(input, count, ncclFloat, (rank.number + 1) % size, rank.comm, rank.stream));
  CHECK(ncclRecv(output, count, ncclFloat, (rank.number + size - 1) % size, rank.comm, rank.stream));
  return ncclGroupEnd();
}

void call(const std::string& name, Rank& rank, size_t bytes, int turn) {
  const size_t count = bytes / sizeof(float), block = count / ranks.size(), at = turn % (BUFFER_BYTES / bytes) * count;
  float *input = rank.input + at, *output = rank.output + at;
  CHECK(name == "all_reduce"       ? ncclAllReduce(input, input, count, ncclFloat, ncclSum, rank.comm, rank.stream)
        : name == "all_gather"     ? ncclAllGather(input, output, block, ncclFloat, rank.comm, rank.stream)
        : name == "reduce_scatter" ? ncclReduceScatter(input, output, block, ncclFloat, ncclSum, rank.comm, rank.stream)
        : name == "send_recv"      ? pass_on(rank, input, output, count)
                                   : ncclAlltoAll(input, output, block, ncclFloat, rank.comm, rank.stream));
}

float value(size_t rank, size_t index) { return (index * 2654435761u >> 8) % 1021 + rank; }

void check_result(const std::string& name, size_t bytes) {
  const size_t count = bytes / sizeof(float), size = ranks.size(), block = count / size, last = size - 1;
  std::vector<float> data(count);
  for (Rank& rank : ranks) {
    for (size_t index = 0; index < count; index++) data[index] = value(rank.number, index);
    CHECK(cudaMemcpy(rank.input, data.data(), bytes, cudaMemcpyDefault));
    for (size_t filled = bytes; filled < std::min(BUFFER_BYTES, CALLS_IN_A_GRAPH * bytes); filled *= 2) {
      CHECK(cudaMemcpy(rank.input + filled / sizeof(float), rank.input, filled, cudaMemcpyDefault));
    }
  }
  CHECK(cudaDeviceSynchronize());
  on_ranks([&](Rank& rank) { call(name, rank, bytes, 0); });
  CHECK(cudaDeviceSynchronize());
  const float* result = name == "all_reduce" ? ranks[last].input : ranks[last].output;
  CHECK(cudaMemcpy(data.data(), result, bytes, cudaMemcpyDefault));
  for (size_t index = 0; index < (name == "reduce_scatter" ? block : count); index++) {
    const float expected = name == "all_reduce"       ? value(0, index) * size + size * last / 2
                           : name == "reduce_scatter" ? value(0, last * block + index) * size + size * last / 2
                           : name == "all_gather"     ? value(index / block, index % block)
                           : name == "send_recv"      ? value(last - 1, index)
                                                      : value(index / block, last * block + index % block);
    CHECK(data[index] != expected);
  }
}

double time_collective(const std::string& name, size_t bytes) {
  check_result(name, bytes);
  const auto repeat = [&](Rank& rank, int calls) {
    for (int turn = 1; turn <= calls; turn++) call(name, rank, bytes, turn);
  };
  if (bytes > LARGEST_IN_A_GRAPH) {
    const auto align = [&](Rank& rank) { call(name, rank, bytes, 0); };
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
  for (int turn = 0; turn < CALLS_IN_A_ROW; turn++) call("all_reduce", ranks[0], 1 << 20, turn);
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
    CHECK(cudaMalloc(&rank.input, BUFFER_BYTES) || cudaMalloc(&rank.output, BUFFER_BYTES));
    // When threads first use their streams and events all at once, CUDA can queue one rank's kernel behind another's.
    CHECK(cudaMemsetAsync(rank.output, 0, 1024, rank.stream));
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

  std::istringstream names(arguments[2]);
  for (std::string name; std::getline(names, name, ',');) {
    if (name == "abort") {
      std::printf("abort 0 %f\n", time_abort());
      break;
    }
    for (int index = 3; index < count; index++) {
      std::printf("%s %s %f\n", name.c_str(), arguments[index], time_collective(name, std::atoll(arguments[index])));
      std::fflush(stdout);
    }
  }
  const auto copy = [](Rank& rank) {
    for (int turn = 0; rank.number == 1 && turn < 4; turn++) {
      CHECK(cudaMemcpyAsync(rank.output, rank.input, BUFFER_BYTES, cudaMemcpyDefault, rank.stream));
    }
  };
  std::printf("copy %zu %f\n", BUFFER_BYTES, time_on_gpu(copy, copy) / 4);
  std::fflush(stdout);
  std::_Exit(0);
}
