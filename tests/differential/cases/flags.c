// Flags, options and queue sizes.
#include <linux/sockios.h>
#include <netinet/tcp.h>

#include "../suite.h"

static long recv_all_eight(struct task *task) { return recv(task->fd, task->bytes, 8, MSG_WAITALL); }

static long peek_all_eight(struct task *task) { return recv(task->fd, task->bytes, 8, MSG_WAITALL | MSG_PEEK); }

// Shows that `call` waits through a first half and returns after the second.
static void show_wait_for_both_halves(struct pair p, long (*call)(struct task *)) {
  deliver(p.a, p.b, "half");
  struct task *reader = start_blocked(call, p.b);
  put(p.a, "full");
  show_join(reader);
}

CASE(peek_leaves_the_bytes_in_place) {
  struct pair p = warm_pair();
  show_recv(p.b, 64, MSG_PEEK | MSG_DONTWAIT);
  deliver(p.a, p.b, "first");
  show_recv(p.b, 3, MSG_PEEK);
  deliver(p.a, p.b, "second");
  show_recv(p.b, 64, MSG_PEEK);
  show_unread(p.b);
  show_recv(p.b, 7, 0);
  show_recv(p.b, 64, MSG_PEEK);
  show_unread(p.b);
}

CASE(waitall_waits_for_the_whole_buffer) {
  struct pair p = warm_pair();
  show_wait_for_both_halves(p, recv_all_eight);
  show_wait_for_both_halves(p, peek_all_eight);
  show_unread(p.b);
}

CASE(waitall_returns_short_for_dontwait_a_time_out_or_the_end) {
  struct pair p = warm_pair();
  deliver(p.a, p.b, "one");
  show_recv(p.b, 8, MSG_WAITALL | MSG_DONTWAIT);
  set_timeout(p.b, SO_RCVTIMEO, BRIEF_MS);
  deliver(p.a, p.b, "two");
  show_recv(p.b, 8, MSG_WAITALL);
  set_timeout(p.b, SO_RCVTIMEO, 0);
  put(p.a, "end");
  MUST(shutdown(p.a, SHUT_WR));
  show_recv(p.b, 8, MSG_WAITALL);
}

static long send_large_block(struct task *task) {
  static unsigned char block[2 * MIB];
  make_pattern(block, sizeof block, 0);
  return send(task->fd, block, sizeof block, 0);
}

CASE(waitall_gathers_a_block_larger_than_the_ring) {
  struct pair p = warm_pair();
  struct task *writer = start(send_large_block, p.a);
  show_recv(p.b, 5, MSG_WAITALL | MSG_PEEK);
  show_recv(p.b, 2 * MIB, MSG_WAITALL);
  show_join(writer);
}

CASE(trunc_discards_without_copying) {
  struct pair p = warm_pair();
  char untouched[4] = "same";
  deliver(p.a, p.b, "0123456789");
  SHOW(recv(p.b, untouched, 4, MSG_TRUNC));
  show_bytes(untouched, 4);
  SHOW(recv(p.b, NULL, 2, MSG_TRUNC));
  SHOW(recv(p.b, NULL, 64, MSG_TRUNC | MSG_PEEK));
  show_recv(p.b, 64, 0);
}

CASE(more_and_cork_lose_nothing) {
  struct pair p = warm_pair();
  SHOW(send(p.a, "head", 4, MSG_MORE));
  SHOW(send(p.a, "tail", 4, 0));
  show_recv(p.b, 8, MSG_WAITALL);
  set_option(p.a, IPPROTO_TCP, TCP_CORK, 1);
  put(p.a, "corked");
  set_option(p.a, IPPROTO_TCP, TCP_CORK, 0);
  show_recv(p.b, 6, MSG_WAITALL);
  SHOW(send(p.a, "alone", 5, MSG_MORE));
  show_recv(p.b, 5, MSG_WAITALL);
}

CASE(the_error_queue_is_empty) {
  struct pair p = warm_pair();
  deliver(p.a, p.b, "kept");
  show_recv(p.b, 64, MSG_ERRQUEUE);
  show_recv(p.b, 64, 0);
}

static int unsent(int fd) {
  int count;
  MUST(ioctl(fd, SIOCOUTQ, &count));
  return count;
}

CASE(the_send_queue_empties_once_the_peer_has_read) {
  struct pair p = warm_pair();
  drain(p.b, fill(p.a));
  for (int ms = 0; ms < PATIENCE_MS && unsent(p.a) > 0; ms++) usleep(1000);
  SHOW(unsent(p.a));
}

CASE(a_receive_time_out_gives_eagain) {
  struct pair p = warm_pair();
  set_timeout(p.b, SO_RCVTIMEO, BRIEF_MS);
  show_recv(p.b, 64, 0);
  show_exchange(p);
}

CASE(a_send_time_out_gives_eagain) {
  struct pair p = warm_pair();
  set_timeout(p.a, SO_SNDTIMEO, BRIEF_MS);
  size_t count = fill(p.a);
  SHOW(send(p.a, "x", 1, 0));
  drain(p.b, count);
  show_recv(p.b, 64, MSG_DONTWAIT);
}

CASE(an_accepted_socket_inherits_its_listeners_options) {
  struct address address;
  int listener = new_listener(&address), a = new_socket(0);
  set_timeout(listener, SO_RCVTIMEO, 2000);
  set_option(listener, SOL_SOCKET, SO_RCVLOWAT, 4);
  MUST(connect_to(a, &address));
  struct pair p = {a, MUST(accept(listener, NULL, NULL))};
  warm_up(p);
  SHOW(get_option(p.b, SOL_SOCKET, SO_RCVLOWAT));
  deliver(p.a, p.b, "low");
  show_ready(p.b);
  show_recv(p.b, 64, 0);
}

CASE(rcvlowat_holds_back_readiness_and_blocking_reads) {
  struct pair p = warm_pair();
  set_option(p.b, SOL_SOCKET, SO_RCVLOWAT, 8);
  deliver(p.a, p.b, "low");
  show_ready(p.b);
  show_recv(p.b, 64, MSG_DONTWAIT);
  show_wait_for_both_halves(p, task_poll);
  show_recv(p.b, 64, 0);
  deliver(p.a, p.b, "end");
  MUST(shutdown(p.a, SHUT_WR));
  show_recv(p.b, 64, 0);
}

CASE(options_read_back_as_they_were_set) {
  static const int options[][3] = {
      {SOL_SOCKET, SO_RCVLOWAT, 100}, {SOL_SOCKET, SO_RCVLOWAT, 0}, {SOL_SOCKET, SO_KEEPALIVE, 5},
      {IPPROTO_TCP, TCP_NODELAY, 1},  {IPPROTO_TCP, TCP_CORK, 7},   {IPPROTO_TCP, TCP_CORK, 0},
      {IPPROTO_TCP, TCP_NOTSENT_LOWAT, 4096},
  };
  struct pair p = warm_pair();
  for (size_t i = 0; i < COUNT(options); i++) {
    set_option(p.a, options[i][0], options[i][1], options[i][2]);
    printf("option %zu: %d\n", i, get_option(p.a, options[i][0], options[i][1]));
  }
  SHOW(setsockopt(p.a, SOL_SOCKET, SO_RCVLOWAT, "", 1));
  show_exchange(p);
}

CASE(linger_reads_back_as_set_while_bytes_are_unread) {
  struct pair p = warm_pair();
  struct linger linger;
  put(p.a, "unread");
  for (int round = 0; round < 2; round++) {
    SHOW(getsockopt(p.a, SOL_SOCKET, SO_LINGER, &linger, &(socklen_t){sizeof linger}));
    printf("on %d, seconds %d\n", linger.l_onoff, linger.l_linger);
    SHOW(setsockopt(p.a, SOL_SOCKET, SO_LINGER, &(struct linger){1, 5}, sizeof linger));
  }
  SHOW(hang_up(p.a));
  show_recv(p.b, 64, MSG_WAITALL);
  show_recv(p.b, 64, 0);
}

static void show_recv_with_inq(int fd, size_t size, size_t room, int flags) {
  char bytes[64];
  union {
    struct cmsghdr header;
    char space[64];
  } control = {0};
  struct msghdr message = {NULL, 0, &(struct iovec){bytes, size}, 1, room ? &control : NULL, room, 0};
  show_bytes(bytes, SHOW(recvmsg(fd, &message, flags)));
  printf("flags %#x, control of %zu\n", message.msg_flags, message.msg_controllen);
  printf("  length %zu, level %d, type %d, value %d\n", control.header.cmsg_len, control.header.cmsg_level,
         control.header.cmsg_type, *(int *)CMSG_DATA(&control.header));
}

// gRPC reads this way.
CASE(tcp_inq_tells_what_is_left) {
  struct pair p = warm_pair();
  set_option(p.b, IPPROTO_TCP, TCP_INQ, 1);
  deliver(p.a, p.b, "0123456789");
  show_recv_with_inq(p.b, 2, 64, MSG_PEEK);
  for (size_t room = 0; room <= 24; room += 6) show_recv_with_inq(p.b, 1, room, 0);
  show_recv_with_inq(p.b, 64, 64, 0);
  show_recv_with_inq(p.b, 64, 64, MSG_DONTWAIT);
  put(p.a, "end");
  MUST(shutdown(p.a, SHUT_WR));
  await_events(p.b, POLLRDHUP);
  show_recv_with_inq(p.b, 64, 64, MSG_WAITALL);
  show_recv_with_inq(p.b, 64, 64, 0);
  set_option(p.b, IPPROTO_TCP, TCP_INQ, 0);
  show_recv_with_inq(p.b, 64, 64, 0);
}

CASE(options_that_are_set_and_not_used_cost_no_lane) {
  struct address address;
  int listener = new_listener(&address), a = new_socket(0);
  set_option(a, IPPROTO_TCP, TCP_FASTOPEN_CONNECT, 1);
  set_option(listener, SOL_SOCKET, SO_ZEROCOPY, 1);
  set_option(listener, IPPROTO_TCP, TCP_INQ, 1);
  MUST(connect_to(a, &address));
  struct pair p = {a, MUST(accept(listener, NULL, NULL))};
  warm_up(p);
  SHOW(setsockopt(p.a, SOL_SOCKET, SO_PEEK_OFF, &(int){-1}, sizeof(int)));
  deliver(p.a, p.b, "inherited");
  show_recv_with_inq(p.b, 2, 64, 0);
}

CASE(a_send_with_msg_zerocopy_gets_its_notice) {
  struct pair p = warm_pair();
  set_option(p.a, SOL_SOCKET, SO_ZEROCOPY, 1);
  put(p.a, "one");
  allow_hand_back();
  SHOW(send(p.a, "two", 3, MSG_ZEROCOPY));
  show_recv(p.b, 6, MSG_WAITALL);
  await_events(p.a, POLLERR);
  SHOW(recvmsg(p.a, &(struct msghdr){0}, MSG_ERRQUEUE));
}

// wrk, for one, takes that EAGAIN for a broken connection.
CASE(a_small_read_after_poll_finds_bytes_of_a_large_write) {
  struct pair p = warm_pair();
  struct task *writer = start(send_large_block, p.a);
  long refusals = 0;
  char bytes[8 * KIB];
  for (long left = 2 * MIB, count; left > 0; left -= count > 0 ? count : 0) {
    await_events(p.b, POLLIN);
    count = recv(p.b, bytes, sizeof bytes, MSG_DONTWAIT);
    refusals += count <= 0;
  }
  SHOW(refusals);
  show_join(writer);
}
