// What a differential case is written with. A case holds both ends of its connections and prints a trace.
// The trace must be the same on kernel TCP and on every lane, so it never shows a time, a port, a descriptor
// number or a buffer size. Delivery is asynchronous: wait for arrival before showing anything that depends on it.
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { KIB = 1024, MIB = 1024 * KIB };
// A wait that must end soon, and one that is meant to run out.
enum { PATIENCE_MS = 20000, BRIEF_MS = 50 };

// main.c

struct test_case {
  const char *name;
  void (*run)(void);
  struct test_case *next;
};

#define CASE(name)                                                  \
  static void name(void);                                           \
  __attribute__((constructor)) static void register_##name(void) { \
    static struct test_case entry = {#name, name, NULL};            \
    register_case(&entry);                                          \
  }                                                                 \
  static void name(void)

void register_case(struct test_case *entry);

extern struct settings {
  const char *address;
  bool on_lane, under_churn;
  uint64_t seed;
} settings;

// trace.c

// SHOW traces a call with its result and errno, also an errno that a successful call has changed.
// MUST is for set-up: it is silent, and ends the case if the call fails.
enum { UNTOUCHED_ERRNO = EDOM };
#define SHOW(call) (errno = UNTOUCHED_ERRNO, show_result(#call, (long)(call)))
#define MUST(call) require_success(#call, (long)(call), __FILE__, __LINE__)

long show_result(const char *call, long result);
long require_success(const char *call, long result, const char *file, int line);
void show_bytes(const void *bytes, long size);
void show_recv(int fd, size_t size, int flags);
void show_events(const char *label, unsigned events);
void show_ready(int fd);
void show_unread(int fd);
void show_pending_error(int fd);
// Shows events in the order of their data, since the order of the ready list is not promised.
void show_epoll(int epoll, int timeout_ms);

// connections.c

struct pair {
  int a, b;  // `a` connected, and `b` was accepted.
};

struct address {
  struct sockaddr_storage storage;
  socklen_t size;
};

int new_socket(int flags);
int new_listener(struct address *bound);
int connect_to(int fd, const struct address *address);
struct pair cold_pair(void);
struct pair warm_pair(void);

void put(int fd, const char *text);
// Writes, and waits until the text has arrived.
void deliver(int from, int to, const char *text);
// Shows that the connection still works in both directions.
void show_exchange(struct pair pair);
int unread(int fd);
void await_unread(int fd, int count);
void await_events(int fd, short events);
// Sends until the socket takes no more, and gives the count. Drain it soon: a stalled lane hands back.
size_t fill(int fd);
void drain(int fd, size_t count);
void set_option(int fd, int level, int name, int value);
int get_option(int fd, int level, int name);
void set_timeout(int fd, int name, int ms);
// Closes with SO_LINGER at zero, and waits until the peer has the reset.
void reset(int fd, int peer);
int epoll_watching(int fd, unsigned events, uint64_t data);
int epoll_set(int epoll, int operation, int fd, unsigned events, uint64_t data);
void make_pattern(unsigned char *bytes, size_t size, size_t offset);

// memory.c

void *new_memory(size_t size);
void *protected_memory(size_t size, int rights);
// Touching the first gives SIGSEGV, and the second SIGBUS.
void *bad_memory(size_t size);
void *truncated_file(size_t size);
// The bad bytes start on a page.
void *memory_ending_after(size_t good, size_t bad);
void *read_only_copy(const void *bytes, size_t size);

// witness.c

// Exchanges bytes until they no longer go by TCP. From then on, any byte that does fails the case.
void warm_up(struct pair pair);
// Closes one end. Its pair's proof is taken first, as it cannot be taken afterwards.
int hang_up(int fd);
// A stream does not end on its lane, so a shutdown takes its pair's proof too.
int shut_down(int fd, int how);
#define shutdown shut_down
// Takes every pair's proof now, for a case whose next step may hand back.
void allow_hand_back(void);
bool every_proof_held(void);

// tasks.c

// A call made on another thread.
struct task {
  long (*call)(struct task *);
  int fd;
  char bytes[64];
  long result;
  int error;
  pthread_t thread;
  _Atomic pid_t tid;
  atomic_bool done;
};

struct task *start(long (*call)(struct task *), int fd);
// Returns once the call sleeps in the kernel.
struct task *start_blocked(long (*call)(struct task *), int fd);
void await_asleep(struct task *task);
long join(struct task *task);
void show_join(struct task *task);

long task_recv(struct task *task);
long task_send_forever(struct task *task);
long task_poll(struct task *task);
long task_select(struct task *task);
long task_epoll_wait(struct task *task);

// Counts deliveries of a signal in `signals_caught`.
void catch_signal(int number, int flags);
void await_signals(int count);
extern atomic_int signals_caught;
