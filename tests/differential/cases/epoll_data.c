// The kernel's set holds the program's own data until a lane needs more, and that costs no event.
#include <sys/wait.h>

#include "../suite.h"

CASE(every_ready_socket_gets_its_turn_in_a_short_array) {
  enum { SOCKETS = 10, ROOM = 3 };
  struct pair pairs[SOCKETS];
  int epoll = MUST(epoll_create1(0)), turns[SOCKETS] = {0}, passed_over = 0;
  for (int i = 0; i < SOCKETS; i++) MUST(epoll_set(epoll, EPOLL_CTL_ADD, (pairs[i] = warm_pair()).b, EPOLLIN, i));
  show_epoll(epoll, BRIEF_MS);
  for (int i = 0; i < SOCKETS; i++) deliver(pairs[i].a, pairs[i].b, "x");
  // Each change of path moves a socket in the queue.
  for (int given = 0; given < (settings.under_churn ? 100 : 1) * SOCKETS;) {
    struct epoll_event events[ROOM];
    for (int count = MUST(epoll_wait(epoll, events, ROOM, PATIENCE_MS)); count--; given++) turns[events[count].data.u64]++;
  }
  for (int i = 0; i < SOCKETS; i++) passed_over += turns[i] == 0;
  SHOW(passed_over);
}

CASE(a_spent_one_shot_entry_stays_spent_when_its_socket_gets_a_lane) {
  struct pair p = cold_pair();
  int epoll = epoll_watching(p.b, EPOLLOUT | EPOLLONESHOT, 1);
  show_epoll(epoll, PATIENCE_MS);
  warm_up(p);
  show_epoll(epoll, BRIEF_MS);
  MUST(epoll_set(epoll, EPOLL_CTL_MOD, p.b, EPOLLOUT | EPOLLONESHOT, 2));
  show_epoll(epoll, PATIENCE_MS);
}

CASE(entries_with_the_same_data_each_give_their_own_events) {
  show_exchange(warm_pair());
  struct pair p = cold_pair();
  int ends[2], epoll = epoll_watching(p.b, EPOLLIN | EPOLLONESHOT, 7);
  MUST(pipe(ends));
  MUST(epoll_set(epoll, EPOLL_CTL_ADD, ends[0], EPOLLIN | EPOLLONESHOT, 7));
  put(ends[1], "x");
  show_epoll(epoll, PATIENCE_MS);
  for (int round = 0; round < 100; round++) put(p.b, "x"), drain(p.a, 1);
  usleep(BRIEF_MS * 1000);
  deliver(p.a, p.b, "x");
  show_epoll(epoll, PATIENCE_MS);
  usleep(BRIEF_MS * 1000);
  show_epoll(epoll, 0);
}

CASE(a_file_may_have_the_same_data_as_a_socket_on_a_lane) {
  struct pair p = warm_pair();
  int ends[2], epoll = epoll_watching(p.b, EPOLLIN, 7);
  MUST(pipe(ends));
  MUST(epoll_set(epoll, EPOLL_CTL_ADD, ends[0], EPOLLIN, 7));
  put(ends[1], "x");
  show_epoll(epoll, PATIENCE_MS);
  drain(ends[0], 1);
  deliver(p.a, p.b, "x");
  show_epoll(epoll, PATIENCE_MS);
}

CASE(an_entry_that_outlives_its_descriptor_before_any_lane_goes_on_giving_events) {
  show_exchange(warm_pair());
  struct pair p = cold_pair();
  int epoll = epoll_watching(p.b, EPOLLIN, 7), copy = MUST(dup(p.b));
  MUST(close(p.b));
  for (int round = 0; round < 100; round++) put(copy, "x"), drain(p.a, 1);
  usleep(BRIEF_MS * 1000);
  put(p.a, "x");
  show_epoll(epoll, PATIENCE_MS);
}

// The child waits on the set for a socket that its parent makes and adds after the fork.
static void show_event_in_child(bool child_waits_first) {
  int epoll = MUST(epoll_create1(0)), go[2], status;
  MUST(pipe(go));
  pid_t child = MUST(fork());
  if (child == 0) {
    if (!child_waits_first) drain(go[0], 1);
    struct epoll_event event = {0};
    _exit(epoll_wait(epoll, &event, 1, 3 * PATIENCE_MS) != 1 || event.data.u64 != 7);
  }
  struct pair p = warm_pair();
  allow_hand_back();
  MUST(epoll_set(epoll, EPOLL_CTL_ADD, p.b, EPOLLIN, 7));
  put(p.a, "x");
  put(go[1], "x");
  MUST(waitpid(child, &status, 0));
  SHOW(status);
  show_epoll(epoll, PATIENCE_MS);
}

CASE(a_child_hears_of_a_socket_that_its_parent_has_added_since_the_fork) { show_event_in_child(false); }

CASE(a_waiting_child_hears_of_a_socket_that_its_parent_adds) { show_event_in_child(true); }
