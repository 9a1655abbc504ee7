// A native program that is linked against NCCL. With an argument, it only waits.
#include <stdio.h>
#include <unistd.h>

typedef struct {
  char bytes[128];
} Id;

int ncclGetUniqueId(Id*), ncclCommInitRank(void**, int, Id, int), ncclCommCount(void*, int*), ncclCommDestroy(void*);
int ncclGroupStart(void), ncclGroupEnd(void), ncclAllReduce(void*, void*, size_t, int, int, void*, void*);
const char* ncclGetLastError(void*);

int main(int count, char** arguments) {
  if (count > 1) return pause();
  Id id;
  void* comm;
  int ranks;
  float input[5] = {3}, output[5] = {0};
  if (ncclGetUniqueId(&id) || ncclCommInitRank(&comm, 1, id, 0) || ncclCommCount(comm, &ranks)) return 1;
  ncclGroupStart();
  ncclAllReduce(input, output, 5, 7, 0, comm, (void*)9);
  ncclGroupEnd();
  const int code = ncclAllReduce(input, output, 4, 99, 0, comm, NULL);
  printf("%d ranks, sum %g, error %d: %s\n", ranks, output[0], code, ncclGetLastError(comm));
  return ncclCommDestroy(comm);
}
