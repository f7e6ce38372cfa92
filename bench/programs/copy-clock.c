// A preload that times a process's long copies, and prints their sum in nanoseconds when it exits.
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

#include "../../tests/programs/copy_routine.h"

enum { LONG = 1024 };

static atomic_long total;

static long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

static bool copy(void *to, const void *from, size_t size) {
  long start = size < LONG ? 0 : now();
  memmove(to, from, size);
  if (start) total += now() - start;
  return true;
}

__attribute__((constructor)) static void start(void) { replace_copy_routine(copy); }

__attribute__((destructor)) static void report(void) { fprintf(stderr, "copying: %ld\n", total); }
