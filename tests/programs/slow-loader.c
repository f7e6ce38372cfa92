// A preload under which loading librdmacm takes seconds, with a file open all that time.
#include <dlfcn.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

void *dlopen(const char *name, int flags) {
  __typeof__(dlopen) *real = dlsym(RTLD_NEXT, "dlopen");
  if (name && strstr(name, "librdmacm") && !(flags & RTLD_NOLOAD)) {
    int file = open("loaded", O_CREAT | O_WRONLY, 0666);
    sleep(4);
    close(file);
  }
  return real(name, flags);
}
