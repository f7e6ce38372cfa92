// Built twice, against the oldest glibc at hand: as a program that asks for the current versions of functions, and as its
// plugin, which asks for the first ones and brings librt and libutil.
//   versions show PLUGIN               prints what tells the versions apart
//   versions send LIBRARY HOST PORT    sends a mebibyte by the `send` that is found through the library's handle
#include <aio.h>
#include <arpa/inet.h>
#include <dlfcn.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <pty.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef AS_LIBRARY
__asm__(".symver posix_spawn, posix_spawn@GLIBC_2.2.5");
__asm__(".symver posix_spawnp, posix_spawnp@GLIBC_2.2.5");
__asm__(".symver lio_listio, lio_listio@GLIBC_2.2.5");
#endif

// The first versions give a file that is no program to the shell.
static void show_spawns(void) {
  char *argv[] = {"./script", NULL};
  int errors[] = {posix_spawn(NULL, *argv, NULL, NULL, argv, environ), posix_spawnp(NULL, *argv, NULL, NULL, argv, environ)};
  for (int i = 0; i < 2; i++) printf("%s ", errors[i] == ENOEXEC ? "ENOEXEC" : errors[i] ? strerror(errors[i]) : "shell");
  while (wait(NULL) > 0) continue;
}

#ifdef AS_LIBRARY

// The first version takes away each request's own notification, in glibc 2.28.
static void show_list(void) {
  static char byte;
  static struct aiocb request = {.aio_lio_opcode = LIO_READ, .aio_buf = &byte, .aio_nbytes = 1}, *list[] = {&request};
  request.aio_fildes = open("script", O_RDONLY);
  request.aio_sigevent = (struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGURG};
  if (lio_listio(LIO_NOWAIT, list, 1, NULL)) err(1, "lio_listio");
  printf("%s ", request.aio_sigevent.sigev_notify == SIGEV_NONE ? "silent" : "signal");
}

void show(void) {
  int master, slave;
  show_spawns();
  show_list();
  if (shm_open("/no such name", O_RDONLY, 0) >= 0 || errno != ENOENT) err(1, "shm_open");
  if (openpty(&master, &slave, NULL, NULL, NULL)) err(1, "openpty");
}

#else

static void *find(const char *file, const char *name) {
  void *library = dlopen(file, RTLD_NOW), *found = library ? dlsym(library, name) : NULL;
  if (!found) errx(1, "%s", dlerror());
  return found;
}

static void send_through(const char *library, const char *host, int port) {
  static char block[1 << 10];
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(host)}};
  int fd = socket(AF_INET, SOCK_STREAM, 0);
  if (connect(fd, (struct sockaddr *)&address, sizeof address)) err(1, "connect");
  __typeof__(send) *found = find(library, "send");
  for (int i = 0; i < 1 << 10; i++)
    if (found(fd, block, sizeof block, 0) != sizeof block) err(1, "send");
}

static void *do_nothing(void *unused) { return unused; }

int main(int argc, char **argv) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, do_nothing, NULL) || pthread_join(thread, NULL)) return 1;
  if (argc == 5) {
    send_through(argv[2], argv[3], atoi(argv[4]));
  } else {
    show_spawns();
    ((void (*)(void))find(argv[2], "show"))();
  }
}

#endif
