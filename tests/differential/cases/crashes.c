// The program's own faults, and its actions for SIGSEGV and SIGBUS, beside a lane.
#include <setjmp.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "../suite.h"

static sigjmp_buf after_fault;
static volatile char *target;
static volatile int faults, code;
static volatile bool is_at_target, is_on_own_stack, blocks_itself, blocks_user_signal;

static void note_fault(int number, siginfo_t *info, void *context __attribute__((unused))) {
  stack_t stack;
  sigset_t mask;
  sigaltstack(NULL, &stack);
  sigprocmask(SIG_BLOCK, NULL, &mask);
  faults++, code = info->si_code, is_at_target = info->si_addr == target;
  is_on_own_stack = stack.ss_flags & SS_ONSTACK;
  blocks_itself = sigismember(&mask, number), blocks_user_signal = sigismember(&mask, SIGUSR1);
  siglongjmp(after_fault, 1);
}

static void handle_faults(int flags) {
  struct sigaction action = {.sa_sigaction = note_fault, .sa_flags = SA_SIGINFO | flags};
  sigaddset(&action.sa_mask, SIGUSR1);
  MUST(sigaltstack(&(stack_t){.ss_sp = new_memory(128 * KIB), .ss_size = 128 * KIB}, NULL));
  MUST(sigaction(SIGSEGV, &action, NULL));
  MUST(sigaction(SIGBUS, &action, NULL));
}

static void show_action(int number) {
  struct sigaction action;
  MUST(sigaction(number, NULL, &action));
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN)
    puts(action.sa_handler == SIG_DFL ? "default" : "ignored");
  else
    printf("own handler %d, flags %#x, masks %d\n", action.sa_sigaction == note_fault, action.sa_flags,
           sigismember(&action.sa_mask, SIGUSR1));
}

static void show_efaults(struct pair p) {
  SHOW(write(p.a, bad_memory(KIB), 100));
  SHOW(write(p.a, truncated_file(KIB), 100));
  SHOW(faults);
  show_exchange(p);
}

static void show_own_fault(void *bad) {
  target = bad;
  if (!sigsetjmp(after_fault, true)) *target = 1;
  printf("faults %d, code %d, at target %d, own stack %d, blocked %d %d\n", faults, code, is_at_target, is_on_own_stack,
         blocks_itself, blocks_user_signal);
}

static void show_both_kinds(struct pair p) {
  show_efaults(p);
  show_action(SIGSEGV);
  show_own_fault(bad_memory(KIB));
  show_own_fault(truncated_file(KIB));
  show_action(SIGSEGV);
  show_action(SIGBUS);
  show_efaults(p);
}

CASE(a_fault_handler_from_before_the_lane_gets_only_the_programs_faults) {
  handle_faults(SA_ONSTACK);
  show_both_kinds(warm_pair());
}

CASE(a_fault_handler_from_after_the_lane_gets_only_the_programs_faults) {
  struct pair p = warm_pair();
  show_action(SIGSEGV);
  int flags[] = {0, SA_ONSTACK | SA_RESTART, SA_NODEFER, SA_RESETHAND};
  for (size_t i = 0; i < COUNT(flags); i++) {
    handle_faults(flags[i]);
    show_both_kinds(p);
  }
}

CASE(signal_sets_and_gives_back_actions_for_faults) {
  struct pair p = warm_pair();
  SHOW(signal(SIGSEGV, SIG_IGN) == SIG_DFL);
  SHOW(signal(SIGBUS, SIG_IGN) == SIG_DFL);
  SHOW(raise(SIGSEGV));
  SHOW(kill(getpid(), SIGBUS));
  show_efaults(p);
  SHOW(signal(SIGSEGV, SIG_DFL) == SIG_IGN);
  show_efaults(p);
}

static int recurse(volatile int depth) { return depth < 0 ? 0 : recurse(depth + 1) + depth; }

CASE(a_stack_overflow_reaches_a_handler_on_its_own_stack) {
  struct pair p = warm_pair();
  handle_faults(SA_ONSTACK);
  MUST(setrlimit(RLIMIT_STACK, &(struct rlimit){MIB, MIB}));
  if (!sigsetjmp(after_fault, true)) recurse(0);
  SHOW(is_on_own_stack);
  show_efaults(p);
}

// A tracer sees the information that the core gets: that of the last signal.
static void show_death(void (*crash)(void), void *bad) {
  target = bad;
  pid_t child = MUST(fork());
  if (child == 0) {
    MUST(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    MUST(ptrace(PTRACE_TRACEME, 0, 0, 0));
    crash();
    _exit(0);
  }
  int status;
  siginfo_t info = {0};
  while (MUST(waitpid(child, &status, 0)) && WIFSTOPPED(status)) {
    MUST(ptrace(PTRACE_GETSIGINFO, child, 0, &info));
    MUST(ptrace(PTRACE_CONT, child, 0, WSTOPSIG(status)));
  }
  printf("status %#x, signal %d, code %d, at target %d, from itself %d\n", status, info.si_signo, info.si_code,
         info.si_addr == target, info.si_code <= 0 && info.si_pid == child);
}

static void touch(void) { *target = 1; }

static void send_itself_a_fault(void) { kill(getpid(), SIGSEGV); }

static void touch_while_ignoring(void) {
  signal(SIGSEGV, SIG_IGN);
  touch();
}

static void touch_after_one_handler(void) {
  catch_signal(SIGSEGV, SA_RESETHAND);
  touch();
}

CASE(a_real_crash_ends_the_process_by_the_same_signal) {
  struct pair p = warm_pair();
  show_death(touch, bad_memory(KIB));
  show_death(touch, truncated_file(KIB));
  show_death(touch, (void *)(1UL << 62));
  show_death(send_itself_a_fault, NULL);
  show_death(touch_while_ignoring, bad_memory(KIB));
  show_death(touch_after_one_handler, bad_memory(KIB));
  show_efaults(p);
}

CASE(a_forked_child_keeps_the_handler_and_gets_efault) {
  handle_faults(0);
  struct pair p = warm_pair();
  pid_t child = MUST(fork());
  if (child == 0) {
    show_both_kinds(warm_pair());
    _exit(!every_proof_held());
  }
  int status;
  MUST(waitpid(child, &status, 0));
  SHOW(status);
  show_efaults(p);
}

CASE(another_program_inherits_an_ignored_sigsegv) {
  static char *const command[] = {"/bin/sh", "-c", "ulimit -c 0; kill -SEGV $$; echo survived; kill -BUS $$", NULL};
  signal(SIGSEGV, SIG_IGN);
  struct pair p = warm_pair();
  MUST(fcntl(p.a, F_SETFD, FD_CLOEXEC));
  MUST(fcntl(p.b, F_SETFD, FD_CLOEXEC));
  for (int way = 0, status; way < 3; way++) {
    pid_t child = -1;
    if (way == 0) posix_spawn(&child, command[0], NULL, NULL, command, environ);
    if (way == 1 && (child = fork()) == 0) _exit(execv(command[0], command));
    if (way == 2 && (child = vfork()) == 0) _exit(execv(command[0], command));
    MUST(waitpid(MUST(child), &status, 0));
    SHOW(status);
    show_efaults(p);
  }
  allow_hand_back();
  SHOW(execv("/", command));
  show_efaults(warm_pair());
}
