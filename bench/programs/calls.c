// Repeats one cheap thing COUNT times, for a profiler or a clock: calls socket|pipe|start|start-socket|vfork COUNT
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(call) ({ __auto_type result_ = (call); if (result_ < 0) err(1, "%s", #call); result_; })

enum { SIZE = 64, WARM_UP_ROUNDS = 100, TOUCHED = 512 << 20 };

static char message[SIZE];
// A fork would have to copy its page tables.
static void *volatile touched;

// callgrind counts only inside the function that it is given by name.
__attribute__((noipa)) static ssize_t measured_send(int fd) { return send(fd, message, SIZE, 0); }
__attribute__((noipa)) static ssize_t measured_recv(int fd) { return recv(fd, message, SIZE, 0); }
__attribute__((noipa)) static ssize_t measured_write(int fd) { return write(fd, message, SIZE); }
__attribute__((noipa)) static ssize_t measured_read(int fd) { return read(fd, message, SIZE); }

static void connect_pair(int ends[2]) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  int listener = CHECK(socket(AF_INET, SOCK_STREAM, 0));
  CHECK(bind(listener, (struct sockaddr *)&address, sizeof address));
  CHECK(listen(listener, 1));
  CHECK(getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
  ends[1] = CHECK(socket(AF_INET, SOCK_STREAM, 0));
  CHECK(connect(ends[1], (struct sockaddr *)&address, sizeof address));
  ends[0] = CHECK(accept(listener, NULL, NULL));
}

// It also resolves each symbol, which the first call would otherwise pay for.
static void warm_up(int ends[2], ssize_t (*put)(int), ssize_t (*take)(int)) {
  for (int round = 0; round < WARM_UP_ROUNDS; round++) {
    CHECK(put(ends[1]));
    CHECK(take(ends[0]));
  }
}

static ssize_t plain_send(int fd) { return send(fd, message, SIZE, 0); }
static ssize_t plain_recv(int fd) { return recv(fd, message, SIZE, 0); }
static ssize_t plain_write(int fd) { return write(fd, message, SIZE); }
static ssize_t plain_read(int fd) { return read(fd, message, SIZE); }

static void transfer(int ends[2], ssize_t (*put)(int), ssize_t (*take)(int), long count) {
  while (count--)
    if (put(ends[1]) != SIZE || take(ends[0]) != SIZE) errx(1, "a transfer was short");
}

static void spawn(char **command) {
  if (posix_spawn(NULL, command[0], NULL, NULL, command, environ)) errx(1, "posix_spawn failed");
}

static void spawn_by_vfork(char **command) {
  pid_t child = vfork();
  if (child == 0) _exit(execv(command[0], command));
  CHECK(child);
}

static void print_start_time(long count, void (*start_child)(char **), char **command) {
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (long i = 0; i < count; i++) {
    start_child(command);
    CHECK(wait(NULL));
  }
  clock_gettime(CLOCK_MONOTONIC, &end);
  printf("%f\n", ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / count);
}

int main(int argc, char **argv) {
  if (argc != 3) errx(2, "usage: calls socket|pipe|start|start-socket|vfork COUNT");
  long count = atol(argv[2]);
  int ends[2];
  if (strcmp(argv[1], "socket") == 0) {
    connect_pair(ends);
    warm_up(ends, plain_send, plain_recv);
    transfer(ends, measured_send, measured_recv, count);
  } else if (strcmp(argv[1], "pipe") == 0) {
    CHECK(pipe(ends));
    warm_up(ends, plain_write, plain_read);
    transfer(ends, measured_write, measured_read, count);
  } else if (strcmp(argv[1], "start") == 0) {
    print_start_time(count, spawn, (char *[]){"/bin/true", NULL});
  } else if (strcmp(argv[1], "vfork") == 0) {
    connect_pair(ends);
    for (int end = 0; end < 2; end++) CHECK(fcntl(ends[end], F_SETFD, FD_CLOEXEC));
    transfer(ends, plain_send, plain_recv, 100 * count);
    touched = memset(malloc(TOUCHED), 1, TOUCHED);
    CHECK(unsetenv("LD_PRELOAD"));
    print_start_time(count, spawn_by_vfork, (char *[]){"/bin/true", NULL});
  } else if (count > 0) {
    print_start_time(count, spawn, (char *[]){"/proc/self/exe", argv[1], "0", NULL});
  } else {
    CHECK(socket(AF_INET, SOCK_STREAM, 0));
  }
}
