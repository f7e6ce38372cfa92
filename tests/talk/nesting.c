// Steps that wait on an epoll set from outside.
#include <poll.h>
#include <sys/epoll.h>

#include "talk.h"

static int inner, outer;

static void by_poll(void) { CHECK(poll(&(struct pollfd){inner, POLLIN, 0}, 1, -1)); }

static void by_select(void) {
  fd_set set = {0};
  FD_SET(inner, &set);
  CHECK(select(inner + 1, &set, NULL, NULL, NULL));
}

static void by_epoll(void) { CHECK(epoll_wait(outer, &(struct epoll_event){0}, 1, -1)); }

static void (*await_inner)(void);

static ssize_t receive_when_told(void *bytes, size_t size) {
  await_inner();
  if (CHECK(epoll_wait(inner, &(struct epoll_event){0}, 1, 0)) != 1) errx(1, "a readable set has no event");
  return recv(current.fd, bytes, size, MSG_DONTWAIT);
}

// poll|select|epoll: puts the socket in a set. Each `recv` waits on that set so, and must then find an event and bytes.
STEP(nest) {
  const char *way = next_word();
  await_inner = !strcmp(way, "poll") ? by_poll : !strcmp(way, "select") ? by_select : by_epoll;
  if (!inner) {
    inner = CHECK(epoll_create1(0));
    outer = CHECK(epoll_create1(0));
    if (await_inner == by_epoll)
      CHECK(epoll_ctl(outer, EPOLL_CTL_ADD, inner, &(struct epoll_event){.events = EPOLLIN}));
  }
  CHECK(epoll_ctl(inner, EPOLL_CTL_ADD, current.fd, &(struct epoll_event){.events = EPOLLIN}));
  receive_some = receive_when_told;
}
