// Waits that span a change of state, in which nothing happens that the program could see.
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/wait.h>

#include "../suite.h"

// Long enough for a young connection to seek a lane, or for a hand-back and the next switch.
enum { WHILE_MS = 3 * BRIEF_MS };

static void show_quiet(int epoll) {
  unsigned char events[4 * sizeof(struct epoll_event)], before[sizeof events];
  memset(events, 0xa5, sizeof events);
  memcpy(before, events, sizeof events);
  SHOW(epoll_wait(epoll, (struct epoll_event *)events, 4, WHILE_MS));
  SHOW(memcmp(events, before, sizeof events));
}

// The same for both ends, each in a set of its own with its one edge taken.
struct watched {
  struct pair pair;
  int sets[2];
};

static struct watched watch_edges(struct pair p) {
  struct watched watched = {p, {0}};
  for (int end = 0; end < 2; end++) {
    watched.sets[end] = epoll_watching(end ? p.b : p.a, EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, end);
    show_epoll(watched.sets[end], PATIENCE_MS);
  }
  return watched;
}

// Shows that no edge was added, and that the next one is not lost.
static void show_only_true_edges(struct watched watched) {
  show_quiet(watched.sets[0]);
  show_quiet(watched.sets[1]);
  deliver(watched.pair.a, watched.pair.b, "news");
  show_epoll(watched.sets[1], PATIENCE_MS);
  show_epoll(watched.sets[1], 0);
  show_epoll(watched.sets[0], 0);
}

static struct watched watch_with_bytes_unread(void) {
  struct pair p = warm_pair();
  deliver(p.a, p.b, "unread");
  allow_hand_back();
  return watch_edges(p);
}

CASE(a_switch_is_no_edge) {
  struct watched watched = watch_edges(cold_pair());
  show_only_true_edges(watched);
  show_recv(watched.pair.b, 64, 0);
  warm_up(watched.pair);
}

CASE(a_switch_that_fails_for_unread_bytes_is_no_edge) {
  struct pair p = cold_pair();
  deliver(p.a, p.b, "unread");
  show_only_true_edges(watch_edges(p));
  show_recv(p.b, 64, 0);
  warm_up(p);
}

CASE(an_escape_of_either_end_is_no_edge) {
  struct watched first = watch_with_bytes_unread();
  SHOW(fdopen(first.pair.a, "w") != NULL);
  show_only_true_edges(first);
  struct watched second = watch_with_bytes_unread();
  SHOW(fdopen(second.pair.b, "r") != NULL);
  show_only_true_edges(second);
}

CASE(a_change_of_credentials_is_no_edge) {
  struct watched watched = watch_with_bytes_unread();
  SHOW(setuid(getuid()));
  show_only_true_edges(watched);
}

CASE(a_childs_turn_on_the_socket_is_no_edge) {
  struct watched watched = watch_with_bytes_unread();
  if (MUST(fork()) == 0) _exit(read(watched.pair.b, &(char){0}, 1) != 1);
  MUST(wait(NULL));
  show_only_true_edges(watched);
}

CASE(a_child_that_seeks_a_lane_gives_its_parent_no_edge) {
  struct pair p = cold_pair();
  SHOW(fdopen(p.a, "w") != NULL);
  deliver(p.a, p.b, "unread");
  struct watched watched = watch_edges(p);
  if (MUST(fork()) == 0) _exit(read(p.b, &(char){0}, 1) != 1 || usleep(1000 * WHILE_MS));
  MUST(wait(NULL));
  show_only_true_edges(watched);
  show_exchange(warm_pair());
}

CASE(bytes_that_replace_those_read_by_stdio_are_an_edge) {
  struct watched watched = watch_with_bytes_unread();
  char bytes[6];
  SHOW(fread(bytes, 1, sizeof bytes, fdopen(watched.pair.b, "r")));
  deliver(watched.pair.a, watched.pair.b, "second");
  show_epoll(watched.sets[1], PATIENCE_MS);
}

CASE(a_spent_one_shot_stays_silent_through_a_hand_back_and_a_reset) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLOUT | EPOLLONESHOT, 1);
  show_epoll(epoll, 0);
  allow_hand_back();
  SHOW(fdopen(p.a, "w") != NULL);
  reset(p.a, p.b);
  show_quiet(epoll);
  SHOW(epoll_set(epoll, EPOLL_CTL_MOD, p.b, EPOLLIN | EPOLLONESHOT, 2));
  show_epoll(epoll, 0);
}

static void show_nested_set_is_quiet(int inner, int outer) {
  show_quiet(outer);
  SHOW(poll(&(struct pollfd){inner, POLLIN, 0}, 1, 0));
}

static void show_nested_life(unsigned events) {
  struct pair p = cold_pair();
  int inner = epoll_watching(p.b, events, 1), outer = epoll_watching(inner, EPOLLIN, 2);
  show_epoll(inner, 0);
  show_nested_set_is_quiet(inner, outer);
  warm_up(p);
  // Whether bytes that were read at once have left an edge behind depends on timing.
  MUST(epoll_wait(inner, &(struct epoll_event){0}, 1, 0));
  show_nested_set_is_quiet(inner, outer);
  allow_hand_back();
  SHOW(fdopen(p.a, "w") != NULL);
  show_nested_set_is_quiet(inner, outer);
  deliver(p.a, p.b, "news");
  show_epoll(outer, PATIENCE_MS);
  show_epoll(inner, 0);
  show_recv(p.b, 64, 0);
  show_nested_set_is_quiet(inner, outer);
  SHOW(epoll_ctl(inner, EPOLL_CTL_DEL, p.b, NULL));
}

CASE(a_nested_level_trigger_is_quiet_through_every_change) { show_nested_life(EPOLLIN); }

CASE(a_nested_edge_trigger_is_quiet_through_every_change) { show_nested_life(EPOLLIN | EPOLLOUT | EPOLLET); }

CASE(a_nested_set_is_ready_as_soon_as_its_member_is) {
  struct pair p = warm_pair();
  int inner = epoll_watching(p.b, EPOLLIN, 1), outer = epoll_watching(inner, EPOLLIN | EPOLLET, 2);
  for (int i = 0; i < 3; i++) {
    show_epoll(outer, 0);
    deliver(p.a, p.b, "now");
    show_epoll(outer, 0);
    show_ready(inner);
    show_recv(p.b, 64, 0);
    show_ready(inner);
  }
  SHOW(epoll_set(inner, EPOLL_CTL_ADD, p.b, EPOLLIN, 1));
  SHOW(epoll_set(inner, EPOLL_CTL_MOD, p.b, EPOLLOUT, 3));
  show_ready(inner);
  SHOW(epoll_ctl(inner, EPOLL_CTL_DEL, p.b, NULL));
  show_ready(inner);
}

CASE(epoll_wait_refuses_an_array_that_it_cannot_write) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(MUST(eventfd(1, 0)), EPOLLIN, 1);
  void *read_only = mmap(NULL, 4 * KIB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  SHOW(epoll_wait(epoll, read_only, 4, 0));
  show_exchange(p);
}

static long poll_for_bytes(struct task *task) {
  struct pollfd entry = {task->fd, POLLIN, 0};
  return poll(&entry, 1, -1) < 0 ? -1 : entry.revents;
}

CASE(poll_and_select_sleep_through_a_hand_back) {
  struct pair p = warm_pair();
  struct task *waiters[] = {start_blocked(poll_for_bytes, p.b), start_blocked(task_select, p.b)};
  allow_hand_back();
  SHOW(fdopen(p.a, "w") != NULL);
  put(p.a, "wake");
  for (size_t i = 0; i < COUNT(waiters); i++) show_join(waiters[i]);
}

CASE(a_call_that_ran_out_half_way_leaves_no_error_for_after_a_hand_back) {
  enum { SIZE = 64 * MIB };
  struct pair p = warm_pair();
  int file = MUST(memfd_create("file", 0));
  MUST(ftruncate(file, SIZE) | fcntl(p.a, F_SETFL, O_NONBLOCK));
  drain(p.b, MUST(sendfile(p.a, file, NULL, SIZE)));
  // Over a network, the news of the room comes a little after the read.
  await_events(p.a, POLLOUT);
  struct iovec part = {(char[8]){0}, 8};
  struct mmsghdr messages[2] = {{{.msg_iov = &part, .msg_iovlen = 1}, 0}, {{.msg_iov = &part, .msg_iovlen = 1}, 0}};
  deliver(p.a, p.b, "one");
  SHOW(recvmmsg(p.b, messages, 2, MSG_WAITFORONE, NULL));
  allow_hand_back();
  SHOW(setuid(getuid()));
  show_pending_error(p.a);
  show_pending_error(p.b);
  show_ready(p.b);
}

static sigset_t all_signals;

static long masked_poll(struct task *task) { return ppoll(&(struct pollfd){task->fd, POLLIN, 0}, 1, NULL, &all_signals); }

static long masked_epoll_wait(struct task *task) {
  return epoll_pwait(task->fd, &(struct epoll_event){0}, 1, -1, &all_signals);
}

CASE(a_waits_mask_holds_a_signal_back_through_a_hand_back) {
  struct pair p = warm_pair();
  sigfillset(&all_signals);
  catch_signal(SIGUSR1, 0);
  struct task *waiters[] = {start_blocked(masked_poll, p.b),
                            start_blocked(masked_epoll_wait, epoll_watching(p.b, EPOLLIN, 1))};
  for (size_t i = 0; i < COUNT(waiters); i++) pthread_kill(waiters[i]->thread, SIGUSR1);
  allow_hand_back();
  SHOW(fdopen(p.a, "w") != NULL);
  for (size_t i = 0; i < COUNT(waiters); i++) await_asleep(waiters[i]);
  SHOW(signals_caught);
  put(p.a, "wake");
  for (size_t i = 0; i < COUNT(waiters); i++) show_join(waiters[i]);
  SHOW(signals_caught);
}

// The hand-back's bytes cannot all be in the kernel before the program reads some.
CASE(unread_bytes_and_their_end_stay_in_view_through_a_hand_back) {
  static char block[48 * KIB];
  struct address address;
  int listener = new_listener(&address), a = new_socket(0);
  set_option(listener, SOL_SOCKET, SO_RCVBUF, 4 * KIB);
  MUST(connect_to(a, &address));
  struct pair p = {a, MUST(accept(listener, NULL, NULL))};
  warm_up(p);
  MUST(write(p.a, block, sizeof block) | shutdown(p.a, SHUT_WR));
  await_events(p.b, POLLIN);
  usleep(BRIEF_MS * 1000);
  int before = unread(p.b);
  allow_hand_back();
  SHOW(fdopen(p.a, "w") != NULL);
  SHOW(unread(p.b) >= before);
  drain(p.b, sizeof block);
  show_recv(p.b, 64, 0);
}
