// Steps that reach the socket by a route which a preload does not cover by itself.
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/syscall.h>

#include "../programs/raw.h"
#include "talk.h"

enum { STACK_SIZE = 1 << 20 };

static ssize_t (*found_send)(int, const void *, size_t, int), (*found_recv)(int, void *, size_t, int);

static ssize_t send_by_found(const void *bytes, size_t size) { return found_send(current.fd, bytes, size, 0); }

static ssize_t receive_by_found(void *bytes, size_t size) { return found_recv(current.fd, bytes, size, 0); }

static void use_functions(void *library, const char *send_name, const char *recv_name) {
  if (!library || !(found_send = dlsym(library, send_name)) || !(found_recv = dlsym(library, recv_name)))
    errx(1, "%s", dlerror());
  send_some = send_by_found;
  receive_some = receive_by_found;
}

// FILE: libcourier.so.
STEP(deep_bound) { use_functions(dlopen(next_word(), RTLD_LAZY | RTLD_DEEPBIND), "courier_send", "courier_recv"); }

// FILE: as above.
STEP(other_libc) { use_functions(dlmopen(LM_ID_NEWLM, next_word(), RTLD_LAZY), "courier_send", "courier_recv"); }

STEP(libc_handle) { use_functions(dlopen("libc.so.6", RTLD_LAZY), "send", "recv"); }

static char *new_stack(void) {
  return (char *)mmap(NULL, STACK_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + STACK_SIZE;
}

static int go_on(void *unused __attribute__((unused))) {
  run_script();
  return 0;
}

// FLAGS: a child of clone goes on, and ends by returning.
STEP(clone) {
  int flags = next_number();
  CHECK(clone(go_on, new_stack(), flags | SIGCHLD, NULL));
  if (!(flags & CLONE_FILES)) CHECK(close(current.fd));
  exit(child_status());
}

static int exit_at_once(void *unused __attribute__((unused))) { _exit(0); }

static int run_true(void *unused __attribute__((unused))) { _exit(execl("/bin/true", "true", NULL)); }

// libc's own open, write and close need a thread pointer in any process that has had a second thread.
static int prepare_and_run(void *unused) {
  int null = syscall(SYS_openat, AT_FDCWD, "/dev/null", O_RDWR);
  bool has_failed = syscall(SYS_chdir, "/") || dup2(null, 0) || syscall(SYS_close, null) ||
                    sigaction(SIGPIPE, &(struct sigaction){.sa_handler = SIG_DFL}, NULL) ||
                    prctl(PR_SET_NAME, "blank") || close_range(3, ~0U, 0);
  return has_failed || run_true(unused);
}

// Tasks that share this memory and have a blank thread pointer exit, or run a program.
STEP(blank_tasks) {
  int (*tasks[])(void *) = {exit_at_once, run_true, prepare_and_run};
  for (size_t i = 0; i < 2 * COUNT(tasks); i++) {
    char *blank = new_stack() - STACK_SIZE / 2;
    int flags = CLONE_VM | CLONE_SETTLS | SIGCHLD | (i < COUNT(tasks) ? CLONE_VFORK : 0);
    CHECK(clone(tasks[i % COUNT(tasks)], new_stack(), flags, NULL, NULL, blank, NULL));
    int status = child_status();
    if (status) errx(1, "task %zu ended with status %d", i, status);
  }
}

long (*call_past_libc)(long, long, long, long, long, long) = raw_call;

// FILE: a build of raw.c, which makes the raw calls from here on. Without this step the scan cannot see them.
STEP(raw_plugin) {
  void *library = dlopen(next_word(), RTLD_LAZY);
  if (!library || !(call_past_libc = dlsym(library, "plugin_call"))) errx(1, "%s", dlerror());
}

static void send_by(ssize_t (*way)(const void *, size_t), size_t size) {
  __auto_type usual = send_some;
  send_some = way;
  send_pattern(size);
  send_some = usual;
}

static ssize_t send_raw(const void *bytes, size_t size) {
  return call_past_libc(SYS_write, current.fd, (long)bytes, size, 0, 0);
}

// SIZE
STEP(raw_send) { send_by(send_raw, next_number()); }

static ssize_t send_by_constructor(const void *byte, size_t size) {
  char greeting[16];
  sprintf(greeting, "%c%d", *(char *)byte, current.fd);
  CHECK(setenv("RAW_GREETING", greeting, true));
  step_raw_plugin();
  return size;
}

// FILE: as `raw-plugin`, and its constructor sends the next byte.
STEP(raw_greeting) { send_by(send_by_constructor, 1); }

static int decoy[2];

// socket|pipe: one of that kind takes the number of this socket, which stays open where the hooks cannot see.
STEP(raw_replace) {
  CHECK(strcmp(next_word(), "pipe") ? socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, decoy) : pipe2(decoy, O_NONBLOCK));
  CHECK(call_past_libc(SYS_dup, current.fd, 0, 0, 0, 0));
  CHECK(call_past_libc(SYS_dup3, decoy[1], current.fd, 0, 0, 0));
}

// Nothing has been done to that replacement. If it still has the number, a write there reaches it.
STEP(replacement_works) {
  char bytes[2];
  CHECK(write(fcntl(current.fd, F_GETFD) < 0 ? decoy[1] : current.fd, "!", 1));
  if (CHECK(read(decoy[0], bytes, sizeof bytes)) != 1 || *bytes != '!') errx(1, "it has foreign bytes");
  struct linger linger = {0};
  getsockopt(decoy[1], SOL_SOCKET, SO_LINGER, &linger, &(socklen_t){sizeof linger});
  if (linger.l_onoff) errx(1, "it has a foreign option");
}

static _Atomic bool has_listened;

static void *listen_anywhere(void *unused) {
  CHECK(listen(CHECK(socket(AF_INET, SOCK_STREAM, 0)), 1));
  has_listened = true;
  return unused;
}

static int stop_at_once(struct dl_phdr_info *object, size_t size, void *unused) { return object || size || unused; }

// Forks again and again while another thread is in its first `listen`. Each child needs the loader's lock, and listens too.
STEP(fork_during_listen) {
  if ((errno = pthread_create(&(pthread_t){0}, NULL, listen_anywhere, NULL))) err(1, "pthread_create");
  size_t children = 0;
  for (; !has_listened && children < 20; children++, usleep(5000)) {
    if (CHECK(fork()) == 0) {
      dl_iterate_phdr(stop_at_once, NULL);
      _exit(listen_anywhere(NULL) != NULL);
    }
  }
  while (children--)
    if (child_status()) errx(1, "a child has failed");
}

// After each of the steps below, a receive first waits by a raw system call.

static int epoll;

static ssize_t receive_after_poll(void *bytes, size_t size) {
  call_past_libc(SYS_ppoll, (long)&(struct pollfd){current.fd, POLLIN, 0}, 1, 0, 0, 0);
  return read(current.fd, bytes, size);
}

static ssize_t receive_after_busy_poll(void *bytes, size_t size) {
  while (!call_past_libc(SYS_ppoll, (long)&(struct pollfd){current.fd, POLLIN, 0}, 1, (long)&(struct timespec){0}, 0, 0))
    usleep(1000);
  return read(current.fd, bytes, size);
}

static ssize_t receive_after_select(void *bytes, size_t size) {
  fd_set readable;
  FD_ZERO(&readable);
  FD_SET(current.fd, &readable);
  call_past_libc(SYS_select, current.fd + 1, (long)&readable, 0, 0, 0);
  return read(current.fd, bytes, size);
}

static ssize_t receive_after_epoll(void *bytes, size_t size) {
  call_past_libc(SYS_epoll_pwait, epoll, (long)&(struct epoll_event){0}, 1, -1, 0);
  return read(current.fd, bytes, size);
}

static ssize_t receive_raw(void *bytes, size_t size) {
  long count = call_past_libc(SYS_read, current.fd, (long)bytes, size, 0, 0);
  return count < 0 ? errno = -count, -1 : count;
}

STEP(raw_poll) { receive_some = receive_after_poll; }

STEP(raw_busy_poll) { receive_some = receive_after_busy_poll; }

STEP(raw_select) { receive_some = receive_after_select; }

STEP(raw_epoll) {
  epoll = CHECK(call_past_libc(SYS_epoll_create1, 0, 0, 0, 0, 0));
  CHECK(call_past_libc(SYS_epoll_ctl, epoll, EPOLL_CTL_ADD, current.fd, (long)&(struct epoll_event){.events = EPOLLIN}, 0));
  receive_some = receive_after_epoll;
}

STEP(raw_read) { receive_some = receive_raw; }
