// A preload that makes one of the two ways to send a large buffer dear. SLOW is `copy` or `registration`.
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LONG = 32 * 1024, BYTES_PER_MICROSECOND = 8 };

static void dawdle(const char *way, size_t size) {
  if (size >= LONG && strcmp(getenv("SLOW"), way) == 0) usleep(size / BYTES_PER_MICROSECOND);
}

void *memcpy(void *to, const void *from, size_t size) {
  // The compiler must not turn this back into memcpy.
  static void *(*volatile const move)(void *, const void *, size_t) = memmove;
  dawdle("copy", size);
  return move(to, from, size);
}

// Soft-RoCE's provider asks libibverbs for each registration by this name.
int ibv_cmd_reg_mr(long pd, long start, size_t size, long d, long e, long f, long g, long h, long i, long j) {
  __typeof__(ibv_cmd_reg_mr) *real = dlsym(dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD), "ibv_cmd_reg_mr");
  dawdle("registration", size);
  return real(pd, start, size, d, e, f, g, h, i, j);
}
