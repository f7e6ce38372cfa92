// Half-close, close, resets and SIGPIPE.
#include <err.h>
#include <netinet/tcp.h>
#include <sys/syscall.h>

#include "../../programs/raw.h"
#include "../suite.h"

CASE(close_delivers_the_last_bytes_and_then_the_end) {
  struct pair p = warm_pair();
  put(p.a, "last words");
  SHOW(hang_up(p.a));
  await_events(p.b, POLLRDHUP);
  show_ready(p.b);
  for (int i = 0; i < 3; i++) show_recv(p.b, 64, 0);
  show_pending_error(p.b);
}

CASE(half_close_leaves_the_other_direction_open) {
  struct pair p = warm_pair();
  put(p.a, "request");
  SHOW(shutdown(p.a, SHUT_WR));
  SHOW(send(p.a, "x", 1, 0));
  show_ready(p.a);
  show_recv(p.b, 64, MSG_WAITALL);
  show_recv(p.b, 64, 0);
  show_ready(p.b);
  put(p.b, "reply");
  SHOW(shutdown(p.b, SHUT_WR));
  show_recv(p.a, 64, MSG_WAITALL);
  show_ready(p.a);
  show_ready(p.b);
}

CASE(shutting_down_reads_keeps_what_has_arrived) {
  struct pair p = warm_pair();
  deliver(p.a, p.b, "before");
  SHOW(shutdown(p.b, SHUT_RD));
  show_ready(p.b);
  show_recv(p.b, 64, 0);
  show_recv(p.b, 64, 0);
  show_ready(p.a);
  show_exchange(p);
}

CASE(shutting_down_both_ways_hangs_up) {
  struct pair p = warm_pair();
  SHOW(shutdown(p.a, 7));
  SHOW(shutdown(p.a, SHUT_RDWR));
  show_ready(p.a);
  show_recv(p.a, 64, 0);
  show_recv(p.b, 64, 0);
  show_ready(p.b);
}

// The state changes only when the other end's answer has come.
static void show_state(int fd, int awaited) {
  struct tcp_info info;
  for (int ms = 0;; ms++, usleep(1000)) {
    MUST(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}));
    if (info.tcpi_state == awaited) break;
    if (ms == PATIENCE_MS) errx(1, "the state is %d, and not %d", info.tcpi_state, awaited);
  }
  struct sockaddr_storage peer;
  SHOW(getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer}));
}

CASE(each_shutdown_shows_in_the_state_and_in_getpeername) {
  struct pair p = warm_pair();
  MUST(shutdown(p.a, SHUT_RD));
  show_state(p.a, TCP_ESTABLISHED);
  MUST(shutdown(p.b, SHUT_WR));
  show_state(p.b, TCP_FIN_WAIT2);
  show_state(p.a, TCP_CLOSE_WAIT);
  SHOW(shutdown(p.b, SHUT_WR));
  SHOW(shutdown(p.a, SHUT_WR));
  show_state(p.a, TCP_CLOSE);
  show_state(p.b, TCP_CLOSE);
  SHOW(shutdown(p.a, SHUT_RDWR));
  SHOW(shutdown(p.b, SHUT_RD));
}

static void write_after_shutdowns(int first, int second) {
  struct pair p = warm_pair();
  deliver(p.a, p.b, "before");
  put(p.b, "last words");
  MUST(shutdown(p.b, first) | shutdown(p.b, second));
  await_events(p.a, POLLRDHUP);
  // Under churn, the kernel may hear of the second shutdown a little after the first.
  usleep(settings.under_churn * 4 * BRIEF_MS * 1000);
  SHOW(write(p.a, "", 0));
  allow_hand_back();
  SHOW(write(p.a, "x", 1));
  await_events(p.a, POLLERR);
  await_events(p.b, POLLERR);
  SHOW(write(p.a, "x", 1));
  for (int i = 0; i < 2; i++) show_recv(p.a, 64, 0);
  for (int i = 0; i < 3; i++) show_recv(p.b, 64, 0);
}

CASE(a_write_to_a_peer_that_has_shut_both_ways_resets_the_connection) {
  write_after_shutdowns(SHUT_RDWR, SHUT_RDWR);
  write_after_shutdowns(SHUT_RD, SHUT_WR);
}

// A copy that the library cannot see holds the kernel's close back, so that the lane's news comes first.
CASE(after_a_fin_each_way_unread_bytes_reset_nothing) {
  struct pair p = warm_pair();
  int copy = MUST(raw_call(SYS_pidfd_getfd, MUST(syscall(SYS_pidfd_open, getpid(), 0)), p.b, 0, 0, 0));
  deliver(p.a, p.b, "never read");
  MUST(shutdown(p.a, SHUT_WR) | shutdown(p.b, SHUT_WR));
  await_events(p.a, POLLRDHUP);
  await_events(p.b, POLLRDHUP);
  MUST(hang_up(p.b));
  usleep(BRIEF_MS * 1000);
  show_ready(p.a);
  MUST(close(copy));
  usleep(BRIEF_MS * 1000);
  show_ready(p.a);
  show_pending_error(p.a);
  SHOW(send(p.a, "x", 1, 0));
}

CASE(close_with_unread_bytes_resets_the_peer) {
  struct pair p = warm_pair();
  deliver(p.a, p.b, "never read");
  SHOW(hang_up(p.b));
  await_events(p.a, POLLERR);
  show_ready(p.a);
  show_recv(p.a, 64, 0);
  show_recv(p.a, 64, 0);
  SHOW(send(p.a, "x", 1, 0));
  show_ready(p.a);
}

CASE(bytes_received_before_a_reset_come_before_its_error) {
  struct pair p = warm_pair();
  deliver(p.a, p.b, "survivor");
  reset(p.a, p.b);
  for (int i = 0; i < 3; i++) show_recv(p.b, 64, 0);
}

CASE(a_reset_is_reported_once_to_whichever_call_comes_first) {
  struct pair p = warm_pair(), q = warm_pair();
  reset(p.a, p.b);
  show_pending_error(p.b);
  show_pending_error(p.b);
  show_recv(p.b, 64, 0);
  reset(q.b, q.a);
  SHOW(send(q.a, "x", 1, 0));
  SHOW(send(q.a, "x", 1, 0));
  show_pending_error(q.a);
  SHOW(shutdown(q.a, SHUT_WR));
}

CASE(the_first_write_to_a_closed_peer_succeeds_and_the_next_fails) {
  struct pair p = warm_pair();
  MUST(hang_up(p.b));
  await_events(p.a, POLLRDHUP);
  SHOW(write(p.a, "x", 1));
  await_events(p.a, POLLHUP);
  show_ready(p.a);
  SHOW(write(p.a, "x", 1));
  show_recv(p.a, 64, 0);
}

CASE(sigpipe_comes_unless_nosignal_is_given) {
  struct pair p = warm_pair();
  catch_signal(SIGPIPE, 0);
  MUST(shutdown(p.a, SHUT_WR));
  SHOW(send(p.a, "x", 1, MSG_NOSIGNAL));
  SHOW(signals_caught);
  SHOW(send(p.a, "x", 1, 0));
  SHOW(write(p.a, "x", 1));
  SHOW(writev(p.a, &(struct iovec){"x", 1}, 1));
  SHOW(signals_caught);
}

CASE(closing_after_a_reset_raises_no_sigpipe) {
  struct pair p = warm_pair();
  catch_signal(SIGPIPE, 0);
  deliver(p.b, p.a, "unread");
  reset(p.a, p.b);
  SHOW(close(p.b));
  SHOW(signals_caught);
}

CASE(a_reset_wakes_a_blocked_reader) {
  struct pair p = warm_pair();
  deliver(p.a, p.b, "never read");
  struct task *reader = start_blocked(task_recv, p.a);
  MUST(hang_up(p.b));
  show_join(reader);
}
