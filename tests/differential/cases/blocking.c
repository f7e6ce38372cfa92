// What decides whether a call blocks is the kernel's, however it was set.
#include <sys/syscall.h>
#include <sys/wait.h>

#include "../../programs/raw.h"
#include "../suite.h"

static void set_late(int fd, int name) {
  MUST(setsockopt(fd, SOL_SOCKET, name, &(struct timeval){-1, 900000}, sizeof(struct timeval)));
}

static void show_blocking_read(struct pair p) {
  struct task *reader = start_blocked(task_recv, p.b);
  put(p.a, "blocked");
  show_join(reader);
}

static void in_a_child(void (*change)(int fd), int fd) {
  if (MUST(fork()) == 0) {
    change(fd);
    _exit(0);
  }
  MUST(wait(NULL));
}

// A young connection first, and then the same on its lane.
static void show_before_and_after_the_switch(void (*show)(struct pair)) {
  struct pair p = cold_pair();
  show(p);
  warm_up(p);
  show(p);
}

static void show_negative_receive_time_out(struct pair p) {
  set_late(p.b, SO_RCVTIMEO);
  show_recv(p.b, 64, 0);
  deliver(p.a, p.b, "part");
  show_recv(p.b, 64, MSG_WAITALL);
  set_timeout(p.b, SO_RCVTIMEO, 0);
  show_blocking_read(p);
}

CASE(a_negative_time_out_means_that_a_read_does_not_wait) {
  show_before_and_after_the_switch(show_negative_receive_time_out);
}

CASE(a_negative_time_out_means_that_a_write_does_not_wait) {
  struct pair p = warm_pair();
  set_late(p.a, SO_SNDTIMEO);
  size_t count = fill(p.a);
  SHOW(send(p.a, "x", 1, 0));
  drain(p.b, count);
  show_blocking_read((struct pair){p.b, p.a});
}

CASE(an_accepted_socket_inherits_a_negative_time_out) {
  struct address address;
  int listener = new_listener(&address), a = new_socket(0);
  set_late(listener, SO_RCVTIMEO);
  MUST(connect_to(a, &address));
  await_events(listener, POLLIN);
  struct pair p = {a, MUST(accept(listener, NULL, NULL))};
  show_recv(p.b, 64, 0);
  set_timeout(p.b, SO_RCVTIMEO, 0);
  warm_up(p);
}

static void show_raw_nonblocking(struct pair p) {
  show_blocking_read(p);
  SHOW(raw_call(SYS_ioctl, p.b, FIONBIO, (long)&(int){1}, 0, 0));
  show_recv(p.b, 64, 0);
  show_recv(p.b, 64, MSG_WAITALL);
  SHOW(raw_call(SYS_fcntl, p.b, F_SETFL, 0, 0, 0));
  show_blocking_read(p);
}

CASE(nonblocking_mode_is_set_and_cleared_by_raw_calls) { show_before_and_after_the_switch(show_raw_nonblocking); }

CASE(a_write_heeds_nonblocking_mode_that_a_raw_call_has_set) {
  struct pair p = warm_pair();
  size_t count = fill(p.a);
  SHOW(raw_call(SYS_ioctl, p.a, FIONBIO, (long)&(int){1}, 0, 0));
  SHOW(send(p.a, "x", 1, 0));
  drain(p.b, count);
}

static void show_raw_time_out(struct pair p) {
  struct timeval brief = {0, BRIEF_MS * 1000}, never = {0, 0};
  show_blocking_read(p);
  SHOW(raw_call(SYS_setsockopt, p.b, SOL_SOCKET, SO_RCVTIMEO, (long)&brief, sizeof brief));
  show_recv(p.b, 64, 0);
  SHOW(raw_call(SYS_setsockopt, p.b, SOL_SOCKET, SO_RCVTIMEO, (long)&never, sizeof never));
  struct task *reader = start_blocked(task_recv, p.b);
  usleep(2 * BRIEF_MS * 1000);
  put(p.a, "late");
  show_join(reader);
}

CASE(a_time_out_is_set_and_cleared_by_raw_calls) { show_before_and_after_the_switch(show_raw_time_out); }

static void set_nonblocking(int fd) { MUST(fcntl(fd, F_SETFL, O_NONBLOCK)); }

static void set_brief_time_out(int fd) { set_timeout(fd, SO_RCVTIMEO, BRIEF_MS); }

static void set_negative_time_out(int fd) { set_late(fd, SO_RCVTIMEO); }

static void set_blocking(int fd) {
  MUST(fcntl(fd, F_SETFL, 0));
  set_timeout(fd, SO_RCVTIMEO, 0);
}

static void show_changes_by_a_child(struct pair p) {
  void (*const changes[])(int) = {set_nonblocking, set_brief_time_out, set_negative_time_out};
  for (size_t i = 0; i < COUNT(changes); i++) {
    show_blocking_read(p);
    in_a_child(changes[i], p.b);
    show_recv(p.b, 64, 0);
    in_a_child(set_blocking, p.b);
  }
  show_blocking_read(p);
}

CASE(a_child_decides_whether_its_parent_blocks) { show_before_and_after_the_switch(show_changes_by_a_child); }

static void set_low_water(int fd) { set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 4); }

static void show_low_water_holds_back(struct pair p) {
  SHOW(get_option(p.b, SOL_SOCKET, SO_RCVLOWAT));
  deliver(p.a, p.b, "low");
  show_ready(p.b);
  deliver(p.a, p.b, "er");
  show_ready(p.b);
}

CASE(a_child_sets_its_parents_low_water_mark) {
  struct pair p = warm_pair();
  allow_hand_back();
  in_a_child(set_low_water, p.b);
  show_low_water_holds_back(p);
}

CASE(a_low_water_mark_from_a_raw_call_holds_on_the_lane) {
  struct address address;
  int listener = new_listener(&address), b = new_socket(0);
  SHOW(raw_call(SYS_setsockopt, b, SOL_SOCKET, SO_RCVLOWAT, (long)&(int){4}, sizeof(int)));
  MUST(connect_to(b, &address));
  struct pair p = {MUST(accept(listener, NULL, NULL)), b};
  warm_up(p);
  show_low_water_holds_back(p);
}
