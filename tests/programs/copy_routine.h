// The library copies payload by a routine of its own, which no preload can hide. COPY_ROUTINE gives its offset.
#pragma once
#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// Makes the routine a jump to `copy`, which returns true.
static void replace_copy_routine(bool (*copy)(void *to, const void *from, size_t size)) {
  Dl_info library;
  if (!dladdr(dlsym(RTLD_DEFAULT, "sidelane_instance"), &library)) abort();
  char *routine = (char *)library.dli_fbase + strtoul(getenv("COPY_ROUTINE"), NULL, 16);
  struct __attribute__((packed)) {
    unsigned char move_to_rax[2];
    void *target;
    unsigned char jump_to_rax[2];
  } jump = {{0x48, 0xb8}, copy, {0xff, 0xe0}};
  size_t in_page = (size_t)routine % getpagesize();
  if (mprotect(routine - in_page, in_page + sizeof jump, PROT_READ | PROT_WRITE | PROT_EXEC)) abort();
  memcpy(routine, &jump, sizeof jump);
}
