// A plugin that starts as UCX and NCCL do: it asks libibverbs to make forks safe.
#include <err.h>
#include <infiniband/verbs.h>
#include <string.h>

void run(const char *host __attribute__((unused)), int port __attribute__((unused))) {
  int error = ibv_fork_init();
  if (error) errx(1, "ibv_fork_init: %s", strerror(error));
}
