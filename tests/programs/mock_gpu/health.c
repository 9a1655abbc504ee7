// Stands in for NVML's readings of two GPUs. Each is a number in the file $MOCK_HEALTH/HOST.GPU.NAME, or else 0.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned u32;
typedef unsigned long long u64;
enum { INVALID = 2, TIMEOUT = 10, LOST = 15 };

// A device is its number plus one.
static char* path_of(long device, const char* name) {
  static char path[4096], host[256];
  gethostname(host, sizeof host);
  snprintf(path, sizeof path, "%s/%s.%ld.%s", getenv("MOCK_HEALTH"), host, device - 1, name);
  return path;
}

static u64 reading(long device, const char* name) {
  u64 value = 0;
  FILE* file = fopen(path_of(device, name), "r");
  if (file && fscanf(file, "%llu", &value) >= -1) fclose(file);
  return value;
}

static int registered[3];

int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(u32* count) { return *count = 2, 0; }
int nvmlDeviceGetHandleByIndex_v2(u32 index, long* device) { return *device = index + 1, 0; }
int nvmlDeviceGetUUID(long device, char* text) { return sprintf(text, "GPU-abc%ld", device - 1), 0; }
int nvmlDeviceGetPciInfo_v3(long device, u32* info) { return memset(info, 0, 68), info[5] = 0x1a + device, 0; }
int nvmlEventSetCreate(long* set) { return *set = 1, 0; }
int nvmlDeviceRegisterEvents(long device, u64 kinds) { return registered[device] = kinds & 8, 0; }
int nvmlDeviceGetCurrentClocksThrottleReasons(long device, u64* bits) { return *bits = reading(device, "throttle"), 0; }

int nvmlEventSetWait_v2(long set, u64* event) {
  for (long device = 1; device <= 2; device++)
    if (registered[device] && (event[2] = reading(device, "xid")))
      return unlink(path_of(device, "xid")), event[0] = device, event[1] = 8, 0;
  return TIMEOUT;
}

int nvmlDeviceGetTotalEccErrors(long device, int kind, int lifetime, u64* count) {
  return *count = kind == 1 ? 7 + reading(device, "ecc") : 0, 0;
}

int nvmlDeviceGetNvLinkState(long device, u32 link, int* is_up) {
  // The last link has no cable.
  return link > 4 ? INVALID : (*is_up = link < 4 && !(reading(device, "links_down") >> link & 1), 0);
}

int nvmlDeviceGetUtilizationRates(long device, u32* rates) {
  while (reading(device, "hangs")) usleep(10000);
  return reading(device, "lost") ? LOST : (rates[0] = 90 + device, 0);
}

// It is the last question of a reading, which the file `read` then stands for.
int nvmlDeviceGetComputeRunningProcesses_v3(long device, u32* count, u64* processes) {
  processes[0] = reading(device, "pid"), processes[1] = 3ull << 30;
  fclose(fopen(path_of(device, "read"), "w"));
  return *count = processes[0] != 0, 0;
}
