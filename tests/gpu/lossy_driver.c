// A libcuda.so in front of the real driver, for a machine that grants access to a peer's memory and then loses what
// is written there. Only rsrun opens the driver by this name, so NVIDIA's library is not affected.
#include <stddef.h>

typedef struct {
  char bytes[64];
} Handle;

int cuMemAlloc_v2(unsigned long long* address, size_t bytes);
int cuMemFree_v2(unsigned long long address);

int cuIpcOpenMemHandle_v2(unsigned long long* address, Handle handle, unsigned flags) {
  return cuMemAlloc_v2(address, 128 << 20);
}

int cuIpcCloseMemHandle(unsigned long long address) { return cuMemFree_v2(address); }
