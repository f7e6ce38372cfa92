// Steps for a program that never sleeps, and leaves the library's background thread no core.
#include <dirent.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "talk.h"

static int line[2];

static void read_about(pid_t thread, const char *name, char text[static 64]) {
  snprintf(text, 64, "/proc/%d/%s", thread, name);
  int file = CHECK(open(text, O_RDONLY));
  text[CHECK(read(file, text, 63))] = 0;
  close(file);
}

// Gives zero if there is none yet.
static pid_t background_thread(pid_t process) {
  char text[64];
  pid_t found = 0;
  snprintf(text, sizeof text, "/proc/%d/task", process);
  DIR *threads = opendir(text);
  for (struct dirent *entry; !found && (entry = readdir(threads));) {
    pid_t thread = atoi(entry->d_name);
    if (thread) read_about(thread, "comm", text);
    if (thread && strcmp(text, "sidelane\n") == 0) found = thread;
  }
  closedir(threads);
  return found;
}

// A starved thread gets the core when the program waits for its lock. So this one is stopped while it has none.
static void stop_asleep(pid_t thread) {
  CHECK(ptrace(PTRACE_SEIZE, thread, 0, 0));
  for (char call[64];; usleep(1000)) {
    CHECK(ptrace(PTRACE_INTERRUPT, thread, 0, 0));
    CHECK(waitpid(thread, NULL, __WALL));
    read_about(thread, "syscall", call);
    if (atoi(call) == SYS_epoll_pwait) return;
    CHECK(ptrace(PTRACE_CONT, thread, 0, 0));
  }
}

// Starts the process that `starve` needs. It comes before any connection, so that it holds none.
STEP(starvable) {
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, line));
  pid_t child = CHECK(fork()), thread;
  close(line[child != 0]);
  // It fails where Yama does not restrict tracing.
  if (child) return (void)prctl(PR_SET_PTRACER, child);
  char byte;
  if (CHECK(read(line[1], &byte, 1))) {
    while (!(thread = background_thread(getppid()))) usleep(1000);
    stop_asleep(thread);
    CHECK(write(line[1], &byte, 1));
    CHECK(read(line[1], &byte, 1));
  }
  _exit(0);
}

// The background thread stands still from here to `unstarve`. A real-time priority would do that too, but needs root.
STEP(starve) {
  char byte = 0;
  CHECK(write(line[0], &byte, 1));
  if (CHECK(read(line[0], &byte, 1)) != 1) errx(1, "the background thread was not stopped");
}

STEP(unstarve) {
  close(line[0]);
  CHECK(wait(NULL));
}

static bool (*is_ready)(short event);
static int epoll_fd;

static bool always(short event __attribute__((unused))) { return true; }

static bool by_poll(short event) { return CHECK(poll(&(struct pollfd){current.fd, event, 0}, 1, 0)); }

static bool by_epoll(short event) {
  static short watched = -1;
  if (watched != event)
    CHECK(epoll_ctl(epoll_fd, EPOLL_CTL_MOD, current.fd, &(struct epoll_event){watched = event, {0}}));
  return CHECK(epoll_wait(epoll_fd, &(struct epoll_event){0}, 1, 0));
}

static ssize_t send_busily(const void *bytes, size_t size) {
  for (ssize_t count;;)
    if (is_ready(POLLOUT) && ((count = send(current.fd, bytes, size, MSG_DONTWAIT)) >= 0 || errno != EAGAIN))
      return count;
}

static ssize_t receive_busily(void *bytes, size_t size) {
  for (ssize_t count;;)
    if (is_ready(POLLIN) && ((count = recv(current.fd, bytes, size, MSG_DONTWAIT)) >= 0 || errno != EAGAIN))
      return count;
}

// calls|poll|epoll: from here on, `send` and `recv` repeat that until they can go on, and never sleep.
STEP(busy) {
  const char *way = next_word();
  is_ready = strcmp(way, "poll") == 0 ? by_poll : strcmp(way, "epoll") == 0 ? by_epoll : always;
  if (is_ready == by_epoll)
    CHECK(epoll_ctl(epoll_fd = CHECK(epoll_create1(0)), EPOLL_CTL_ADD, current.fd, &(struct epoll_event){0}));
  send_some = send_busily;
  receive_some = receive_busily;
}
