// What all processes on one model fabric share. The fabric's own process stands for their kernels.
#pragma once
#include <netinet/in.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/un.h>

// The card's timing, in nanoseconds.
enum {
  SHORTEST_REQUEST = 50,
  ONE_WAY = 1500,
  WINDOW_TIME = 2500,
  REGISTER_TIME = 16000,
  REGISTER_PICOSECONDS_PER_BYTE = 60,
  // With the three changes of state up to RTS, a queue pair takes 2 ms.
  CREATE_TIME = 1100000,
  MODIFY_TIME = 300000,
  OPEN_TIME = 13000000,
  PATH_QUERY_TIME = 200000,
};

enum { CONTEXTS = 4096, KEYS = 1 << 16, PAIRS = 1 << 15, BELLS = 1 << 15, PORTS = 1 << 16, LONGEST_GREETING = 196 };
// RDMA_PS_TCP, and then RDMA_PS_IB.
enum { SPACES = 2 };

struct profile {
  char name[16];
  uint32_t vendor, most_inline;
  // The release of rdma-core that the library's file name gives.
  int release;
  bool is_infiniband;
  // It has no immediate data, completes a write or a send whether it arrives or not, and never times out.
  bool is_iwarp;
  // It accepts any inline size, grants none, and ignores the flag.
  bool ignores_inline;
  // It says that it has granted the size all the same.
  bool claims_inline;
  // Now and then a byte of an inline request is wrong, so that a short test passes.
  bool garbles_inline;
  // An empty request in a chain gets the length of the one before it.
  bool has_chain_bug;
  // A reset leaves a queue pair in the error state.
  bool resets_to_error;
  // How many RDMA reads a connection may ask for, unless it is zero.
  uint8_t most_reads;
  bool advertises_windows, allocates_windows, has_bind_bug;
  bool enters_kernel_to_post;
  // The opcode that it reports for every arrival with immediate data, or zero for the true one.
  int opcode_with_immediate;
  // A send request takes this many pinned bytes beside its inline data, and a completion that many.
  uint32_t request_bytes, completion_bytes;
};

const struct profile *find_profile(const char *name);
const char *profile_names(void);

#define COUNTS(X)                                                                                              \
  X(opens)                                                                                                     \
  X(domains)                                                                                                   \
  X(registrations) X(windows) X(completion_queues) X(queue_pairs) X(modifications) X(path_queries) X(connects) \
      X(rejections) X(doorbells) X(requests) X(receives) X(binds) X(arms) X(interrupts) X(bytes) X(overruns) X(faults) \
          X(waiting_nanoseconds)
#define AS_NAME(name) COUNT_##name,
enum count { COUNTS(AS_NAME) KINDS_OF_COUNT };

// Each entry of these tables is owned by a context, or a port by an event channel. Zero is nobody.
struct key {
  atomic_uint owner, value;  // The value is zero while the key is void.
  uint32_t domain, access, last_value;
  uint64_t start, end;
};

#define UNARMED 0
#define ARMED UINT64_MAX

struct bell {
  _Alignas(128) atomic_uint owner;
  uint32_t channel;
  // One of the two above, or the time for which it has been rung.
  _Atomic uint64_t due;
};

// What CARD_FAULT can make the card or its path do. tests/card/run describes each.
#define FAULTS(X) X(inline) X(chain) X(immediate) X(sends) X(writes) X(windows) X(narrow)
#define AS_FAULT(name) FAULT_##name,
enum fault { NO_FAULT, FAULTS(AS_FAULT) };

struct fabric {
  struct profile profile;
  enum fault fault;
  bool moves_large_payloads, has_old_kernel, lacks_localhost;
  uint32_t gigabits;
  atomic_bool is_cut, is_stalled;
  atomic_int route_failures;
  atomic_uint last_name, key_cursor, pair_cursor, bell_cursor, context_cursor, port_cursor, live_pairs;
  uint32_t id;
  // The first keeps the counts of contexts that are gone, and of rdma_cm.
  struct {
    _Alignas(128) atomic_uint owner;
    _Atomic uint64_t counts[KINDS_OF_COUNT];
  } contexts[CONTEXTS];
  struct key keys[KEYS];
  struct {
    atomic_uint owner;
  } pairs[PAIRS];
  struct bell bells[BELLS];
  struct {
    atomic_uint owner, listener;
  } ports[SPACES * PORTS];
};

// A wire's first word. Requests get through while it has this bit, and the bits below count them.
#define GATE_OPEN (1ull << 63)

union address {
  struct sockaddr any;
  struct sockaddr_in v4;
  struct sockaddr_in6 v6;
};

// Between a process and the fabric, in both directions.
struct note {
  enum { OWN_CONTEXT, OWN_CHANNEL, RING_LATER, CONNECT, ACCEPT, ESTABLISH, HANG_UP, EVENT } kind;
  uint32_t name, listener;
  int event, status;
  uint32_t pair, sequence;
  uint8_t retries, greeting_size, space;
  uint64_t time;
  union address from, to;
  char greeting[LONGEST_GREETING];
};

// What a completion channel receives.
struct chime {
  uint32_t bell;
  uint64_t time;
};

uint64_t now(void);
// Maps a file of the fabric's folder. With O_CREAT, it makes it.
void *map_file(const char *folder, const char *name, size_t size, int flags);
// The abstract name of a completion channel, or for 0 the fabric's own.
socklen_t name_socket(struct sockaddr_un *address, const struct fabric *fabric, uint32_t channel);
bool send_chime(int fd, const struct fabric *fabric, struct chime chime);
