// The habits of event loops, which queue their writes and hold both ends on one thread.
#include "../suite.h"

// The block is a multiple of every ring size, so its last write can fill a ring to the byte. Whether the next write
// is then refused depends on buffer sizes, and is not shown. Either way its byte must follow.
CASE(a_byte_queued_behind_a_large_write_follows_it) {
  enum { SIZE = 8 * MIB };
  static unsigned char sent[SIZE + 1], received[SIZE + 1];
  make_pattern(sent, sizeof sent, 0);
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN, p.b);
  MUST(epoll_set(epoll, EPOLL_CTL_ADD, p.a, EPOLLOUT | EPOLLET, p.a));

  size_t written = 0, taken = 0;
  struct epoll_event event;
  while (taken < sizeof received && MUST(epoll_wait(epoll, &event, 1, PATIENCE_MS)) == 1) {
    if (event.data.u64 == (uint64_t)p.b) {
      size_t left = sizeof received - taken;
      taken += MUST(recv(p.b, received + taken, left < 32 * KIB ? left : 32 * KIB, MSG_DONTWAIT));
      continue;
    }
    while (written < sizeof sent) {
      long count = send(p.a, sent + written, written < SIZE ? SIZE - written : 1, MSG_DONTWAIT);
      if (count < 0 && errno == EAGAIN) break;
      written += MUST(count);
    }
  }
  SHOW(taken);
  SHOW(memcmp(sent, received, sizeof sent));
}

// An eager end holds its first bytes for the lane, so they arrive later than on TCP, but with no further call of the
// sender's.
CASE(a_request_written_before_accept_is_answered) {
  struct address address;
  int listener = new_listener(&address);
  struct pair p = {.a = new_socket(0)};
  MUST(connect_to(p.a, &address));
  SHOW(send(p.a, "request", 7, MSG_DONTWAIT));
  p.b = MUST(accept(listener, NULL, NULL));
  await_events(p.b, POLLIN);
  show_recv(p.b, 64, MSG_DONTWAIT);
  SHOW(send(p.b, "reply", 5, MSG_DONTWAIT));
  await_events(p.a, POLLIN);
  show_recv(p.a, 64, MSG_DONTWAIT);
  warm_up(p);
}
