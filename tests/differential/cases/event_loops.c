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
