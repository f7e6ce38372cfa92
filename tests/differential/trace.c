// Prints what calls return.
#include <ctype.h>
#include <err.h>
#include <inttypes.h>

#include "suite.h"

long show_result(const char *call, long result) {
  int error = errno;
  if (result < 0)
    printf("%s = %ld %s\n", call, result, strerrorname_np(error));
  else if (error != UNTOUCHED_ERRNO)
    printf("%s = %ld, and errno became %d\n", call, result, error);
  else
    printf("%s = %ld\n", call, result);
  return result;
}

long require_success(const char *call, long result, const char *file, int line) {
  if (result < 0) err(1, "%s:%d: %s", file, line, call);
  return result;
}

void show_bytes(const void *bytes, long size) {
  if (size <= 0) return;
  bool readable = size <= 64;
  uint32_t hash = 0;
  for (const unsigned char *byte = bytes, *end = byte + size; byte < end; byte++) {
    readable &= isprint(*byte) != 0;
    hash = hash * 31 + *byte;
  }
  if (readable)
    printf("  \"%.*s\"\n", (int)size, (const char *)bytes);
  else
    printf("  bytes with hash %08" PRIx32 "\n", hash);
}

void show_recv(int fd, size_t size, int flags) {
  char call[64], *bytes = calloc(1, size + 1);
  snprintf(call, sizeof call, "recv(%zu, %#x)", size, flags);
  errno = UNTOUCHED_ERRNO;
  show_bytes(bytes, show_result(call, recv(fd, bytes, size, flags)));
  free(bytes);
}

// poll and epoll give these bits the same values.
void show_events(const char *label, unsigned events) {
  static const struct {
    unsigned bit;
    const char *name;
  } names[] = {{POLLIN, "IN"},       {POLLPRI, "PRI"},       {POLLOUT, "OUT"},       {POLLERR, "ERR"},  {POLLHUP, "HUP"},
               {POLLRDHUP, "RDHUP"}, {POLLRDNORM, "RDNORM"}, {POLLWRNORM, "WRNORM"}, {POLLNVAL, "NVAL"}};
  printf("%s:", label);
  for (size_t i = 0; i < COUNT(names); i++) {
    if (events & names[i].bit) printf(" %s", names[i].name);
    events &= ~names[i].bit;
  }
  if (events) printf(" %#x", events);
  putchar('\n');
}

void show_ready(int fd) {
  struct pollfd entry = {fd, POLLIN | POLLPRI | POLLOUT | POLLRDHUP, 0};
  MUST(poll(&entry, 1, 0));
  show_events("ready", entry.revents);
}

void show_unread(int fd) { printf("FIONREAD: %d\n", unread(fd)); }

void show_pending_error(int fd) {
  int error = get_option(fd, SOL_SOCKET, SO_ERROR);
  printf("SO_ERROR: %s\n", error ? strerrorname_np(error) : "none");
}

static int by_data(const void *left, const void *right) {
  uint64_t l = ((const struct epoll_event *)left)->data.u64, r = ((const struct epoll_event *)right)->data.u64;
  return (l > r) - (l < r);
}

void show_epoll(int epoll, int timeout_ms) {
  struct epoll_event events[16];
  long count = SHOW(epoll_wait(epoll, events, 16, timeout_ms));
  if (count > 0) qsort(events, count, sizeof *events, by_data);
  for (long i = 0; i < count; i++) {
    char label[32];
    snprintf(label, sizeof label, "  data %#" PRIx64, (uint64_t)events[i].data.u64);
    show_events(label, events[i].events);
  }
}
