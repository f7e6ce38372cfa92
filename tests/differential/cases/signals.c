// Signals that arrive during a call.
#include <sys/select.h>
#include <sys/time.h>

#include "../suite.h"

static void interrupt(struct task *task) {
  int before = signals_caught;
  pthread_kill(task->thread, SIGUSR1);
  await_signals(before + 1);
}

static void show_interrupted(long (*call)(struct task *), int fd) {
  struct task *task = start_blocked(call, fd);
  interrupt(task);
  show_join(task);
}

CASE(a_signal_interrupts_a_read) {
  struct pair p = warm_pair();
  catch_signal(SIGUSR1, 0);
  show_interrupted(task_recv, p.b);
  show_exchange(p);
}

static long send_one_byte(struct task *task) { return send(task->fd, "x", 1, 0); }

CASE(a_signal_interrupts_a_write) {
  struct pair p = warm_pair();
  catch_signal(SIGUSR1, 0);
  size_t count = fill(p.a);
  show_interrupted(send_one_byte, p.a);
  drain(p.b, count);
  show_exchange(p);
}

CASE(sa_restart_resumes_a_read) {
  struct pair p = warm_pair();
  catch_signal(SIGUSR1, SA_RESTART);
  struct task *reader = start_blocked(task_recv, p.b);
  interrupt(reader);
  await_asleep(reader);
  put(p.a, "resumed");
  show_join(reader);
}

CASE(sa_restart_does_not_resume_a_read_with_a_time_out) {
  struct pair p = warm_pair();
  catch_signal(SIGUSR1, SA_RESTART);
  set_timeout(p.b, SO_RCVTIMEO, PATIENCE_MS);
  show_interrupted(task_recv, p.b);
}

CASE(sa_restart_does_not_resume_poll_select_or_epoll) {
  struct pair p = warm_pair();
  catch_signal(SIGUSR1, SA_RESTART);
  show_interrupted(task_poll, p.b);
  show_interrupted(task_select, p.b);
  show_interrupted(task_epoll_wait, epoll_watching(p.b, EPOLLIN, 1));
}

static long recv_all(struct task *task) { return recv(task->fd, task->bytes, sizeof task->bytes, MSG_WAITALL); }

CASE(an_interrupted_waitall_returns_what_it_has) {
  struct pair p = warm_pair();
  catch_signal(SIGUSR1, SA_RESTART);
  deliver(p.a, p.b, "part");
  show_interrupted(recv_all, p.b);
}

static sigset_t block_usr1(void) {
  sigset_t usr1, before;
  sigemptyset(&usr1);
  sigemptyset(&before);
  sigaddset(&usr1, SIGUSR1);
  MUST(sigprocmask(SIG_BLOCK, &usr1, &before));
  return before;
}

CASE(a_waits_mask_lets_a_pending_signal_in) {
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN, 1);
  struct epoll_event event;
  fd_set readable;
  FD_ZERO(&readable);
  FD_SET(p.b, &readable);
  catch_signal(SIGUSR1, SA_RESTART);
  sigset_t open = block_usr1();
  raise(SIGUSR1);
  SHOW(ppoll(&(struct pollfd){p.b, POLLIN, 0}, 1, NULL, &open));
  raise(SIGUSR1);
  SHOW(pselect(p.b + 1, &readable, NULL, NULL, NULL, &open));
  raise(SIGUSR1);
  SHOW(epoll_pwait(epoll, &event, 1, -1, &open));
  raise(SIGUSR1);
  SHOW(signals_caught);
}

static long ppoll_with_every_signal_masked(struct task *task) {
  sigset_t all;
  sigfillset(&all);
  return ppoll(&(struct pollfd){task->fd, POLLIN, 0}, 1, NULL, &all);
}

CASE(a_waits_mask_holds_a_signal_back_until_it_returns) {
  struct pair p = warm_pair();
  catch_signal(SIGUSR1, 0);
  struct task *poller = start_blocked(ppoll_with_every_signal_masked, p.b);
  pthread_kill(poller->thread, SIGUSR1);
  await_asleep(poller);
  SHOW(signals_caught);
  put(p.a, "wake");
  show_join(poller);
  SHOW(signals_caught);
}

CASE(a_blocked_signal_stays_pending_for_the_process) {
  struct pair p = warm_pair();
  sigset_t pending;
  block_usr1();
  // Its default action ends the process, if any thread of the library takes it.
  MUST(kill(getpid(), SIGUSR1));
  show_exchange(p);
  MUST(sigpending(&pending));
  SHOW(sigismember(&pending, SIGUSR1));
}

static int handlers_socket;

static void write_from_handler(int number __attribute__((unused))) {
  int saved = errno;
  if (write(handlers_socket, "!", 1) == 1) signals_caught++;
  errno = saved;
}

CASE(a_handler_writes_to_the_socket_that_its_thread_reads) {
  struct pair p = warm_pair();
  handlers_socket = p.b;
  signal(SIGUSR1, write_from_handler);
  struct task *reader = start_blocked(task_recv, p.b);
  interrupt(reader);
  show_recv(p.a, 64, 0);
  put(p.a, "answer");
  show_join(reader);
}

CASE(a_handler_writes_to_the_socket_that_its_thread_is_writing) {
  enum { SIGNALS = 200, PERIOD_US = 2000 };
  struct pair p = warm_pair();
  long dots = 0, dots_read = 0, marks_read = 0;
  char bytes[4 * KIB];
  handlers_socket = p.a;
  signal(SIGALRM, write_from_handler);
  MUST(setitimer(ITIMER_REAL, &(struct itimerval){{0, PERIOD_US}, {0, PERIOD_US}}, NULL));
  for (bool writing = true;;) {
    for (int i = 0; writing && i < 64; i++) dots += MUST(write(p.a, ".", 1));
    if (writing && signals_caught >= SIGNALS) {
      signal(SIGALRM, SIG_IGN);
      MUST(shutdown(p.a, SHUT_WR));
      writing = false;
    }
    long count = MUST(read(p.b, bytes, sizeof bytes));
    if (count == 0) break;
    for (long i = 0; i < count; i++) ++*(bytes[i] == '!' ? &marks_read : &dots_read);
  }
  SHOW(dots_read == dots);
  SHOW(marks_read == signals_caught);
}
