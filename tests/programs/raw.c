// A plugin with a system call instruction of its own. If RAW_GREETING names a socket, its constructor writes "R" there.
#include "raw.h"

#include <stdlib.h>
#include <sys/syscall.h>

#ifdef PADDED
// The scan reads a large library from its file.
__asm__(".text; .fill 200000, 1, 0xcc");
#endif

long plugin_call(long number, long a, long b, long c, long d, long e) {
#ifdef HARMLESS
  (void)number;
  return visible_call(SYS_getpid, a, b, c, d, e);
#else
  return visible_call(number, a, b, c, d, e);
#endif
}

__attribute__((constructor)) static void greet(void) {
  const char *socket = getenv("RAW_GREETING");
  if (socket && plugin_call(SYS_write, atoi(socket), (long)"R", 1, 0, 0) != 1) errx(1, "no greeting");
}
