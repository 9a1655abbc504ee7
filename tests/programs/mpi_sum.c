// The same as mpi_sum.py, for MPICH's ABI, whose handles are numbers. So it needs no header.
#include <stdio.h>

enum { WORLD = 0x44000000, INT = 0x4c000405, SUM = 0x58000003, SHARED = 1, NO_INFO = 0x1c000000 };
int MPI_Init(int *, char ***), MPI_Comm_rank(int, int *), MPI_Comm_size(int, int *), MPI_Finalize(void);
int MPI_Barrier(int);
int MPI_Allreduce(const void *, void *, int, int, int, int), MPI_Comm_split_type(int, int, int, int, int *);

int main(void) {
  int rank, size, total, node, neighbours;
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(WORLD, &rank);
  MPI_Comm_size(WORLD, &size);
  MPI_Allreduce(&(int){rank + 1}, &total, 1, INT, SUM, WORLD);
  MPI_Comm_split_type(WORLD, SHARED, 0, NO_INFO, &node);
  MPI_Comm_size(node, &neighbours);
  printf("rank %d of %d has %d beside %d\n", rank, size, total, neighbours);
  // Between nodes, Debian's MPICH often hangs in MPI_Finalize, under its own mpiexec too.
  return neighbours == size ? MPI_Finalize() : MPI_Barrier(WORLD);
}
