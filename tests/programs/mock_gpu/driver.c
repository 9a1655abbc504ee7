// Stands in for libcuda and NVML. MOCK_MACHINE names the machine, and MOCK_LOG a file for what happens.
// Device memory is shared memory, and rsrun's collective kernels run on the calling thread, for 32-bit sums only.
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef uint32_t u32;
typedef uint64_t u64;

static int is(const char* machine) { return strstr(getenv("MOCK_MACHINE") ?: "", machine) != NULL; }

void mock_note(const char* what, long number) {
  const int log = open(getenv("MOCK_LOG") ?: "/dev/null", O_WRONLY | O_APPEND | O_CREAT, 0600);
  dprintf(log, "%s %s %ld\n", getenv("RANK") ?: "outsider", what, number);
  close(log);
}

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuCtxSynchronize) SUCCEEDS(cuEventCreate) SUCCEEDS(cuEventRecord) SUCCEEDS(cuMemHostRegister_v2)
SUCCEEDS(cuMemHostUnregister) SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuStreamCreate) SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuStreamGetCaptureInfo_v2) SUCCEEDS(cuStreamQuery) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuStreamGetId)
SUCCEEDS(cuThreadExchangeStreamCaptureMode) SUCCEEDS(cuEventQuery) SUCCEEDS(cuEventSynchronize) SUCCEEDS(nvmlInit_v2)

// A context is its device's number plus one.
static __thread long contexts[8], depth;

static int physical(int device) {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible ? visible[2 * device] - '0' : device;
}

int cuInit() { return mock_note("cuInit", 0), is("empty") ? 100 : 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDevicePrimaryCtxRetain(long* context, int device) { return *context = device + 1, 0; }
int cuCtxSetCurrent(long context) { return contexts[depth] = context, 0; }
int cuCtxGetCurrent(long* context) { return *context = contexts[depth], 0; }
int cuCtxPushCurrent_v2(long context) { return contexts[++depth] = context, 0; }
int cuCtxPopCurrent_v2() { return depth--, 0; }
int cuCtxGetDevice(int* device) { return *device = contexts[depth] - 1, 0; }
int cuCtxGetId(long context, long* id) { return *id = context, 0; }
int cuDeviceGetName(char* name) { return strcpy(name, "Mock GPU"), 0; }
int cuDeviceGetUuid_v2(char* uuid, int device) { return memset(uuid, physical(device), 16), 0; }
int mock_gpu(void) { return physical(contexts[depth] - 1); }

int cuDeviceGetAttribute(int* value, int attribute) {
  enum { MULTIPROCESSORS = 16, GENERATION = 75, UNDER_MPS = 133 };
  return *value = attribute == MULTIPROCESSORS ? 132 : attribute == GENERATION ? 9 : attribute == UNDER_MPS, 0;
}

// The page before an allocation describes it.
typedef struct {
  int process, descriptor;
  u64 bytes;
} Header;
typedef union {
  Header header;
  char bytes[64];
} IpcHandle;
enum { PAGE = 4096 };

static char* map(int descriptor, u64 bytes) {
  return (char*)mmap(NULL, PAGE + bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0) + PAGE;
}

static Header* header_of(char* memory) { return (Header*)(memory - PAGE); }
static long name_of(char* memory) { return header_of(memory)->process * 1000L + header_of(memory)->descriptor; }

static struct Allocation {
  char* start;
  u64 bytes, id;
} allocations[1024];
static u64 allocation_count, last_id;

static struct Allocation* allocation_of(char* memory) {
  for (struct Allocation* each = allocations; each < allocations + allocation_count; each++) {
    if (each->id && memory >= each->start && memory < each->start + each->bytes) return each;
  }
  return NULL;
}

int cuMemAlloc_v2(char** memory, u64 bytes) {
  const int descriptor = memfd_create("device", MFD_CLOEXEC);
  if (ftruncate(descriptor, PAGE + bytes)) return 2;
  *header_of(*memory = map(descriptor, bytes)) = (Header){getpid(), descriptor, bytes};
  allocations[__sync_fetch_and_add(&allocation_count, 1)] = (struct Allocation){*memory, bytes, __sync_add_and_fetch(&last_id, 1)};
  return 0;
}

static u64 free_bytes = 1ull << 36;
void mock_fill_memory(void) { free_bytes = 0; }
// As if it were freed, and the next allocation got its address.
void mock_allocate_again(char* memory) { allocation_of(memory)->id = __sync_add_and_fetch(&last_id, 1); }

int cuMemGetInfo_v2(u64* bytes) { return *bytes = free_bytes, 0; }
int cuMemFree_v2(char* memory) { return allocation_of(memory)->id = 0, mock_note("free", name_of(memory)), 0; }

int cuMemGetAddressRange_v2(char** start, u64* bytes, char* memory) {
  return *start = allocation_of(memory)->start, *bytes = allocation_of(memory)->bytes, 0;
}

int cuPointerGetAttributes(u32 count, int* attribute, u64** answer, char* memory) {
  enum { TYPE = 2, ID = 7, HAS_IPC = 10, DEVICE = 2 };
  const struct Allocation* found = allocation_of(memory);
  if (found) **answer = *attribute == TYPE ? DEVICE : *attribute == ID ? found->id : *attribute == HAS_IPC;
  return 0;
}

int cuIpcGetMemHandle(IpcHandle* handle, char* memory) { return handle->header = *header_of(memory), 0; }
int cuIpcCloseMemHandle(char* memory) { return usleep(50000), mock_note("close", name_of(memory)), 0; }

int cuIpcOpenMemHandle_v2(char** memory, IpcHandle handle) {
  if (is("refusing")) return 217;
  char path[64];
  sprintf(path, "/proc/%d/fd/%d", handle.header.process, handle.header.descriptor);
  const int descriptor = open(path, O_RDWR);
  *memory = map(descriptor, handle.header.bytes);
  return mock_note("open", name_of(*memory)), close(descriptor);
}

int cuMemHostGetDevicePointer_v2(void** address, void* memory) { return *address = memory, 0; }
int cuMemsetD8_v2(void* memory, int value, u64 bytes) { return memset(memory, value, bytes), 0; }
int cuMemsetD8Async(void* memory, int value, u64 bytes) { return memset(memory, value, bytes), 0; }
int cuMemcpyAsync(void* into, void* from, u64 bytes) { return memcpy(into, from, bytes), 0; }
int cuMemcpyHtoDAsync_v2(void* into, void* from, u64 bytes) { return memcpy(into, from, bytes), 0; }
int cuMemcpyDtoHAsync_v2(void* into, void* from, u64 bytes) { return memcpy(into, from, bytes), 0; }
int cuModuleGetFunction(char** function, void* module, char* name) { return *function = strdup(name), 0; }

// The parameters of kernels/cuda/collective.cuh and exchange.cuh.
typedef struct {
  char watch[72];
  u32 type, op;
  u64 factor[2], signature;
  char *input, *output;
  u64 bytes, input_stride, output_stride;
  u32 senders, receivers, rank, ranks, pattern, scales, packets_per_slot, staging_offset, chunks[8];
  char* inboxes[32];
} Collective;

typedef struct {
  char watch[72];
  u64 count, bounds[2];
  struct {
    char* lanes;
    volatile u32 *awaited, *signalled;
    u32 peer;
    unsigned char rank[2], sends, blocks;
  } channels[64];
  struct {
    char* buffer;
    u64 channel : 8, bytes : 56;
  } messages[112];
} Exchange;
_Static_assert(sizeof(Collective) == 464 && sizeof(Exchange) == 3936, "the kernels have the same sizes");

static void barrier(const Collective* c) {
  const u64 passed = __atomic_add_fetch((u64*)c->inboxes[c->rank], 1, __ATOMIC_SEQ_CST);
  for (u32 rank = 0; rank < c->ranks; rank++) {
    while (__atomic_load_n((u64*)c->inboxes[rank], __ATOMIC_SEQ_CST) < passed) usleep(100);
  }
}

static void run_collective(const Collective* c) {
  enum { FLOAT = 7 };
  if (is("crashing")) raise(SIGSEGV);
  memcpy(c->inboxes[c->rank] + c->staging_offset, c->input, c->input_stride ? c->ranks * c->bytes : c->bytes);
  barrier(c);
  for (u32 rank = 0, summed = 0; rank < c->ranks && c->receivers >> c->rank & 1; rank++) {
    if (!(c->senders >> rank & 1)) continue;
    u32 *from = (u32*)(c->inboxes[rank] + c->staging_offset + c->rank * c->input_stride);
    u32* into = (u32*)(c->output + rank * c->output_stride);
    if (c->output_stride || !summed++) memset(into, 0, c->bytes);
    for (u64 at = 0; at < c->bytes / 4; at++) {
      if (c->type == FLOAT) ((float*)into)[at] += ((float*)from)[at];
      else into[at] += from[at];
    }
    into[0] ^= is("garbling") && rank != c->rank;
  }
  barrier(c);
}

static void run_messages(const Exchange* exchange, u32 sends) {
  for (u64 index = 0; index < exchange->count; index++) {
    const __auto_type message = exchange->messages[index];
    const __auto_type channel = exchange->channels[message.channel];
    if (channel.sends != sends) continue;
    while (!*channel.awaited) usleep(100);
    memcpy(sends ? channel.lanes : message.buffer, sends ? message.buffer : channel.lanes, message.bytes);
    *channel.awaited = 0;
    __sync_synchronize();
    *channel.signalled = 1;
  }
}

typedef struct {
  u32 shape[7];
  void* stream;
  u32 (*attributes)[18];
  u32 attribute_count;
} Launch;

// Whether the last large call has offered its buffers to the peers.
int mock_offered;

// The number in the log is the kernel's memory synchronisation domain.
int cuLaunchKernelEx(const Launch* launch, const char* kernel, void** parameters) {
  enum { DOMAIN = 10 };
  long domain = 0;
  for (u32 index = 0; index < launch->attribute_count; index++) {
    if (launch->attributes[index][0] == DOMAIN) domain = launch->attributes[index][2];
  }
  mock_note(kernel, domain);
  if (!strcmp(kernel, "rsrun_large")) mock_offered = *(u64*)((Collective*)parameters[0] + 1) != ~0ull;
  if (!strcmp(kernel, "rsrun_small") || !strcmp(kernel, "rsrun_large")) run_collective(parameters[0]);
  if (!strcmp(kernel, "rsrun_exchange")) run_messages(parameters[0], 1), run_messages(parameters[0], 0);
  return 0;
}

// To NVML, a device is its number plus one. GPUs 0 and 1 form one half of the machine, and 2 and 3 the other.
static int are_near(long one, long other) { return (one - 1) / 2 == (other - 1) / 2; }

int nvmlDeviceGetCount_v2(u32* count) { return *count = is("empty") ? 0 : 4, 0; }
int nvmlSystemGetDriverVersion(char* version) { return strcpy(version, getenv("MOCK_DRIVER") ?: "580.1"), 0; }
int nvmlDeviceGetIndex(long device, u32* index) { return *index = device - 1, 0; }

int nvmlDeviceGetHandleByUUID(const char* uuid, long* device) {
  return *device = uuid[5] - '0' + 1, strncmp(uuid, is("mig") ? "MIG-" : "GPU-", 4) ? 6 : 0;
}

int nvmlDeviceGetP2PStatus(long one, long other, int capability, int* status) {
  enum { NVLINK = 2 };
  const int has_nvlink = is("nvswitch") || (is("partly") && are_near(one, other));
  return *status = has_nvlink || (capability < NVLINK && !is("partly")) ? 0 : 5, 0;
}

int nvmlDeviceGetTopologyCommonAncestor(long one, long other, int* level) {
  return *level = is("two-socket") && !are_near(one, other) ? 50 : 10, 0;
}

int nvmlDeviceGetNvLinkState(long device, u32 link, int* is_up) {
  return *is_up = !(is("degraded") && device == 1 && link == 0), link < 18 ? 0 : 2;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(long device, u32 link, int* type) { return *type = is("nvswitch") ? 2 : 0, 0; }
