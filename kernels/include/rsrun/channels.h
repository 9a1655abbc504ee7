/* Makes the channels that <rsrun/channels.cuh> gives to kernels. docs/channels.md is the manual.
 *
 * Each function returns 0, or an ncclResult_t whose text rsrunChannelsLastError() has.
 */
#ifndef RSRUN_CHANNELS_H
#define RSRUN_CHANNELS_H

/* It changes with these functions, and with the memory that kernels share with the library. */
#define RSRUN_CHANNELS_VERSION 1

#ifndef __CUDACC_RTC__
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

struct ncclComm;
typedef struct rsrunChannels* rsrunChannels_t;

typedef struct {
  /* What a kernel takes as its rsrun::Channels*. */
  void* handle;
  /* The memory that peers can reach. It starts as zeros, and is aligned to 256 bytes. */
  void* buffer;
  size_t bytes;
  /* Bit n is set if there are memory channels to rank n. */
  unsigned long long memory_peers;
  int rank, ranks;
} rsrunChannelsInfo;

/* All ranks of the communicator call it together, with the same size, and outside any NCCL group. */
#define rsrunChannelsCreate(channels, comm, bytes) \
  rsrunChannelsCreateForVersion(RSRUN_CHANNELS_VERSION, channels, comm, bytes)
int rsrunChannelsCreateForVersion(int version, rsrunChannels_t* channels, struct ncclComm* comm, size_t bytes);

int rsrunChannelsGetInfo(rsrunChannels_t channels, rsrunChannelsInfo* info);

/* Fails if a kernel has made a bad call or waits for a lost peer, and after an abort. It never blocks. */
int rsrunChannelsCheck(rsrunChannels_t channels);

/* Ends every wait for good. Any thread may call it. ncclCommAbort and ncclCommRevoke do the same. */
int rsrunChannelsAbort(rsrunChannels_t channels);

/* Waits for the GPU, sends what the port channels still hold, and frees the buffer. */
int rsrunChannelsDestroy(rsrunChannels_t channels);

const char* rsrunChannelsLastError(void);

#ifdef __cplusplus
}
#endif
#endif
#endif
