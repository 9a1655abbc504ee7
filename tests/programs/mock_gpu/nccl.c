// Stands in for NVIDIA's library above driver.c. Its ranks meet at a root as NCCL's do, but its calls are only logged.
#include <arpa/inet.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

void mock_note(const char* what, long number);
int mock_gpu(void);

typedef union {
  struct {
    long magic;
    struct sockaddr_in root;
  };
  char bytes[128];
} Id;

typedef struct {
  long magic;
  int rank, ranks, gpu;
} Comm;

enum { MAGIC = 0x280028, INVALID_ARGUMENT = 4, INVALID_USAGE = 5 };
static const char* last_error = "";

// Tells every rank whether two have the same GPU.
static void* serve(void* listener) {
  int callers[8], gpus = 0, count = 0;
  char has_duplicate = 0;
  Comm caller;
  do {
    recv(callers[count++] = accept((long)listener, NULL, NULL), &caller, sizeof caller, MSG_WAITALL);
    has_duplicate |= gpus >> caller.gpu & 1;
    gpus |= 1 << caller.gpu;
  } while (count < caller.ranks);
  while (count--) send(callers[count], &has_duplicate, 1, 0), close(callers[count]);
  return close((long)listener), NULL;
}

int ncclGetUniqueId(Id* id) {
  const long listener = socket(AF_INET, SOCK_STREAM, 0);
  memset(id, 0, sizeof *id);
  id->root = (struct sockaddr_in){AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  return getrandom(&id->magic, sizeof id->magic, 0) < 0 || bind(listener, (void*)&id->root, sizeof id->root) ||
         listen(listener, 8) || getsockname(listener, (void*)&id->root, &(socklen_t){sizeof id->root}) ||
         pthread_create(&(pthread_t){0}, NULL, serve, (void*)listener);
}

static int make(Comm** comm, int rank, int ranks) { return *(*comm = malloc(sizeof(Comm))) = (Comm){MAGIC, rank, ranks}, 0; }

int ncclCommInitRank(Comm** comm, int ranks, Id id, int rank) {
  const int root = socket(AF_INET, SOCK_STREAM, 0);
  char has_duplicate;
  if (connect(root, (void*)&id.root, sizeof id.root)) return 2;
  send(root, &(Comm){id.magic, rank, ranks, mock_gpu()}, sizeof(Comm), 0);
  if (recv(root, &has_duplicate, 1, 0) != 1 || close(root)) return 2;
  if (has_duplicate && !getenv("NCCL_MULTI_RANK_GPU_ENABLE")) {
    return last_error = "Multiple Ranks are using the same GPU/Partition.", INVALID_USAGE;
  }
  return make(comm, rank, ranks);
}

int ncclCommInitRankConfig(Comm** comm, int ranks, Id id, int rank) { return ncclCommInitRank(comm, ranks, id, rank); }
int ncclCommSplit(Comm* comm, int colour, int key, Comm** child) { return make(child, key, 2); }
int ncclGetVersion(int* version) { return *version = atoi(getenv("MOCK_NCCL") ?: "23203"), 0; }
const char* ncclGetLastError() { return last_error; }
int ncclGroupStart() { return 0; }
int ncclGroupEnd() { return 0; }

static int check(Comm* comm) { return comm->magic == MAGIC ? 0 : INVALID_ARGUMENT; }
static int note(Comm* comm, const char* call, long count) { return check(comm) ?: (mock_note(call, count), 0); }

int ncclCommCount(Comm* comm, int* count) { return check(comm) ?: (*count = comm->ranks, 0); }
int ncclCommUserRank(Comm* comm, int* rank) { return check(comm) ?: (*rank = comm->rank, 0); }
int ncclCommCuDevice(Comm* comm, int* device) { return check(comm) ?: (*device = mock_gpu(), 0); }
int ncclCommDestroy(Comm* comm) { return check(comm); }
int ncclCommQueryProperties(Comm* comm, int* properties) { return ncclCommCount(comm, properties + 5); }
int ncclCommWindowRegister(Comm* comm) { return check(comm); }
int ncclAllReduce(void* from, void* into, long count, int type, int op, Comm* comm) { return note(comm, "ncclAllReduce", count); }
int ncclAllGather(void* from, void* into, long count, int type, Comm* comm) { return note(comm, "ncclAllGather", count); }
int ncclSend(void* from, long count, int type, int peer, Comm* comm) { return note(comm, "ncclSend", count); }
int ncclRecv(void* into, long count, int type, int peer, Comm* comm) { return note(comm, "ncclRecv", count); }
