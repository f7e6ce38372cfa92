// The same two loops over TCP, a unix socket, or a bare shared-memory ring. It prints its result as JSON.
//   pair round-trip|stream SIZE SECONDS unix|ring
//   pair stream SIZE SECONDS single-copy
//   pair round-trip|epoll|header|stream|feed SIZE SECONDS listen|connect ADDRESS PORT
// epoll waits in that for each message, header writes each in two parts, and feed is a stream with pauses.
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(call) ({ __auto_type result_ = (call); if (result_ < 0) err(1, "%s", #call); result_; })

enum { RING_SIZE = 256 << 10, SMALLEST_BUFFER = 128 << 10, MOST_SAMPLES = 4 << 20, STREAM_BATCH = 64 };
enum { HEADER_SIZE = 8, FEED_MICROSECONDS = 100 };

// It spins and never sleeps, checks nothing, and cannot hand back: the limit for ordinary copies.
struct ring {
  _Alignas(128) atomic_size_t written;
  _Alignas(128) atomic_size_t consumed;
  _Alignas(128) atomic_bool ended;
  _Alignas(128) char bytes[RING_SIZE];
};

static int fd, epoll_set;
static bool has_header, is_paced;
static struct ring *outgoing, *incoming;
static char *buffer;
static size_t buffer_size;
// With a single copy the rings carry only offsets, and the reader fetches the bytes from this process.
static bool is_single_copy;
static pid_t writer;
static clock_t sorting;

static size_t ring_write(const char *bytes, size_t size) {
  static size_t written, consumed;
  while (written - consumed == RING_SIZE) consumed = atomic_load_explicit(&outgoing->consumed, memory_order_acquire);
  size = MIN(size, MIN(RING_SIZE - (written - consumed), RING_SIZE - written % RING_SIZE));
  if (!is_single_copy) memcpy(outgoing->bytes + written % RING_SIZE, bytes, size);
  atomic_store_explicit(&outgoing->written, written += size, memory_order_release);
  while (is_single_copy && consumed != written) consumed = outgoing->consumed;
  return size;
}

static size_t ring_read(char *bytes, size_t size) {
  static size_t written, consumed;
  for (bool ended = false; written == consumed && !ended;) {
    ended = incoming->ended;
    written = atomic_load_explicit(&incoming->written, memory_order_acquire);
  }
  size = MIN(size, MIN(written - consumed, RING_SIZE - consumed % RING_SIZE));
  if (is_single_copy && size > 0)
    CHECK(process_vm_readv(writer, &(struct iovec){bytes, size}, 1, &(struct iovec){buffer, size}, 1, 0));
  else
    memcpy(bytes, incoming->bytes + consumed % RING_SIZE, size);
  atomic_store_explicit(&incoming->consumed, consumed += size, memory_order_release);
  return size;
}

static void send_all(size_t size) {
  if (is_paced) usleep(FEED_MICROSECONDS);
  for (size_t done = has_header ? CHECK(write(fd, buffer, HEADER_SIZE)) : 0; done < size;)
    done += outgoing ? ring_write(buffer + done, size - done) : (size_t)CHECK(write(fd, buffer + done, size - done));
}

static size_t receive_some(size_t size) {
  if (epoll_set) CHECK(epoll_wait(epoll_set, &(struct epoll_event){0}, 1, -1));
  return incoming ? ring_read(buffer, size) : (size_t)CHECK(read(fd, buffer, size));
}

static bool receive_all(size_t size) {
  for (size_t count; size > 0; size -= count)
    if ((count = receive_some(size)) == 0) return false;
  return true;
}

static void end_stream(void) {
  if (outgoing)
    outgoing->ended = true;
  else
    CHECK(shutdown(fd, SHUT_WR));
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static int by_value(const void *left, const void *right) {
  return (*(const float *)left > *(const float *)right) - (*(const float *)left < *(const float *)right);
}

static void follow(bool echoes, size_t size) {
  while (echoes ? receive_all(size) : receive_some(buffer_size) > 0)
    if (echoes) send_all(size);
  end_stream();
}

static long sleeps_of_other_threads(void) {
  struct rusage all, own;
  getrusage(RUSAGE_SELF, &all);
  getrusage(RUSAGE_THREAD, &own);
  return all.ru_nvcsw - own.ru_nvcsw;
}

// The clock stops when the peer has read everything.
static void lead(bool echoes, size_t size, double seconds) {
  static float samples[MOST_SAMPLES];
  size_t count = 0;
  long sleeps = sleeps_of_other_threads();
  double start = now();
  for (double before = start, after; before - start < seconds; before = after) {
    for (int i = 0; i < (echoes ? 1 : STREAM_BATCH); i++, count++) send_all(size);
    if (echoes && !receive_all(size)) errx(1, "the peer is gone");
    after = now();
    if (echoes) samples[(count - 1) % MOST_SAMPLES] = (after - before) * 1e6;
  }
  sleeps = sleeps_of_other_threads() - sleeps;
  end_stream();
  receive_some(1);
  seconds = now() - start;
  size_t kept = echoes ? MIN(count, MOST_SAMPLES) : 0;
  sorting = clock();
  qsort(samples, kept, sizeof *samples, by_value);
  sorting = clock() - sorting;
  printf("{\"count\": %zu, \"seconds\": %f, \"p50\": %f, \"p99\": %f, \"wake_ups\": %ld}\n", count, seconds,
         samples[kept / 2], samples[kept * 99 / 100], sleeps);
}

// Each of these sets up the channel, and gives whether this process leads.

static bool over_unix_socket(void) {
  int ends[2];
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
  bool leads = CHECK(fork()) != 0;
  fd = ends[leads];
  return leads;
}

static bool over_ring(void) {
  struct ring *rings = mmap(NULL, 2 * sizeof *rings, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (rings == MAP_FAILED) err(1, "mmap");
  // The child writes, since the usual ptrace rules let only a parent read another's memory.
  bool leads = (writer = CHECK(fork())) == 0;
  outgoing = &rings[leads];
  incoming = &rings[!leads];
  return leads;
}

static bool over_tcp(bool leads, const char *host, const char *port) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(port)), .sin_addr = {inet_addr(host)}};
  fd = CHECK(socket(AF_INET, SOCK_STREAM, 0));
  if (leads) {
    CHECK(connect(fd, (struct sockaddr *)&address, sizeof address));
  } else {
    CHECK(bind(fd, (struct sockaddr *)&address, sizeof address));
    CHECK(listen(fd, 1));
    fd = CHECK(accept(fd, NULL, NULL));
  }
  CHECK(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
  // SETTLE is the time in milliseconds that a lane gets to come up, before anything is measured.
  usleep(1000 * atoi(getenv("SETTLE") ?: "0"));
  return leads;
}

int main(int argc, char **argv) {
  if (argc != 5 && argc != 7)
    errx(2, "usage: pair WORK SIZE SECONDS unix|ring|single-copy|listen|connect [ADDRESS PORT]");
  is_paced = strcmp(argv[1], "feed") == 0;
  has_header = strcmp(argv[1], "header") == 0;
  bool echoes = strcmp(argv[1], "stream") != 0 && !is_paced;
  size_t size = strtoul(argv[2], NULL, 10);
  buffer = aligned_alloc(4096, buffer_size = MAX(size, SMALLEST_BUFFER));
  is_single_copy = strcmp(argv[4], "single-copy") == 0;
  memset(buffer, 1, buffer_size);
  bool leads = argc == 7                      ? over_tcp(strcmp(argv[4], "connect") == 0, argv[5], argv[6])
               : strcmp(argv[4], "unix") == 0 ? over_unix_socket()
                                              : over_ring();
  if (strcmp(argv[1], "epoll") == 0)
    CHECK(epoll_ctl(epoll_set = CHECK(epoll_create1(0)), EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN}));
  clock_t before = clock();
  if (leads)
    lead(echoes, size, atof(argv[3]));
  else
    follow(echoes, size);
  fprintf(stderr, "processor microseconds: %ld\n", clock() - before - sorting);
  if (writer) CHECK(wait(NULL));
}
