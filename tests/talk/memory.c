// Steps about the program's own memory.
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "../programs/raw.h"
#include "talk.h"

// LIMIT: locks all memory, now and later, under that RLIMIT_MEMLOCK.
STEP(mlockall) {
  size_t limit = next_number();
  CHECK(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){limit, limit}));
  CHECK(mlockall(MCL_CURRENT | MCL_FUTURE));
}

// Expects EFAULT from a send, and from a receive once a byte has come.
STEP(bad_buffers) {
  void *bad = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (write(current.fd, bad, 1) != -1 || errno != EFAULT) errx(1, "a bad buffer was sent");
  if (read(current.fd, bad, 1) != -1 || errno != EFAULT) errx(1, "a bad buffer was filled");
}

// `post` gives how many of SIGSEGV and SIGBUS have a handler in the kernel.
STEP(fault_handlers) {
  int signals[] = {SIGSEGV, SIGBUS};
  findings.count = 0;
  for (size_t i = 0; i < COUNT(signals); i++) {
    struct { void (*handler)(int); long rest[3]; } action;
    if (raw_call(SYS_rt_sigaction, signals[i], 0, (long)&action, 8, 0)) errx(1, "rt_sigaction failed");
    findings.count += action.handler != SIG_DFL;
  }
}
