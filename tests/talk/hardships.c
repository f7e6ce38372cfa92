// Steps that use the socket at the process's very end, or with no memory left.
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "talk.h"

static size_t farewell;
static bool forks_for_farewell;

static void send_farewell(void) {
  if (!forks_for_farewell) return send_pattern(farewell);
  send_pattern(farewell / 2);
  if (CHECK(fork()) == 0) {
    send_pattern(farewell - farewell / 2);
    _exit(0);
  }
  if (child_status()) errx(1, "the child has failed");
}

static void send_on_exit(int status __attribute__((unused)), void *unused __attribute__((unused))) { send_farewell(); }

// It comes before every constructor, so its handlers are the last to run.
static void register_first(void) {
  on_exit(send_on_exit, NULL);
  at_quick_exit(send_farewell);
}
__attribute__((used, section(".preinit_array"))) static void (*const first)(void) = register_first;

// SIZE: exits, and the last handler sends.
STEP(exit_sending) {
  farewell = next_number();
  exit(0);
}

// SIZE: as `exit-sending`, but the handler forks a child for the second half.
STEP(exit_forking) {
  forks_for_farewell = true;
  farewell = next_number();
  exit(0);
}

// SIZE
STEP(quick_exit_sending) {
  farewell = next_number();
  quick_exit(0);
}

static ssize_t send_instead(void *unused __attribute__((unused)), const char *bytes __attribute__((unused)), size_t size) {
  send_pattern(size);
  return size;
}

// SIZE: exits, and stdio's final flush sends. It must fit in a stream's buffer.
STEP(exit_flushing) {
  FILE *stream = fopencookie(NULL, "w", (cookie_io_functions_t){.write = send_instead});
  CHECK(fprintf(stream, "%*s", (int)next_number(), ""));
  exit(0);
}

static bool maps_a_page(int access) {
  return mmap(NULL, 4096, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED;
}

// The stack could not grow afterwards, and the steps' own mallocs must go on.
static void keep_some_room(void) {
  volatile char deep[256 << 10];
  for (size_t i = 0; i < sizeof deep; i += 4096) deep[i] = 0;
  void *volatile block = malloc(100 << 10);
  free(block);
}

STEP(exhaust_addresses) {
  keep_some_room();
  CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){512 << 20, 512 << 20}));
  while (maps_a_page(PROT_NONE)) continue;
}

STEP(exhaust_data) {
  keep_some_room();
  CHECK(setrlimit(RLIMIT_DATA, &(struct rlimit){256 << 20, 256 << 20}));
  while (maps_a_page(PROT_READ | PROT_WRITE)) continue;
}

static void *take_addresses(void *unused) {
  for (;;)
    maps_a_page(PROT_NONE);
  return unused;
}

// As `exhaust-addresses`, and a thread goes on taking whatever is freed.
STEP(hoard_addresses) {
  pthread_t hoarder;
  keep_some_room();
  CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){512 << 20, 512 << 20}));
  if ((errno = pthread_create(&hoarder, NULL, take_addresses, NULL))) err(1, "pthread_create");
  while (maps_a_page(PROT_NONE)) continue;
}

// Neighbours with different access are not merged.
STEP(exhaust_mappings) {
  keep_some_room();
  for (int page = 0; maps_a_page(page % 2 ? PROT_READ : PROT_NONE); page++) continue;
}
