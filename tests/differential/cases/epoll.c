// epoll: triggers, registrations, and sets that mix lanes with kernel descriptors.
#include <sys/eventfd.h>

#include "../suite.h"

CASE(epoll_level_trigger_repeats_until_drained) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN, 1);
  show_epoll(epoll, BRIEF_MS);
  deliver(p.a, p.b, "level");
  for (int i = 0; i < 3; i++) {
    show_epoll(epoll, 0);
    show_recv(p.b, 2, 0);
  }
  show_epoll(epoll, 0);
}

CASE(epoll_edge_trigger_fires_once_per_arrival) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN | EPOLLET, 1);
  for (int i = 0; i < 3; i++) {
    deliver(p.a, p.b, "edge");
    show_epoll(epoll, PATIENCE_MS);
    show_recv(p.b, 1, 0);
    show_epoll(epoll, 0);
  }
}

CASE(epoll_edge_trigger_fires_when_a_full_socket_drains) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.a, EPOLLOUT | EPOLLET, 1);
  show_epoll(epoll, 0);
  show_epoll(epoll, 0);
  size_t count = fill(p.a);
  show_epoll(epoll, 0);
  drain(p.b, count);
  show_epoll(epoll, PATIENCE_MS);
}

CASE(epoll_add_and_mod_report_bytes_already_there) {
  struct pair p = warm_pair();
  deliver(p.a, p.b, "early");
  int epoll = epoll_watching(p.b, EPOLLIN | EPOLLET, 1);
  show_epoll(epoll, 0);
  show_epoll(epoll, 0);
  SHOW(epoll_set(epoll, EPOLL_CTL_MOD, p.b, EPOLLIN | EPOLLOUT | EPOLLET, 2));
  show_epoll(epoll, 0);
}

CASE(epoll_oneshot_is_silent_until_rearmed) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN | EPOLLONESHOT, 1);
  for (int i = 0; i < 2; i++) {
    deliver(p.a, p.b, "shot");
    show_epoll(epoll, 0);
  }
  SHOW(epoll_set(epoll, EPOLL_CTL_ADD, p.b, EPOLLIN, 2));
  SHOW(epoll_set(epoll, EPOLL_CTL_MOD, p.b, EPOLLIN | EPOLLONESHOT, 3));
  show_epoll(epoll, 0);
  reset(p.a, p.b);
  show_epoll(epoll, 0);
}

CASE(epoll_reports_rdhup_only_when_asked_and_hup_always) {
  struct pair p = warm_pair();
  int asked = epoll_watching(p.b, EPOLLIN | EPOLLRDHUP | EPOLLET, 1), silent = epoll_watching(p.b, 0, 2);
  MUST(shutdown(p.a, SHUT_WR));
  show_epoll(asked, PATIENCE_MS);
  show_epoll(silent, 0);
  MUST(shutdown(p.b, SHUT_WR));
  show_epoll(silent, PATIENCE_MS);
}

CASE(epoll_reports_a_reset) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN | EPOLLOUT | EPOLLRDHUP, 1);
  reset(p.a, p.b);
  show_epoll(epoll, 0);
  show_pending_error(p.b);
  show_epoll(epoll, 0);
}

CASE(epoll_exclusive_wakes_a_waiter_and_refuses_mod) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN | EPOLLEXCLUSIVE, 1);
  SHOW(epoll_set(epoll, EPOLL_CTL_MOD, p.b, EPOLLIN, 1));
  SHOW(epoll_set(epoll, EPOLL_CTL_ADD, p.a, EPOLLIN | EPOLLEXCLUSIVE | EPOLLONESHOT, 1));
  struct task *waiter = start_blocked(task_epoll_wait, epoll);
  put(p.a, "wake");
  show_join(waiter);
}

CASE(epoll_del_silences_and_bad_requests_fail) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN, 1);
  deliver(p.a, p.b, "unseen");
  SHOW(epoll_set(epoll, EPOLL_CTL_ADD, p.b, EPOLLIN, 1));
  SHOW(epoll_ctl(epoll, EPOLL_CTL_MOD, p.b, NULL));
  SHOW(epoll_ctl(epoll, EPOLL_CTL_DEL, p.b, NULL));
  show_epoll(epoll, 0);
  SHOW(epoll_ctl(epoll, EPOLL_CTL_DEL, p.b, NULL));
  SHOW(epoll_set(epoll, EPOLL_CTL_MOD, p.b, EPOLLIN, 1));
  SHOW(epoll_set(epoll, 99, p.b, EPOLLIN, 1));
  SHOW(epoll_set(p.a, EPOLL_CTL_ADD, p.b, EPOLLIN, 1));
  SHOW(epoll_set(-1, EPOLL_CTL_ADD, p.b, EPOLLIN, 1));
  SHOW(epoll_set(epoll, EPOLL_CTL_ADD, p.b, EPOLLIN, 2));
  SHOW(task_epoll_wait(&(struct task){.fd = p.b}));
  show_epoll(epoll, 0);
}

CASE(epoll_keeps_a_registration_made_before_connect) {
  struct address address;
  int listener = new_listener(&address), a = new_socket(0);
  int epoll = epoll_watching(a, EPOLLIN, 1);
  show_epoll(epoll, 0);
  MUST(connect_to(a, &address));
  struct pair p = {a, MUST(accept(listener, NULL, NULL))};
  warm_up(p);
  show_epoll(epoll, 0);
  put(p.b, "late");
  show_epoll(epoll, PATIENCE_MS);
}

CASE(epoll_waiter_sleeps_through_the_switch) {
  struct pair p = cold_pair();
  struct task *waiter = start_blocked(task_epoll_wait, epoll_watching(p.b, EPOLLRDHUP, 1));
  warm_up(p);
  await_asleep(waiter);
  MUST(shutdown(p.a, SHUT_WR));
  show_join(waiter);
}

CASE(epoll_waiter_sees_a_registration_from_another_thread) {
  struct pair p = warm_pair();
  int epoll = MUST(epoll_create1(0));
  deliver(p.a, p.b, "ready");
  struct task *waiter = start_blocked(task_epoll_wait, epoll);
  SHOW(epoll_set(epoll, EPOLL_CTL_ADD, p.b, EPOLLIN | EPOLLONESHOT, 1));
  show_join(waiter);
  waiter = start_blocked(task_epoll_wait, epoll);
  SHOW(epoll_set(epoll, EPOLL_CTL_MOD, p.b, EPOLLOUT, 2));
  show_join(waiter);
}

CASE(epoll_registration_lasts_until_the_last_dup_closes) {
  struct pair p = warm_pair();
  int copy = MUST(dup(p.b)), epoll = epoll_watching(p.b, EPOLLIN, 1);
  SHOW(epoll_set(epoll, EPOLL_CTL_ADD, copy, EPOLLIN, 2));
  deliver(p.a, p.b, "twice");
  show_epoll(epoll, 0);
  MUST(close(copy));
  show_epoll(epoll, 0);
  MUST(hang_up(p.b));
  show_epoll(epoll, 0);
}

CASE(epoll_descriptor_works_through_its_dup) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN, 1), copy = MUST(dup(epoll));
  MUST(close(epoll));
  put(p.a, "copy");
  show_epoll(copy, PATIENCE_MS);
}

CASE(epoll_descriptor_nests_in_poll_select_and_epoll) {
  struct pair p = warm_pair();
  int inner = epoll_watching(p.b, EPOLLIN, 1), outer = epoll_watching(inner, EPOLLIN, 2);
  show_ready(inner);
  show_epoll(outer, 0);
  struct task *waiters[] = {start_blocked(task_poll, inner), start_blocked(task_select, inner),
                            start_blocked(task_epoll_wait, outer)};
  put(p.a, "nested");
  for (size_t i = 0; i < COUNT(waiters); i++) show_join(waiters[i]);
  show_epoll(outer, 0);
  show_epoll(inner, 0);
  show_recv(p.b, 64, 0);
  show_ready(inner);
  show_epoll(outer, 0);
}

CASE(epoll_mixes_lanes_with_kernel_descriptors_and_keeps_their_data) {
  struct pair p = warm_pair(), q = warm_pair();
  int counter = MUST(eventfd(0, 0)), epoll = epoll_watching(counter, EPOLLIN, UINT64_MAX);
  MUST(epoll_set(epoll, EPOLL_CTL_ADD, p.b, EPOLLIN, 0));
  MUST(epoll_set(epoll, EPOLL_CTL_ADD, q.a, EPOLLIN, UINT64_C(0x8000000000000001)));
  struct task *waiter = start_blocked(task_epoll_wait, epoll);
  MUST(eventfd_write(counter, 1));
  show_join(waiter);
  deliver(p.a, p.b, "one");
  deliver(q.b, q.a, "two");
  show_epoll(epoll, 0);
}

CASE(epoll_starves_neither_lanes_nor_kernel_descriptors) {
  enum { MEMBERS = 4, WAITS = 1000 };
  int epoll = MUST(epoll_create1(0));
  for (int i = 0; i < MEMBERS; i++)
    MUST(epoll_set(epoll, EPOLL_CTL_ADD, i % 2 ? warm_pair().a : MUST(eventfd(0, 0)), EPOLLOUT, i));
  unsigned served = 0;
  for (int i = 0; i < WAITS; i++) {
    struct epoll_event event;
    if (MUST(epoll_wait(epoll, &event, 1, 0))) served |= 1u << event.data.u64;
  }
  printf("served: %#x\n", served);
}

CASE(epoll_registration_survives_a_hand_back) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN, 1);
  allow_hand_back();
  SHOW(fdopen(p.a, "w") != NULL);
  show_epoll(epoll, BRIEF_MS);
  put(p.a, "by tcp");
  show_epoll(epoll, PATIENCE_MS);
  show_recv(p.b, 64, 0);
  show_epoll(epoll, 0);
}
