// One socket, held by several processes.
#include <sys/wait.h>

#include "../suite.h"

struct child {
  pid_t pid;
  int leash;
};

// The child holds every descriptor, and touches none, until it is released.
static struct child idle_child(pid_t (*make)(void)) {
  int ends[2];
  MUST(pipe(ends));
  pid_t pid = MUST(make());
  if (pid == 0) _exit(read(ends[0], &(char){0}, 1) != 1);
  MUST(close(ends[0]));
  return (struct child){pid, ends[1]};
}

static void show_status(pid_t pid) {
  int status;
  MUST(waitpid(pid, &status, 0));
  SHOW(status);
}

static void release(struct child child) {
  put(child.leash, "x");
  show_status(child.pid);
}

static void show_no_end_yet(int fd) { SHOW(poll(&(struct pollfd){fd, POLLIN | POLLRDHUP, 0}, 1, 4 * BRIEF_MS)); }

static void close_before_a_child_of(pid_t (*make)(void)) {
  struct pair p = warm_pair();
  struct child child = idle_child(make);
  put(p.b, "last words");
  SHOW(hang_up(p.b));
  show_recv(p.a, 10, MSG_WAITALL);
  show_no_end_yet(p.a);
  release(child);
  show_recv(p.a, 64, 0);
}

CASE(the_end_waits_for_a_child_that_holds_the_socket) { close_before_a_child_of(fork); }

CASE(the_end_waits_for_a_child_that_no_fork_handler_saw) { close_before_a_child_of(_Fork); }

CASE(the_end_waits_for_the_last_of_several_children_even_if_it_is_killed) {
  struct pair p = warm_pair();
  struct child first = idle_child(fork), second = idle_child(fork);
  SHOW(hang_up(p.b));
  release(first);
  show_no_end_yet(p.a);
  MUST(kill(second.pid, SIGKILL));
  show_status(second.pid);
  show_recv(p.a, 64, 0);
}

CASE(a_child_that_comes_and_goes_leaves_the_lane_alone) {
  struct pair p = warm_pair();
  deliver(p.a, p.b, "unread");
  struct child child = idle_child(fork);
  show_exchange(p);
  release(child);
  show_exchange(p);
  SHOW(hang_up(p.a));
  show_recv(p.b, 64, 0);
}

CASE(a_childs_shutdown_ends_the_stream_for_its_parent_too) {
  struct pair p = warm_pair();
  put(p.b, "before");
  allow_hand_back();
  pid_t child = MUST(fork());
  if (child == 0) _exit(shutdown(p.b, SHUT_WR));
  show_status(child);
  SHOW(send(p.b, "x", 1, 0));
  show_recv(p.a, 64, MSG_WAITALL);
  put(p.a, "reply");
  show_recv(p.b, 5, MSG_WAITALL);
}

static void echo_one_byte(int fd) {
  char byte;
  MUST(read(fd, &byte, 1));
  MUST(write(fd, &byte, 1));
}

CASE(parent_and_child_take_many_turns) {
  const char text[] = "abcdefghijklmnopqrstuvwxyz";
  struct pair p = warm_pair();
  int baton[2];
  MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, baton));
  deliver(p.a, p.b, text);
  allow_hand_back();
  pid_t child = MUST(fork());
  for (size_t turn = 0; turn < strlen(text) / 2; turn++) {
    if (child == 0) drain(baton[0], 1);
    echo_one_byte(p.b);
    put(baton[child != 0], "x");
    if (child != 0) drain(baton[1], 1);
  }
  if (child == 0) _exit(0);
  show_status(child);
  show_recv(p.a, strlen(text), MSG_WAITALL);
}

CASE(a_child_writes_while_its_parent_is_blocked_reading) {
  struct pair p = warm_pair();
  allow_hand_back();
  struct task *reader = start_blocked(task_recv, p.b);
  pid_t child = MUST(fork());
  if (child == 0) _exit(write(p.b, "child", 5) != 5);
  show_status(child);
  show_recv(p.a, 5, MSG_WAITALL);
  put(p.a, "parent");
  show_join(reader);
}

CASE(a_child_waits_on_the_epoll_set_that_it_inherited) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN, 7);
  deliver(p.a, p.b, "unread");
  allow_hand_back();
  pid_t child = MUST(fork());
  if (child == 0) {
    show_epoll(epoll, PATIENCE_MS);
    show_recv(p.b, 6, MSG_WAITALL);
    _exit(0);
  }
  show_status(child);
  show_epoll(epoll, 0);
  put(p.a, "more");
  show_epoll(epoll, PATIENCE_MS);
}

CASE(a_child_gets_one_event_from_a_set_whose_lane_has_gone_since_the_fork) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN, 7), baton[2];
  MUST(pipe(baton));
  deliver(p.a, p.b, "unread");
  allow_hand_back();
  pid_t child = MUST(fork());
  if (child == 0) {
    drain(baton[0], 1);
    show_epoll(epoll, PATIENCE_MS);
    _exit(0);
  }
  SHOW(fdopen(p.a, "w") != NULL);
  usleep(1000 * BRIEF_MS);
  put(baton[1], "x");
  show_status(child);
}

CASE(a_child_gets_lanes_of_its_own_beside_its_parents) {
  struct pair p = warm_pair();
  pid_t child = MUST(fork());
  if (child == 0) {
    show_exchange(warm_pair());
    exit(!every_proof_held());
  }
  show_status(child);
  show_exchange(p);
}
