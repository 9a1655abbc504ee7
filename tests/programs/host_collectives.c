// Checks collectives on host memory through NCCL's ABI. It starts quickly even on an emulated machine.
//
// host_collectives DIRECTORY every|fork|repeat. The ranks meet in the directory. `repeat` sums until a file `stop` is there.
#include <dlfcn.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct {
  char bytes[128];
} Id;

enum { UINT32 = 3, SUM = 0, MOST = 300001 };

static void *library, *comm;
static size_t rank, ranks;
static unsigned *input, *output, round_number;

#define FUNCTION(result, name) ((result(*)())dlsym(library, "nccl" #name))
#define NCCL(name, ...) \
  if (FUNCTION(int, name)(__VA_ARGS__)) errx(3, "%s", FUNCTION(char *, GetLastError)(comm))
#define EXPECT(count, value) \
  for (size_t at = 0; at < (count); at++) \
    if (output[at] != (value)) errx(4, "wrong at line %d", __LINE__)

static unsigned word(size_t of, size_t at) { return (at + round_number) * 2654435761u + of * 40503u; }

static unsigned sum(size_t at) { return ranks * word(0, at) + ranks * (ranks - 1) / 2 * 40503u; }

static void prepare(size_t count) {
  round_number++;
  for (size_t at = 0; at < count; at++) input[at] = word(rank, at);
}

static void all_reduce(size_t count) {
  prepare(count);
  NCCL(AllReduce, input, output, count, UINT32, SUM, comm, NULL);
  EXPECT(count, sum(at));
}

static void every(size_t count, int root) {
  all_reduce(count);
  prepare(count * ranks);
  NCCL(Reduce, input, output, count, UINT32, SUM, root, comm, NULL);
  EXPECT(rank == root ? count : 0, sum(at));
  NCCL(Broadcast, input, output, count, UINT32, root, comm, NULL);
  EXPECT(count, word(root, at));
  NCCL(AllGather, input, output, count, UINT32, comm, NULL);
  EXPECT(count * ranks, word(at / count, at % count));
  NCCL(ReduceScatter, input, output, count, UINT32, SUM, comm, NULL);
  EXPECT(count, sum(rank * count + at));
  NCCL(AlltoAll, input, output, count, UINT32, comm, NULL);
  EXPECT(count * ranks, word(at / count, rank * count + at % count));
  NCCL(Scatter, input, output, count, UINT32, root, comm, NULL);
  EXPECT(count, word(root, rank * count + at));
  NCCL(Gather, input, output, count, UINT32, root, comm, NULL);
  EXPECT(rank == root ? count * ranks : 0, word(at / count, at % count));
  const int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
  NCCL(GroupStart);
  NCCL(Send, input, count, UINT32, next, comm, NULL);
  NCCL(Recv, output, count, UINT32, previous, comm, NULL);
  NCCL(GroupEnd);
  EXPECT(count, word(previous, at));
}

static void meet(void) {
  Id id;
  FILE *file;
  if (rank == 0) {
    NCCL(GetUniqueId, &id);
    file = fopen("new_id", "w");
    if (!fwrite(&id, sizeof id, 1, file) || fclose(file) || rename("new_id", "id")) exit(5);
  }
  while (!(file = fopen("id", "r"))) usleep(20000);
  if (!fread(&id, sizeof id, 1, file)) exit(5);
  NCCL(CommInitRank, &comm, (int)ranks, id, (int)rank);
}

int main(int count, char **arguments) {
  rank = atoi(getenv("RANK")), ranks = atoi(getenv("WORLD_SIZE"));
  library = dlopen("libnccl.so.2", RTLD_NOW);
  input = malloc(MOST * ranks * 4), output = malloc(MOST * ranks * 4);
  if (!library || chdir(arguments[1])) return 5;
  setbuf(stdout, NULL);
  meet();
  if (!strcmp(arguments[2], "every")) {
    every(1, 0);
    every(1021, ranks - 1);
    every(ranks > 8 ? 9001 : MOST, 1);
  } else if (!strcmp(arguments[2], "fork")) {
    // The children outlive a call, as a data loader's workers do, and write to all that they have inherited.
    for (int child = 0; child < 3; child++) {
      all_reduce(MOST);
      if (!fork()) {
        prepare(MOST);
        usleep(300000);
        exit(0);
      }
    }
    every(MOST, 0);
    for (int status; wait(&status) > 0;) {
      if (status) return 6;
    }
  } else {
    for (unsigned stops = 0, rounds = 0; !stops; rounds++) {
      all_reduce(MOST);
      if (rank == 0 && rounds % 10 == 0) printf("round %u\n", rounds);
      stops = !access("stop", F_OK);
      NCCL(AllReduce, &stops, &stops, (size_t)1, UINT32, SUM, comm, NULL);
    }
  }
  NCCL(CommDestroy, comm);
  printf("rank %zu is right\n", rank);
}
