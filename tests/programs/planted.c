// Stands where an intruder would put a library. It says so if it is ever loaded.
#include <unistd.h>

__attribute__((constructor)) static void announce(void) {
  const char text[] = "a planted library is loaded\n";
  _exit(write(STDERR_FILENO, text, sizeof text - 1));
}
