// `lend` is `talk` with more steps, for calls whose buffers the library may lend to the device.
// Its bytes follow a pattern of their own, which is fast enough for many mebibytes in the lab.
#pragma once
#include <pthread.h>
#include <sys/mman.h>

#include "../talk/talk.h"

#define EXPECT(condition) ((condition) ? (void)0 : errx(1, "%s:%d: not %s", __FILE__, __LINE__, #condition))

enum { PAGE = 4096, KIB = 1 << 10 };

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

static inline pthread_t start_thread(void *(*run)(void *)) {
  pthread_t thread;
  if ((errno = pthread_create(&thread, NULL, run, NULL))) err(1, "pthread_create");
  return thread;
}

// pattern.c

enum { PATTERN_SPAN = 256 * KIB };

// Read-only data that holds PATTERN_SPAN bytes of the stream from `offset` on.
const char *pattern_at(size_t offset);
void fill(char *bytes, size_t size, size_t offset);
// Checks the next bytes of the incoming stream, and counts them as received.
void accept_bytes(const char *bytes, size_t size);

// memory.c

extern struct buffer {
  char *bytes;
  size_t size;
  int file;
} buffer;

char *map_pages(void *address, size_t size);
// Makes the buffer hold the next `size` bytes to send, and gives their address.
const char *load_buffer(size_t size);
