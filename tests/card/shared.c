// What the fabric's process and the stand-in library both need.
// Calls that the real libraries do not make go by `syscall`, so that they are no points of cancellation.
#include <fcntl.h>
#include <limits.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "fabric.h"

uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

void *map_file(const char *folder, const char *name, size_t size, int flags) {
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  int fd = syscall(SYS_openat, AT_FDCWD, path, O_RDWR | O_CLOEXEC | flags, 0666);
  if (fd < 0) return NULL;
  // The file's peer may be another user. One that is still being made is too short to be touched.
  bool is_whole = flags & O_CREAT ? fchmod(fd, 0666) == 0 && ftruncate(fd, size) == 0 : lseek(fd, 0, SEEK_END) > 0;
  void *memory = is_whole ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : MAP_FAILED;
  syscall(SYS_close, fd);
  return memory == MAP_FAILED ? NULL : memory;
}

socklen_t name_socket(struct sockaddr_un *address, const struct fabric *fabric, uint32_t channel) {
  *address = (struct sockaddr_un){.sun_family = AF_UNIX};
  return offsetof(struct sockaddr_un, sun_path) + 1 + sprintf(address->sun_path + 1, "card/%x/%x", fabric->id, channel);
}

bool send_chime(int fd, const struct fabric *fabric, struct chime chime) {
  struct sockaddr_un address;
  socklen_t size = name_socket(&address, fabric, fabric->bells[chime.bell].channel);
  return syscall(SYS_sendto, fd, &chime, sizeof chime, MSG_DONTWAIT, &address, size) > 0;
}
