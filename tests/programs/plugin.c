// Built twice: as a library whose constructor and destructor wait for threads, and as the program that loads it.
// The loader holds its lock meanwhile, so a hook in those threads that asked it for a symbol would hang.
#include <arpa/inet.h>
#include <dlfcn.h>
#include <err.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <threads.h>
#include <unistd.h>

#ifndef AS_LIBRARY

int main(int argc, char **argv) {
  void *plugin = dlopen(argv[argc - 1], RTLD_NOW);
  if (!plugin || dlclose(plugin)) errx(1, "%s", dlerror());
}

#else

static int ends[2];
static pthread_t reader;

static void connect_ends(const char *host) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {inet_addr(host)}};
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  ends[0] = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1) ||
      getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}) ||
      connect(ends[0], (struct sockaddr *)&address, sizeof address) || (ends[1] = accept(listener, NULL, NULL)) < 0)
    err(1, "no connection");
}

static int write_nothing(void *unused) { return write(STDOUT_FILENO, unused, 0); }

static void *echo(void *unused) {
  for (char byte; read(ends[1], &byte, 1) == 1 && write(ends[1], &byte, 1) == 1;) continue;
  return unused;
}

__attribute__((constructor)) static void start(void) {
  thrd_t writer;
  if (getenv("C11") && (thrd_create(&writer, write_nothing, "") || thrd_join(writer, NULL))) errx(1, "no thread");
  connect_ends(getenv("ADDRESS"));
  if (pthread_create(&reader, NULL, echo, NULL)) errx(1, "no thread");
  if (write(ends[0], "!", 1) == 1 && read(ends[0], &(char){0}, 1) == 1) puts("echoed");
}

__attribute__((destructor)) static void stop(void) {
  void *result;
  if (!pthread_cancel(reader) && !pthread_join(reader, &result) && result == PTHREAD_CANCELED) puts("cancelled");
}

#endif
