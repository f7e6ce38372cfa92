// A seeded sequence of calls. Each step waits for its effect to reach the peer, so the trace has no race in it.
#include <netinet/tcp.h>

#include "suite.h"

enum { CONNECTIONS = 4, STEPS = 150, STEPS_AFTER_CLOSE = 12 };
// Less than TCP or a lane buffers, so that no send is ever short and every open end is writable.
enum { MOST_UNREAD = 40 * KIB };

struct end {
  const char *name;
  int fd, epoll;
  size_t sent;
  bool shut, closed;
  struct end *peer;
};

static uint64_t state;

static size_t below(size_t limit) {
  state = state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
  return (state >> 33) % limit;
}

// Small sizes are as likely as large ones.
static size_t some_size(void) { return below((size_t)2 << below(15)); }

static void step_send(struct end *end) {
  static unsigned char bytes[MOST_UNREAD];
  if (end->peer->closed) return;  // The answering reset would race with the next step.
  size_t before = unread(end->peer->fd), size = some_size() % (MOST_UNREAD - before + 1), cut = below(size + 1);
  struct iovec parts[] = {{bytes, cut}, {bytes + cut, size - cut}};
  make_pattern(bytes, size, end->sent);
  long count;
  switch (below(4)) {
    case 0: count = SHOW(write(end->fd, bytes, size)); break;
    case 1: count = SHOW(send(end->fd, bytes, size, MSG_DONTWAIT)); break;
    case 2: count = SHOW(writev(end->fd, parts, 2)); break;
    default: count = SHOW(sendmsg(end->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL));
  }
  if (count <= 0) return;
  end->sent += count;
  await_unread(end->peer->fd, before + count);
}

static void step_recv(struct end *end) {
  static const int flags[] = {0, 0, 0, MSG_PEEK, MSG_WAITALL, MSG_TRUNC, MSG_PEEK | MSG_WAITALL};
  size_t size = 1 + some_size();
  show_recv(end->fd, size, MSG_DONTWAIT | flags[below(COUNT(flags))]);
}

static void step_readv(struct end *end) {
  static unsigned char bytes[2 * MOST_UNREAD];
  size_t first = some_size(), second = some_size();
  struct iovec parts[] = {{bytes, first}, {bytes + first, second}};
  MUST(fcntl(end->fd, F_SETFL, O_NONBLOCK));
  show_bytes(bytes, SHOW(readv(end->fd, parts, 2)));
  MUST(fcntl(end->fd, F_SETFL, 0));
}

static void step_poll(struct end *end) { show_ready(end->fd); }

static void step_epoll_wait(struct end *end) { show_epoll(end->epoll, 0); }

// An edge that is not asked for again may or may not repeat, so edge triggers come with ONESHOT.
static void step_epoll_ctl(struct end *end) {
  static const int operations[] = {EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_MOD, EPOLL_CTL_DEL};
  static const unsigned bits[] = {EPOLLIN, EPOLLOUT, EPOLLRDHUP, EPOLLONESHOT | EPOLLET};
  unsigned events = 0;
  for (size_t i = 0; i < COUNT(bits); i++) events |= below(2) ? bits[i] : 0;
  int operation = operations[below(COUNT(operations))];
  printf("operation %d, events %#x\n", operation, events);
  SHOW(epoll_set(end->epoll, operation, end->fd, events, below(256)));
}

static void step_inspect(struct end *end) {
  show_unread(end->fd);
  show_pending_error(end->fd);
}

static void step_lowat(struct end *end) {
  int bytes = below(2) ? 1 : below(100);
  printf("SO_RCVLOWAT %d\n", bytes);
  set_option(end->fd, SOL_SOCKET, SO_RCVLOWAT, bytes);
}

static void step_dup(struct end *end) {
  int copy = MUST(dup(end->fd));
  show_recv(copy, 1 + some_size(), MSG_DONTWAIT);
  SHOW(close(copy));
}

static void step_shutdown(struct end *end) {
  if (end->shut || end->peer->closed) return;
  SHOW(shutdown(end->fd, SHUT_WR));
  end->shut = true;
  await_events(end->peer->fd, POLLRDHUP);
}

static const struct {
  void (*run)(struct end *);
  size_t weight;
} steps[] = {{step_send, 60},      {step_recv, 40},    {step_readv, 10}, {step_poll, 25}, {step_epoll_wait, 25},
             {step_epoll_ctl, 20}, {step_inspect, 10}, {step_lowat, 5},  {step_dup, 5},   {step_shutdown, 2}};

static void take_step(struct end *end) {
  size_t total = 0, chosen = 0;
  for (size_t i = 0; i < COUNT(steps); i++) total += steps[i].weight;
  for (size_t ticket = below(total); ticket >= steps[chosen].weight; chosen++) ticket -= steps[chosen].weight;
  printf("-- %s\n", end->name);
  steps[chosen].run(end);
}

static void close_first(struct end *end) {
  if (below(2)) drain(end->fd, unread(end->fd));
  bool resets = unread(end->fd) > 0 && !(end->shut && end->peer->shut);
  printf("-- %s closes with %d bytes unread\n", end->name, unread(end->fd));
  MUST(hang_up(end->fd));
  end->closed = true;
  await_events(end->peer->fd, resets ? POLLERR : POLLRDHUP);
}

CASE(random_calls) {
  state = settings.seed;
  for (int connection = 0; connection < CONNECTIONS; connection++) {
    struct pair p = warm_pair();
    struct end ends[] = {{.name = "a", .fd = p.a, .peer = &ends[1]}, {.name = "b", .fd = p.b, .peer = &ends[0]}};
    for (int i = 0; i < 2; i++) {
      ends[i].epoll = MUST(epoll_create1(0));
      set_option(ends[i].fd, IPPROTO_TCP, TCP_NODELAY, 1);
    }
    for (int i = 0; i < STEPS; i++) take_step(&ends[below(2)]);
    struct end *survivor = &ends[below(2)];
    close_first(survivor->peer);
    for (int i = 0; i < STEPS_AFTER_CLOSE; i++) take_step(survivor);
    MUST(close(survivor->fd) | close(ends[0].epoll) | close(ends[1].epoll));
  }
}
