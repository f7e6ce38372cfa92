// A preload that makes one of the two ways to send a large buffer dear. SLOW is `copy` or `registration`.
#include "copy_routine.h"

enum { LONG = 32 * 1024, BYTES_PER_MICROSECOND = 8 };

static void dawdle(const char *way, size_t size) {
  if (size >= LONG && strcmp(getenv("SLOW"), way) == 0) usleep(size / BYTES_PER_MICROSECOND);
}

static bool copy(void *to, const void *from, size_t size) {
  dawdle("copy", size);
  memmove(to, from, size);
  return true;
}

__attribute__((constructor)) static void start(void) {
  if (strcmp(getenv("SLOW"), "copy") == 0) replace_copy_routine(copy);
}

// Soft-RoCE's provider asks libibverbs for each registration by this name.
int ibv_cmd_reg_mr(long pd, long start, size_t size, long d, long e, long f, long g, long h, long i, long j) {
  __typeof__(ibv_cmd_reg_mr) *real = dlsym(dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD), "ibv_cmd_reg_mr");
  dawdle("registration", size);
  return real(pd, start, size, d, e, f, g, h, i, j);
}
