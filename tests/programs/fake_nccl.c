// Stands in for NVIDIA's library, and prints the calls that reach it.
#include <stdio.h>
#include <string.h>

typedef struct {
  char bytes[128];
} Id;

static int communicator;

static int note(const char* call) { return printf("vm NCCL INFO %s\n", call), fflush(stdout); }

int ncclGetVersion(int* version) { return *version = 29901, 0; }
int ncclGetUniqueId(Id* id) { return memset(id, 7, sizeof *id), 0; }
int ncclGroupStart(void) { return note("group start"); }
int ncclGroupEnd(void) { return note("group end"); }
const char* ncclGetLastError(void* comm) { return "the fake refuses"; }
int ncclCommCount(void* comm, int* count) { return comm == &communicator ? *count = 4, 0 : 4; }
int ncclCommUserRank(void* comm, int* rank) { return comm == &communicator ? *rank = 3, 0 : 4; }
int ncclCommDestroy(void* comm) { return comm == &communicator ? note("destroy") : 4; }

// Like the real one, it calls its own functions by name.
int ncclCommInitRank(void** comm, int ranks, Id id, int rank) {
  Id own;
  ncclGetUniqueId(&own);
  ncclGroupStart();
  *comm = &communicator;
  return memcmp(&id, &own, sizeof id) ? 3 : ncclGroupEnd();
}

int ncclAllReduce(void* input, void* output, size_t count, int type, int op, void* comm, void* stream) {
  return count == 5 && comm == &communicator && stream == (void*)9 ? note("all-reduce") : 5;
}

int ncclFromTheFuture(int a, int b, int c, int d, int e, int f, int g, double h) { return a + g + h; }
