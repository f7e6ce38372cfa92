// poll and select.
#include <sys/select.h>

#include "../suite.h"

static void show_select(int fd, struct timeval *timeout) {
  fd_set sets[3];
  for (int i = 0; i < 3; i++) {
    FD_ZERO(&sets[i]);
    FD_SET(fd, &sets[i]);
  }
  SHOW(select(fd + 1, &sets[0], &sets[1], &sets[2], timeout));
  printf("  read %d, write %d, except %d\n", FD_ISSET(fd, &sets[0]), FD_ISSET(fd, &sets[1]), FD_ISSET(fd, &sets[2]));
}

CASE(poll_and_select_follow_a_connections_life) {
  struct pair p = warm_pair();
  show_ready(p.b);
  show_select(p.b, NULL);
  deliver(p.a, p.b, "data");
  show_ready(p.b);
  show_select(p.b, NULL);
  reset(p.a, p.b);
  show_ready(p.b);
  show_select(p.b, NULL);
}

CASE(poll_handles_repeated_negative_and_closed_entries) {
  struct pair p = warm_pair();
  int pipe_ends[2], closed = 900;
  MUST(pipe(pipe_ends));
  deliver(p.a, p.b, "data");
  struct pollfd entries[] = {{p.b, POLLIN, 0},          {p.b, POLLRDNORM | POLLWRNORM, 0}, {p.b, 0, POLLIN},
                             {-1, POLLIN, POLLIN},      {closed, POLLIN, 0},               {p.a, POLLIN, POLLOUT},
                             {pipe_ends[1], POLLOUT, 0}};
  SHOW(poll(entries, COUNT(entries), -1));
  for (size_t i = 0; i < COUNT(entries); i++) show_events("  entry", entries[i].revents);
}

CASE(poll_and_select_wake_for_late_bytes) {
  struct pair p = warm_pair();
  struct task *poller = start_blocked(task_poll, p.b), *selector = start_blocked(task_select, p.b);
  put(p.a, "wake");
  show_join(poller);
  show_join(selector);
}

CASE(poll_sees_a_full_socket_become_writable) {
  struct pair p = warm_pair();
  size_t count = fill(p.a);
  show_ready(p.a);
  SHOW(send(p.a, "x", 1, MSG_DONTWAIT));
  drain(p.b, count);
  await_events(p.a, POLLOUT);
  show_exchange(p);
}

CASE(select_counts_its_time_out_down_and_clears_its_sets) {
  struct pair p = warm_pair();
  struct timeval timeout = {0, BRIEF_MS * 1000};
  fd_set readable;
  FD_ZERO(&readable);
  FD_SET(p.b, &readable);
  SHOW(select(p.b + 1, &readable, NULL, NULL, &timeout));
  printf("set %d, left %ld.%06ld\n", FD_ISSET(p.b, &readable), timeout.tv_sec, timeout.tv_usec);
}

CASE(select_and_ppoll_refuse_bad_arguments) {
  struct pair p = warm_pair();
  int closed = 900;
  fd_set writable;
  FD_ZERO(&writable);
  FD_SET(p.a, &writable);
  SHOW(select(p.a + 1, NULL, &writable, NULL, &(struct timeval){-1, 0}));
  SHOW(ppoll(&(struct pollfd){p.a, POLLOUT, 0}, 1, &(struct timespec){0, 2000000000}, NULL));
  // The kernel ignores numbers beyond the size of its descriptor table, so make the table reach this one.
  MUST(close(MUST(dup2(p.a, closed))));
  FD_SET(closed, &writable);
  SHOW(select(closed + 1, NULL, &writable, NULL, NULL));
}
