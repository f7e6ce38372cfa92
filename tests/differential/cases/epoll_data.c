// The kernel's set holds the program's own data until a lane needs more, and that costs no event.
#include <sched.h>
#include <setjmp.h>
#include <sys/mman.h>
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

CASE(edge_triggers_with_the_same_data_give_one_event_for_each_byte) {
  show_exchange(warm_pair());
  struct pair p = cold_pair();
  int ends[2], epoll = epoll_watching(p.b, EPOLLIN | EPOLLET, 7), wrong = 0;
  MUST(pipe(ends));
  MUST(epoll_set(epoll, EPOLL_CTL_ADD, ends[0], EPOLLIN | EPOLLET, 7));
  for (int round = 0; round < 100; round++) {
    struct epoll_event events[4];
    deliver(p.a, p.b, "x");
    int count = MUST(epoll_wait(epoll, events, COUNT(events), PATIENCE_MS));
    usleep(1000);
    wrong += count + MUST(epoll_wait(epoll, events, COUNT(events), 0)) != 1;
    drain(p.b, 1);
  }
  SHOW(wrong);
}

CASE(a_one_shot_entry_that_a_forked_worker_arms_again_fires_again) {
  show_exchange(warm_pair());
  struct pair p = cold_pair();
  int epoll = epoll_watching(p.b, EPOLLIN | EPOLLONESHOT, 7), baton[2];
  MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, baton));
  pid_t worker = MUST(fork());
  for (int round = 0; round < 4; round++) {
    if (worker == 0) {
      drain(baton[0], 1);
      drain(p.b, 1);
      MUST(epoll_set(epoll, EPOLL_CTL_MOD, p.b, EPOLLIN | EPOLLONESHOT, 7));
      put(baton[0], "x");
    } else {
      put(p.a, "x");
      show_epoll(epoll, PATIENCE_MS);
      put(baton[1], "x");
      drain(baton[1], 1);
    }
  }
  if (worker == 0) _exit(0);
  MUST(waitpid(worker, NULL, 0));
}

// The sleeper shares the caller's core and yields to it. So the kernel gives it the event, and the handler runs before
// the call returns.
static void send_with_signal(int fd, struct task *sleeper, void (*handler)(int)) {
  cpu_set_t all, one = {0};
  CPU_SET(MUST(sched_getcpu()), &one);
  MUST(sched_getaffinity(0, sizeof all, &all));
  MUST(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler}, NULL));
  MUST(sched_setaffinity(0, sizeof one, &one) | sched_setaffinity(sleeper->tid, sizeof one, &one));
  MUST(sched_setscheduler(sleeper->tid, SCHED_IDLE, &(struct sched_param){0}));
  put(fd, "x");
  pthread_kill(sleeper->thread, SIGUSR1);
  MUST(sched_setaffinity(0, sizeof all, &all));
  // The sleeper may have ended already.
  MUST(sched_setaffinity(sleeper->tid, sizeof all, &all) && errno != ESRCH ? -1 : 0);
}

static atomic_bool is_in_handler, may_return;
static sigjmp_buf before_wait;

static void linger(int signal) {
  (void)signal;
  for (is_in_handler = true; !may_return;) usleep(1000);
}

static void jump(int signal) {
  (void)signal;
  siglongjmp(before_wait, 1);
}

static long wait_once(struct task *task) {
  if (sigsetjmp(before_wait, 1)) return 0;
  int count = epoll_wait(task->fd, &(struct epoll_event){0}, 1, PATIENCE_MS / 10);
  while (!may_return) usleep(1000);
  return count > 0;
}

CASE(a_one_shot_entry_fires_once_though_its_event_is_held_up_until_the_lane_has_come) {
  struct pair p = cold_pair();
  int epoll = epoll_watching(p.b, EPOLLIN | EPOLLONESHOT, 7);
  struct task *sleeper = start_blocked(wait_once, epoll);
  send_with_signal(p.a, sleeper, linger);
  while (!is_in_handler) usleep(1000);
  drain(p.b, 1);
  warm_up(p);
  deliver(p.a, p.b, "y");
  long events = MUST(epoll_wait(epoll, &(struct epoll_event){0}, 1, BRIEF_MS));
  MUST(hang_up(p.b));
  may_return = true;
  events += join(sleeper);
  // The close may also come first.
  SHOW(events > 1);
}

CASE(a_level_trigger_fires_after_a_handler_has_jumped_out_of_the_wait_that_got_its_event) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN, 7);
  for (int round = 0; round < 4; round++) {
    struct task *sleeper = start_blocked(wait_once, epoll);
    send_with_signal(p.a, sleeper, jump);
    join(sleeper);
    show_epoll(epoll, PATIENCE_MS);
    drain(p.b, 1);
  }
}

CASE(an_interrupted_wait_leaves_its_set_unready) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN, 7);
  catch_signal(SIGUSR1, 0);
  for (int round = 0; round < 2; round++) {
    struct task *sleeper = start_blocked(task_epoll_wait, epoll);
    pthread_kill(sleeper->thread, SIGUSR1);
    SHOW(join(sleeper));
    SHOW(poll(&(struct pollfd){epoll, POLLIN, 0}, 1, BRIEF_MS));
  }
}

CASE(epoll_ctl_for_a_pipe_gives_efault_for_an_event_that_has_been_unmapped) {
  int ends[2], epoll = MUST(epoll_create1(0));
  struct epoll_event *event = mmap(NULL, 4 * KIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  MUST(pipe(ends));
  SHOW(epoll_ctl(epoll, EPOLL_CTL_ADD, ends[0], event));
  MUST(munmap(event, 4 * KIB));
  SHOW(epoll_ctl(epoll, EPOLL_CTL_MOD, ends[0], event));
  show_exchange(warm_pair());
}

enum { POOL = 4, ROUNDS = 1500 };
static atomic_int false_events;

static long echo_on_each_event(struct task *task) {
  for (struct epoll_event event; MUST(epoll_wait(task->fd, &event, 1, -1)) && event.data.fd >= 0;) {
    char byte;
    if (recv(event.data.fd, &byte, 1, MSG_DONTWAIT) == 1)
      MUST(write(event.data.fd, &byte, 1));
    else
      false_events++;
    MUST(epoll_set(task->fd, EPOLL_CTL_MOD, event.data.fd, EPOLLIN | EPOLLONESHOT, event.data.fd));
  }
  return 0;
}

CASE(a_pool_of_threads_gets_one_event_for_each_arming) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN | EPOLLONESHOT, p.b), ends[2];
  struct task *pool[POOL];
  for (int i = 0; i < POOL; i++) pool[i] = start(echo_on_each_event, epoll);
  for (int round = 0; round < ROUNDS; round++) put(p.a, "x"), drain(p.a, 1);
  MUST(pipe(ends));
  put(ends[1], "x");
  MUST(epoll_set(epoll, EPOLL_CTL_ADD, ends[0], EPOLLIN, -1));
  for (int i = 0; i < POOL; i++) join(pool[i]);
  SHOW(false_events);
}
