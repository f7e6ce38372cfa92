// chatter serve WAY ADDRESS PORT WIDTH SEED SLOWNESS
// chatter ask WAY ADDRESS PORT WIDTH SEED SLOWNESS SECONDS
// Both ends need the same seed. The ways to wait are in loops.c and workers.c. A client prints its counts as JSON.
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <time.h>

#include "chatter.h"

struct settings settings = {.listener = -1};
static int64_t last_start = INT64_MAX;

// Forked workers count here too.
static struct counts {
  atomic_size_t bytes, conversations, left_tcp;
} *counts;

int64_t now_us(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

bool is_time_up(void) { return now_us() > last_start; }

static int new_socket(void) {
  int fd = CHECK(socket(settings.address->ai_family, SOCK_STREAM, 0));
  CHECK(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
  return fd;
}

int next_connection(void) {
  if (settings.is_server) return CHECK(accept(settings.listener, NULL, NULL));
  int fd = new_socket();
  CHECK(connect(fd, settings.address->ai_addr, settings.address->ai_addrlen));
  return fd;
}

void count_conversation(size_t bytes, bool has_left_tcp) {
  counts->bytes += bytes;
  counts->left_tcp += has_left_tcp;
  counts->conversations++;
}

int main(int argc, char **argv) {
  settings.is_server = argc > 1 && strcmp(argv[1], "serve") == 0;
  if (argc != (settings.is_server ? 8 : 9))
    errx(2, "usage: chatter serve|ask WAY ADDRESS PORT WIDTH SEED SLOWNESS [SECONDS]");
  struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
  if (getaddrinfo(argv[3], argv[4], &hints, &settings.address)) errx(2, "bad address %s %s", argv[3], argv[4]);
  settings.width = strtoul(argv[5], NULL, 10);
  settings.seed = strtoull(argv[6], NULL, 10);
  settings.slowness = strtoul(argv[7], NULL, 10);
  counts = mmap(NULL, sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  signal(SIGPIPE, SIG_IGN);
  if (settings.is_server) {
    settings.listener = new_socket();
    CHECK(bind(settings.listener, settings.address->ai_addr, settings.address->ai_addrlen));
    CHECK(listen(settings.listener, SOMAXCONN));
  } else {
    last_start = now_us() + atof(argv[8]) * 1e6;
  }
  if (!run_loop(argv[2]) && !run_workers(argv[2])) errx(2, "no way '%s'", argv[2]);
  printf("{\"bytes\": %zu, \"conversations\": %zu, \"left_tcp\": %zu}\n", counts->bytes, counts->conversations,
         counts->left_tcp);
}
