// Kernels for channel_cases.py. A C++ compiler makes functions of them, in which a block has one thread.
#include <rsrun/channels.cuh>

#ifdef __CUDACC__
#define THREAD threadIdx.x
#define THREADS blockDim.x
#else
#define __device__
#define __syncthreads()
#define THREAD 0
#define THREADS 1
#endif
#define EXPECT(condition) \
  if (!(condition)) *call.failed_line = __LINE__

// A message is more than one piece of a port's put, and the signals are more than the queue holds.
constexpr int BLOCKS = 2, MOST_RANKS = 4, MESSAGE = 300001, ROOM = 300032, SIGNALS = 1100;

struct Area {
  rsrun::Packets packets[MOST_RANKS][256 / 8];
  unsigned char source[ROOM], copy[ROOM], inboxes[MOST_RANKS][ROOM];
};

enum Kernel { EXCHANGE, FLOOD, WAIT, WAIT_PACKET, WAIT_ON_PORT, SIGNAL, BAD_INDEX, PORT_PUT, MEMORY_PUT };

struct Call {
  rsrun::Channels* channels;
  Area* areas;
  int kernel;
  long long argument;
  int* failed_line;
};

__device__ unsigned char pattern(int rank, unsigned flag, int i) { return (i + 7 * flag + 31 * rank) % 251; }

__device__ bool holds_pattern(const unsigned char* bytes, int rank, unsigned flag) {
  bool holds = true;
  for (int i = THREAD; i < MESSAGE; i += THREADS) holds &= bytes[i] == pattern(rank, flag, i);
  return holds;
}

// The data and their alignment depend on the flag, so a replay that repeated an earlier round would be found out.
__device__ void exchange(Call call, int block) {
  rsrun::Channels& channels = *call.channels;
  Area& area = call.areas[block];
  const int rank = channels.rank(), ranks = channels.ranks();
  const unsigned flag = channels.next_flag(block), shift = flag % 3 == 0 ? 0 : flag % 3 == 1 ? 4 : 1;
  const auto is_near = [&](int peer) { return !call.argument && channels.has_memory_channel(peer); };
  const auto barrier = [&] {
    __syncthreads();
    for (int peer = THREAD; peer < ranks; peer += THREADS) {
      if (peer != rank) EXPECT(is_near(peer) ? channels.memory(peer, block).signal() : channels.port(peer, block).signal());
    }
    __syncthreads();
    for (int peer = THREAD; peer < ranks; peer += THREADS) {
      if (peer != rank) EXPECT(is_near(peer) ? channels.memory(peer, block).wait() : channels.port(peer, block).wait());
    }
    __syncthreads();
  };

  for (int i = THREAD; i < MESSAGE; i += THREADS) area.source[i] = area.copy[i] = pattern(rank, flag, i);
  __syncthreads();
  for (int peer = 0; peer < ranks; peer++) {
    if (peer != rank && is_near(peer)) {
      EXPECT(channels.memory(peer, block).put(area.inboxes[rank] + shift, area.copy, MESSAGE, THREAD, THREADS));
    } else if (peer != rank && THREAD == 0) {
      const rsrun::PortChannel port = channels.port(peer, block);
      EXPECT(port.put(area.inboxes[rank] + shift, area.copy, MESSAGE) && port.flush());
    }
  }
  __syncthreads();
  for (int i = THREAD; i < MESSAGE; i += THREADS) area.copy[i] = 255;
  barrier();
  for (int peer = 0; peer < ranks; peer++) {
    if (peer == rank) continue;
    EXPECT(holds_pattern(area.inboxes[peer] + shift, peer, flag));
    if (!is_near(peer)) continue;
    const rsrun::MemoryChannel channel = channels.memory(peer, block);
    EXPECT(channel.get(area.copy + shift, area.source, MESSAGE, THREAD, THREADS));
    __syncthreads();
    EXPECT(holds_pattern(area.copy + shift, peer, flag) && *channel.remote(area.source) == pattern(peer, flag, 0));
    __syncthreads();
    struct Words {
      unsigned first, second, third, fourth;
    } got, sent = {flag, unsigned(rank), THREAD, ~flag};
    EXPECT(channel.put_packet(area.packets[rank], THREAD, sent, flag));
    EXPECT(channel.wait_packet(area.packets[peer], THREAD, got, flag));
    EXPECT(got.first == flag && got.second == unsigned(peer) && got.third == THREAD && got.fourth == ~flag);
  }
  barrier();
}

__device__ void run(Call call, int block) {
  if (call.kernel == EXCHANGE) return exchange(call, block);
  if (block > 0 || THREAD > 0) return;
  rsrun::Channels& channels = *call.channels;
  const int peer = call.argument, next = (channels.rank() + 1) % channels.ranks();
  char* start = reinterpret_cast<char*>(call.areas);
  int value;
  switch (call.kernel) {
    case FLOOD:
      for (int i = 0; i < SIGNALS; i++) EXPECT(channels.port(next, 255).signal());
      for (int i = 0; i < SIGNALS; i++) EXPECT(channels.port(peer, 255).wait());
      break;
    case WAIT: EXPECT(channels.memory(peer).wait()); break;
    case WAIT_PACKET: EXPECT(channels.memory(peer).wait_packet(call.areas->packets[0], 0, value, 77)); break;
    case WAIT_ON_PORT: EXPECT(channels.port(peer).wait()); break;
    case SIGNAL: EXPECT(channels.port(peer).signal()); break;
    case BAD_INDEX: EXPECT(channels.port(next, call.argument).signal()); break;
    case PORT_PUT: EXPECT(channels.port(next).put(start + call.argument, start, 100)); break;
    case MEMORY_PUT: EXPECT(channels.memory(channels.rank()).put(start + call.argument, start, 100, 0, 1)); break;
  }
}

#ifdef __CUDACC__
__global__ void kernel(Call call) { run(call, blockIdx.x); }

// Runs it as a graph. Returns the line of an expectation that has failed, or a CUDA error below zero.
static int repeat(Call call, int times) {
#define TRY(function) \
  if (const cudaError_t error = function) return -int(error)
  static int* failed_line;
  static cudaStream_t stream;
  if (!stream) {
    cudaFuncAttributes attributes;
    TRY(cudaFuncGetAttributes(&attributes, kernel));
    TRY(cudaMallocHost(&failed_line, sizeof(int)));
    TRY(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  }
  *(call.failed_line = failed_line) = 0;
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  TRY(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  kernel<<<BLOCKS, 256, 0, stream>>>(call);
  TRY(cudaStreamEndCapture(stream, &graph));
  TRY(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  for (int i = 0; i < times; i++) TRY(cudaGraphLaunch(executable, stream));
  TRY(cudaStreamSynchronize(stream));
  return *failed_line;
}
#else
static int repeat(Call call, int times) {
  int failed_line = 0;
  call.failed_line = &failed_line;
  for (int i = 0; i < times * BLOCKS; i++) run(call, i % BLOCKS);
  return failed_line;
}
#endif

extern "C" int create(rsrunChannels_t* channels, ncclComm* comm, size_t extra_bytes) {
  return rsrunChannelsCreate(channels, comm, BLOCKS * sizeof(Area) + extra_bytes);
}

extern "C" int launch(rsrunChannels_t channels, int kernel, long long argument, int times) {
  rsrunChannelsInfo info;
  if (rsrunChannelsGetInfo(channels, &info)) return __LINE__;
  return repeat({static_cast<rsrun::Channels*>(info.handle), static_cast<Area*>(info.buffer), kernel, argument}, times);
}
