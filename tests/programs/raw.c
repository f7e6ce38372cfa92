// A plugin with a system call instruction of its own. If RAW_GREETING is a byte and a descriptor, its constructor
// writes the one to the other.
#include "raw.h"

#include <stdlib.h>
#include <sys/syscall.h>

#ifdef PADDED
// The scan reads a large library from its file, and is busy with each of these harmless calls.
__asm__(".text; .rept 20000; mov $39, %eax; syscall; .endr");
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
  const char *greeting = getenv("RAW_GREETING");
  if (greeting && plugin_call(SYS_write, atoi(greeting + 1), (long)greeting, 1, 0, 0) != 1) errx(1, "no greeting");
}
