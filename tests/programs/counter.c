// A second preload that hooks read, as a fiber library does. It prints how many bytes it has seen come from sockets.
#include <dlfcn.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static size_t seen;

ssize_t read(int fd, void *bytes, size_t size) {
  __typeof__(read) *next = dlsym(RTLD_NEXT, "read");
  struct stat status;
  ssize_t count = next(fd, bytes, size);
  if (count > 0 && gettid() == getpid() && fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode)) seen += count;
  return count;
}

__attribute__((destructor)) static void tell(void) { printf("%zu\n", seen); }
