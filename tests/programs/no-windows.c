// A preload that makes Soft-RoCE a device with no memory windows. Its provider asks libibverbs for each by this name.
#include <errno.h>
#include <stdio.h>

int ibv_cmd_alloc_mw(void) {
  fputs("no windows\n", stderr);
  return errno = EOPNOTSUPP;
}
