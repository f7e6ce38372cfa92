// A second preload that calls socket functions at awkward times: from a constructor that can run before
// Sidelane's, from inside malloc, and from a destructor that can run after Sidelane's.
#include <err.h>
#include <errno.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);

static int ends[2];

// Real allocators do the like when they read their settings and /proc.
static void call_hooks(void) {
  int saved = errno;
  char byte;
  if (read(-1, &byte, 1) != -1 || syscall(SYS_write, -1, &byte, 0) != -1 || close(-1) != -1) _exit(70);
  if (poll(NULL, 0, 0) > 0) _exit(70);
  errno = saved;
}

void *malloc(size_t size) {
  call_hooks();
  return __libc_malloc(size);
}

void *calloc(size_t count, size_t size) {
  call_hooks();
  return __libc_calloc(count, size);
}

static void exchange(const char *when) {
  for (int from = 0; from < 2; from++) {
    char echo[4];
    if (write(ends[from], "ping", 4) != 4 || recv(ends[!from], echo, 4, MSG_WAITALL) != 4 || memcmp(echo, "ping", 4))
      err(70, "exchange in the %s", when);
  }
  fprintf(stderr, "%s: ok\n", when);
}

__attribute__((constructor)) static void connect_early(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  struct sockaddr *name = (struct sockaddr *)&address;
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  ends[0] = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, name, sizeof address) || listen(listener, 1) ||
      getsockname(listener, name, &(socklen_t){sizeof address}) || connect(ends[0], name, sizeof address) ||
      (ends[1] = accept(listener, NULL, NULL)) < 0 || close(listener))
    err(70, "connecting in the constructor");
  exchange("constructor");
}

__attribute__((destructor)) static void exchange_late(void) { exchange("destructor"); }
