// Makes memory that a call cannot use.
#include <sys/mman.h>

#include "suite.h"

void *new_memory(size_t size) {
  return (void *)MUST(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

void *protected_memory(size_t size, int rights) {
  void *start = new_memory(size);
  MUST(mprotect(start, size, rights));
  return start;
}

void *bad_memory(size_t size) { return protected_memory(size, PROT_NONE); }

void *truncated_file(size_t size) {
  int file = MUST(memfd_create("truncated", MFD_CLOEXEC));
  MUST(ftruncate(file, size));
  void *start = (void *)MUST(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  MUST(ftruncate(file, 0));
  MUST(close(file));
  return start;
}

void *memory_ending_after(size_t good, size_t bad) {
  size_t pages = (good + MIB - 1) / MIB * MIB;
  char *start = new_memory(pages + bad);
  MUST(mprotect(start + pages, bad, PROT_NONE));
  return start + pages - good;
}

void *read_only_copy(const void *bytes, size_t size) {
  void *copy = memcpy(new_memory(size), bytes, size);
  MUST(mprotect(copy, size, PROT_READ));
  return copy;
}
