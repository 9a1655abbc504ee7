// A network plug-in for NCCL over plain sockets. Build it with -DVERSION=9 to 12.
//
// Like a real one, it asks for calls to be repeated, and moves data only while it is polled. SOCKET_PLUGIN_FAULT may be
// "init", "connect", "garble" or "slow", and SOCKET_PLUGIN_INTERFACE gives it a network of its own.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum { WARNING = 2, INFO = 3, NET = 16, HOST_MEMORY = 1, MAX_REQUESTS = 32 };

#if VERSION >= 11
#define CONTEXT void *context,
#define CHECK_CONTEXT() if (context != &logger) return fail(INVALID_USAGE, "this is not its context")
#else
#define CONTEXT
#define CHECK_CONTEXT()
#endif
#if VERSION >= 10
#define SINCE_10(parameter) parameter,
#else
#define SINCE_10(parameter)
#endif

typedef void (*Logger)(int level, unsigned long subsystem, const char *file, int line, const char *format, ...);

typedef struct {
  const char *name, *pci_path;
  uint64_t guid;
  int memory_kinds, registration_is_global, needs_flush, megabits, port;
  float latency;
  int max_connections, max_receives, device_kind, device_version;
  int fused_count, fused[VERSION >= 12 ? 8 : 4];
  size_t max_message_bytes, max_collective_bytes;
#if VERSION >= 11
  int max_multi_requests;
#endif
#if VERSION >= 12
  int16_t rail, plane;
#endif
} Properties;

typedef struct {
  struct sockaddr_in address;
  int has_been_tried;
} Invitation;

typedef struct Connection Connection;

// A message is its length and then its bytes.
typedef struct {
  Connection *connection;
  char *data;
  size_t room, length, moved;
  int is_open, is_done;
} Request;

struct Connection {
  int socket, sends;
  unsigned long posted, finished, bytes;
  Request requests[MAX_REQUESTS];
};

static Logger logger;

static int fail(int code, const char *reason) {
  logger(WARNING, NET, __FILE__, __LINE__, "%s (version %d)", reason, VERSION);
  return code;
}

static int has_fault(const char *name) {
  const char *fault = getenv("SOCKET_PLUGIN_FAULT");
  return fault && !strcmp(fault, name);
}

#if VERSION >= 11
static int init(void **context, uint64_t communicator, int *config, Logger log, void *profiler) {
  *context = &logger;
#elif VERSION == 10
static int init(Logger log, void *profiler) {
#else
static int init(Logger log) {
#endif
  logger = log;
  return has_fault("init") ? fail(SYSTEM_ERROR, "it has no fabric") : SUCCESS;
}

static int count_devices(int *count) {
  *count = 1;
  return SUCCESS;
}

static int describe(int device, Properties *properties) {
  *properties = (Properties){.name = "sock0", .memory_kinds = HOST_MEMORY, .megabits = 100000, .max_connections = 65536,
                             .max_receives = 1, .fused_count = 1, .max_message_bytes = 1 << 30,
                             .max_collective_bytes = 1 << 29};
#if VERSION >= 11
  properties->max_multi_requests = 1;
#endif
#if VERSION >= 12
  properties->rail = properties->plane = -1;
#endif
  return SUCCESS;
}

static Connection *wrap(int socket, int sends) {
  Connection *connection = calloc(1, sizeof *connection);
  connection->socket = socket;
  connection->sends = sends;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
  return connection;
}

static int start_listening(CONTEXT int device, Invitation *invitation, Connection **listener) {
  CHECK_CONTEXT();
  *invitation = (Invitation){.address.sin_family = AF_INET};
  inet_aton(getenv("RSRUN_ADDRESS") ?: "127.0.0.1", &invitation->address.sin_addr);
  struct sockaddr *address = (struct sockaddr *)&invitation->address;
  socklen_t bytes = sizeof invitation->address;
  *listener = wrap(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), 0);
  const int socket = (*listener)->socket;
  struct ifreq interface = {0};
  strncpy(interface.ifr_name, getenv("SOCKET_PLUGIN_INTERFACE") ?: "", IFNAMSIZ - 1);
  if (!ioctl(socket, SIOCGIFADDR, &interface)) *address = interface.ifr_addr;
  if (bind(socket, address, bytes) || listen(socket, 8) || getsockname(socket, address, &bytes)) {
    return fail(SYSTEM_ERROR, strerror(errno));
  }
  return SUCCESS;
}

#if VERSION == 10
static int connect_to(int device, int *config, Invitation *invitation, Connection **connection, void **on_device) {
#else
static int connect_to(CONTEXT int device, Invitation *invitation, Connection **connection, void **on_device) {
#endif
  CHECK_CONTEXT();
  *connection = NULL;
  if (!invitation->has_been_tried++) return SUCCESS;
  if (has_fault("connect")) return fail(REMOTE_ERROR, "there is no route");
  const int made = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connect(made, (struct sockaddr *)&invitation->address, sizeof invitation->address)) {
    return fail(REMOTE_ERROR, strerror(errno));
  }
  *connection = wrap(made, 1);
  return SUCCESS;
}

static int accept_from(Connection *listener, Connection **connection, void **on_device) {
  const int socket = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC);
  *connection = socket < 0 ? NULL : wrap(socket, 0);
  return SUCCESS;
}

static int register_memory(Connection *connection, char *start, size_t bytes, int kind, void **registration) {
  *registration = connection;
  return kind == HOST_MEMORY ? SUCCESS : fail(INVALID_USAGE, "this is not host memory");
}

static int deregister_memory(Connection *connection, void *registration) { return SUCCESS; }

static int post(Connection *connection, char *data, size_t bytes, Request **result) {
  Request *request = &connection->requests[connection->posted % MAX_REQUESTS];
  *result = request->is_open ? NULL : request;
  if (*result) {
    *request = (Request){.connection = connection, .data = data, .room = bytes, .length = bytes, .is_open = 1};
    connection->posted++;
  }
  return SUCCESS;
}

static int post_send(Connection *connection, char *data, size_t bytes, int tag, void *registration,
                     SINCE_10(void *profiler) Request **request) {
  return post(connection, data, bytes, request);
}

static int post_receive(Connection *connection, int count, char **data, size_t *bytes, int *tags, void **registrations,
                        SINCE_10(void **profilers) Request **request) {
  return count == 1 ? post(connection, *data, *bytes, request) : fail(INVALID_USAGE, "it takes one buffer at a time");
}

static int advance(Connection *connection) {
  while (connection->finished < connection->posted) {
    Request *request = &connection->requests[connection->finished % MAX_REQUESTS];
    const size_t header = sizeof request->length;
    const int is_in_header = request->moved < header;
    if (!is_in_header && request->length > request->room) return fail(INVALID_USAGE, "a message is too long");
    char *start = is_in_header ? (char *)&request->length + request->moved : request->data + request->moved - header;
    const size_t left = (is_in_header ? header : header + request->length) - request->moved;
    if (left == 0) {
      if (has_fault("slow")) usleep(2000);
      if (has_fault("garble") && !connection->sends && request->length == 32768) request->data[16000] ^= 1;
      request->is_done = 1;
      connection->bytes += request->length;
      connection->finished++;
      continue;
    }
    const ssize_t moved = connection->sends ? send(connection->socket, start, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                            : recv(connection->socket, start, left, MSG_DONTWAIT);
    if (moved < 0 && errno == EAGAIN) break;
    if (moved <= 0) return REMOTE_ERROR;
    request->moved += moved;
  }
  return SUCCESS;
}

static int test(Request *request, int *is_done, int *bytes) {
  const int code = advance(request->connection);
  *is_done = request->is_done;
  if (!request->is_done) return code;
  if (bytes) *bytes = request->length;
  request->is_open = 0;
  return SUCCESS;
}

static int close_connection(Connection *connection) {
  if (connection->sends) {
    logger(INFO, NET, __FILE__, __LINE__, "%s %d has sent %lu bytes in %lu messages, or %.1f MiB", "version", VERSION,
           connection->bytes, connection->finished, connection->bytes / 1048576.0);
  }
  close(connection->socket);
  free(connection);
  return SUCCESS;
}

static int finalize(void *context) { return SUCCESS; }

#define JOIN(a, b) a##b
#define TABLE(version) JOIN(ncclNetPlugin_v, version)

const void *TABLE(VERSION)[] = {
    "sockets", init, count_devices, describe, start_listening, connect_to, accept_from, register_memory, NULL,
    deregister_memory, post_send, post_receive, NULL, test, close_connection, close_connection, close_connection,
    NULL, NULL, NULL, finalize, NULL,
};
