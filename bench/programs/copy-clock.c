// A preload that times a process's long copies, and prints their sum in nanoseconds when it exits.
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

enum { LONG = 1024 };

static atomic_long total;

static long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

void *memcpy(void *to, const void *from, size_t size) {
  // The compiler must not turn this back into memcpy.
  static void *(*volatile const move)(void *, const void *, size_t) = memmove;
  if (size < LONG) return move(to, from, size);
  long start = now();
  move(to, from, size);
  total += now() - start;
  return to;
}

__attribute__((destructor)) static void report(void) { fprintf(stderr, "copying: %ld\n", total); }
