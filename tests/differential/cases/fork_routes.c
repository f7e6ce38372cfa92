// A fork is safe at any moment and by every route, and its handlers may use sockets.
#include <link.h>
#include <linux/sched.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "../suite.h"

static void show_status(pid_t pid) {
  int status;
  MUST(waitpid(pid, &status, 0));
  SHOW(status);
}

static atomic_bool is_done;

static long make_and_close_sets(struct task *task) {
  while (!is_done) {
    int epoll = epoll_watching(task->fd, EPOLLIN, 1);
    MUST(epoll_wait(epoll, &(struct epoll_event){0}, 1, 0));
    MUST(close(epoll));
  }
  return 0;
}

CASE(a_child_comes_out_of_fork_while_another_thread_closes_epoll_sets) {
  struct pair p = warm_pair();
  struct task *closer = start(make_and_close_sets, p.b);
  int stuck = 0;
  for (int round = 0; round < 200 && !stuck; round++) {
    pid_t child = MUST(fork());
    if (child == 0) _exit(0);
    for (int waited_ms = 0; !stuck && MUST(waitpid(child, NULL, WNOHANG)) == 0; usleep(1000))
      if (++waited_ms == PATIENCE_MS) stuck = !MUST(kill(child, SIGKILL));
  }
  is_done = true;
  join(closer);
  SHOW(stuck);
  show_exchange(p);
}

static int visit_slowly(struct dl_phdr_info *object, size_t size, void *unused) {
  (void)object, (void)size, (void)unused;
  return sched_yield();
}

static long walk_objects(struct task *task) {
  (void)task;
  while (!is_done) dl_iterate_phdr(visit_slowly, NULL), usleep(1);
  return 0;
}

// glibc leaves the child the lock on the loader's list as it was.
CASE(a_child_gets_a_lane_though_another_thread_was_walking_the_loaders_list) {
  // No child could load rdma-core under that lock.
  if (strcmp(getenv("SIDELANE_LANE") ?: "", "rdma") == 0) warm_pair();
  struct task *walker = start(walk_objects, -1);
  for (int round = 0; round < 8; round++) {
    pid_t child = MUST(fork());
    if (child == 0) {
      alarm(PATIENCE_MS / 1000);
      warm_pair();
      _exit(!every_proof_held());
    }
    show_status(child);
  }
  is_done = true;
  join(walker);
}

static int handlers_socket = -1;
static const char *texts[3];

static void say(int handler) {
  if (texts[handler]) put(handlers_socket, texts[handler]);
}

static void before_fork(void) { say(0); }
static void in_parent(void) { say(1); }
static void in_child(void) { say(2); }
static void register_handlers(void) { pthread_atfork(before_fork, in_parent, in_child); }

// This runs before the constructor of any library, also of a preloaded one.
__attribute__((section(".preinit_array"), used)) static void (*const at_start)(void) = register_handlers;

static void show_bytes_of_handlers(struct pair p, size_t count) {
  handlers_socket = p.a;
  put(p.a, "first,");
  pid_t child = MUST(fork());
  if (child == 0) _exit(0);
  show_status(child);
  put(p.a, "last");
  show_recv(p.b, strlen("first,last") + count, MSG_WAITALL);
}

CASE(the_earliest_fork_handlers_can_send_in_the_parent) {
  texts[0] = "before,", texts[1] = "parent,";
  show_bytes_of_handlers(warm_pair(), strlen("before,parent,"));
}

CASE(the_earliest_fork_handler_can_send_in_the_child) {
  struct pair p = warm_pair();
  allow_hand_back();
  texts[2] = "child,";
  show_bytes_of_handlers(p, strlen("child,"));
}

static int echo_five(void *fd) {
  char bytes[5];
  return recv(*(int *)fd, bytes, 5, MSG_WAITALL) != 5 || write(*(int *)fd, bytes, 5) != 5;
}

static void show_turns(struct pair p, pid_t child) {
  put(p.a, "child");
  show_recv(p.a, 5, MSG_WAITALL);
  show_status(child);
  show_exchange(p);
}

CASE(a_child_of_clone3_can_use_the_socket) {
  struct pair p = warm_pair();
  allow_hand_back();
  SHOW(syscall(SYS_clone3, NULL, sizeof(struct clone_args)));
  pid_t child = MUST(syscall(SYS_clone3, &(struct clone_args){.exit_signal = SIGCHLD}, sizeof(struct clone_args)));
  if (child == 0) _exit(echo_five(&p.b));
  show_turns(p, child);
}

CASE(a_child_of_clone_under_its_other_name_can_use_the_socket) {
  extern int __clone(int (*start)(void *), void *stack, int flags, void *argument, ...);
  static _Alignas(16) char stack[MIB];
  struct pair p = warm_pair();
  allow_hand_back();
  show_turns(p, MUST(__clone(echo_five, stack + sizeof stack, SIGCHLD, &p.b)));
}

CASE(file_actions_may_be_older_than_the_socket_that_they_name) {
  enum { NUMBER = 100 };
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, NUMBER, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, NUMBER, STDOUT_FILENO);
  for (int round = 0; round < 2; round++) {
    struct pair p = warm_pair();
    allow_hand_back();
    MUST(fcntl(p.a, F_SETFD, FD_CLOEXEC) | fcntl(p.b, F_SETFD, FD_CLOEXEC));
    MUST(dup3(p.b, NUMBER, O_CLOEXEC));
    deliver(p.a, p.b, "unread");
    pid_t child;
    MUST(-!!posix_spawnp(&child, "head", &actions, NULL, (char *[]){"head", "-c6", NULL}, (char *[]){NULL}));
    show_recv(p.a, 6, MSG_WAITALL);
    show_status(child);
  }
}

static long count_threads(void) {
  struct stat tasks;
  MUST(stat("/proc/self/task", &tasks));
  return tasks.st_nlink - 2;
}

static struct pair handlers_pair;
static long handlers_threads;

static void connect_and_count(int signal) {
  (void)signal;
  handlers_pair = cold_pair();
  put(handlers_pair.a, "from a handler");
  handlers_threads = count_threads();
}

// Starting a thread calls malloc, which the signal may have interrupted.
CASE(a_connection_that_a_signal_handler_makes_starts_no_thread) {
  MUST(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = connect_and_count}, NULL));
  raise(SIGUSR1);
  SHOW(handlers_threads);
  show_recv(handlers_pair.b, strlen("from a handler"), MSG_WAITALL);
  show_exchange(warm_pair());
}
