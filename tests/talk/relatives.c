// Steps by which several processes share a socket, and checks that it is still whole afterwards.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/resource.h>

#include "../programs/rights.h"
#include "talk.h"

enum { EVENT_DATA = 7 };

static int courier[2], epoll = -1;

// STEPS: a forked child takes these, with commas for spaces. The script goes on meanwhile.
STEP(child) {
  char *steps = next_word();
  if (CHECK(fork())) return;
  for (char *comma; (comma = strchr(steps, ','));) *comma = ' ';
  run_steps(steps);
  exit(0);
}

static void await_idle_program(pid_t child) {
  CHECK(child);
  if (child_status()) errx(1, "the idle program failed");
}

// These two run a program that inherits the socket, and has no use for it.

STEP(fork_exec_idle) {
  pid_t child = fork();
  if (child == 0) _exit(execlp("true", "true", NULL));
  await_idle_program(child);
}

STEP(vfork_exec_idle) {
  pid_t child = vfork();
  if (child == 0) _exit(execlp("true", "true", NULL));
  await_idle_program(child);
}

// Makes a unix socket, by which this process and its children can `hand`, `fetch` and `nod`.
STEP(courier) { CHECK(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0, courier)); }

// Sends the socket by SCM_RIGHTS, and keeps it too.
STEP(hand) { CHECK(carry(courier[0], current.fd)); }

STEP(fetch) { current = (struct stream){.fd = CHECK(carry(courier[1], -1))}; }

STEP(nod) { CHECK(write(courier[1], "!", 1)); }

STEP(await_nod) { CHECK(read(courier[0], &(char){0}, 1)); }

// As a privilege-separated server does.
STEP(forbid_descriptors) { CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0})); }

// These two need `unshare` first. Only children enter a new pid namespace.

STEP(new_pids) { CHECK(unshare(CLONE_NEWPID)); }

STEP(new_network) { CHECK(unshare(CLONE_NEWNET)); }

// FILE: copies the descriptor and closes the copy, again and again until the file exists.
STEP(juggle) {
  for (char *path = next_word(); access(path, F_OK);)
    for (int i = 0; i < 100; i++) CHECK(close(CHECK(dup(current.fd))));
}

STEP(close_listener) { CHECK(close(listener)); }

// The descriptor must still be a TCP socket, with both its addresses.
STEP(is_tcp) {
  struct sockaddr_storage own, peer;
  CHECK(getsockname(current.fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}));
  CHECK(getpeername(current.fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}));
  if (own.ss_family == AF_UNIX || peer.ss_family == AF_UNIX) errx(1, "the descriptor has become a unix socket");
  CHECK(setsockopt(current.fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
}

// Puts the socket in a level-triggered set, for `readable epoll`.
STEP(watch) {
  if (epoll < 0) epoll = CHECK(epoll_create1(EPOLL_CLOEXEC));
  CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, current.fd, &(struct epoll_event){EPOLLIN, {.u64 = EVENT_DATA}}));
}

// poll|select|epoll: waits so until the socket is readable. A read must then have something to give.
STEP(readable) {
  const char *way = next_word();
  if (strcmp(way, "poll") == 0) {
    CHECK(poll(&(struct pollfd){current.fd, POLLIN, 0}, 1, -1));
  } else if (strcmp(way, "select") == 0) {
    fd_set set = {0};
    FD_SET(current.fd, &set);
    CHECK(select(current.fd + 1, &set, NULL, NULL, NULL));
  } else {
    struct epoll_event event;
    CHECK(epoll_wait(epoll, &event, 1, -1));
    if (event.data.u64 != EVENT_DATA) errx(1, "the event has foreign data");
  }
  if (recv(current.fd, &(char){0}, 1, MSG_PEEK | MSG_DONTWAIT) < 0) err(1, "a read after %s", way);
}

STEP(still_readable) { CHECK(recv(current.fd, &(char){0}, 1, MSG_PEEK | MSG_DONTWAIT)); }
