// Waits that lean on the size of the descriptor table, or on the limit for it. The library's own take no part in either.
#include <sys/resource.h>
#include <sys/select.h>
#include <sys/syscall.h>

#include "../suite.h"

static void set_soft_limit(rlim_t soft) {
  struct rlimit limit;
  MUST(getrlimit(RLIMIT_NOFILE, &limit));
  limit.rlim_cur = soft;
  MUST(setrlimit(RLIMIT_NOFILE, &limit));
}

enum { LIMIT = 64 };

static long poll_a_full_list(struct task *task) {
  struct pollfd entries[LIMIT];
  for (int i = 0; i < LIMIT; i++) entries[i] = (struct pollfd){task->fd, POLLIN, 0};
  return poll(entries, LIMIT, -1);
}

CASE(poll_takes_a_list_as_long_as_the_limit_and_no_longer) {
  set_soft_limit(LIMIT);
  struct pair p = cold_pair();
  struct task *waiter = start_blocked(poll_a_full_list, p.b);
  usleep(2 * BRIEF_MS * 1000);
  put(p.a, "wake");
  SHOW(join(waiter) > 0);
  show_recv(p.b, 64, 0);
  warm_up(p);
  waiter = start_blocked(poll_a_full_list, p.b);
  put(p.a, "wake");
  SHOW(join(waiter) > 0);
  struct pollfd entries[LIMIT + 1];
  for (int i = 0; i <= LIMIT; i++) entries[i] = (struct pollfd){p.b, POLLIN, 0};
  SHOW(poll(entries, LIMIT + 1, 0));
}

CASE(select_reads_no_further_than_the_programs_own_table) {
  enum { SOFT_LIMIT = 4096 };
  static const int counts[] = {FD_SETSIZE + 1, 2 * FD_SETSIZE, SOFT_LIMIT, 2 * SOFT_LIMIT};
  struct {
    fd_set set;
    unsigned char after[SOFT_LIMIT];
  } room;
  set_soft_limit(SOFT_LIMIT);
  struct pair p = warm_pair();
  deliver(p.a, p.b, "x");
  int pipe_ends[2];
  MUST(pipe(pipe_ends));
  put(pipe_ends[1], "x");
  for (size_t i = 0; i < 3 * COUNT(counts); i++) {
    int count = counts[i / 3];
    memset(&room, 0xff, sizeof room);
    FD_ZERO(&room.set);
    FD_SET(i % 2 ? p.b : pipe_ends[0], &room.set);
    if (i % 3 == 0) SHOW(select(count, &room.set, NULL, NULL, NULL));
    if (i % 3 == 1) SHOW(pselect(count, &room.set, NULL, NULL, NULL, NULL));
    if (i % 3 == 2) SHOW(syscall(SYS_pselect6, count, &room.set, NULL, NULL, NULL, NULL));
    SHOW(memchr(room.after, 0, sizeof room.after) == NULL);
  }
}

CASE(select_ignores_closed_numbers_beyond_the_programs_own_table) {
  enum { NEVER_OPENED = 1000 };
  struct pair p = warm_pair();
  int ready[] = {p.a, MUST(open("/dev/null", O_WRONLY))};
  for (size_t i = 0; i < COUNT(ready); i++) {
    fd_set writable;
    FD_ZERO(&writable);
    FD_SET(ready[i], &writable);
    FD_SET(NEVER_OPENED, &writable);
    SHOW(select(FD_SETSIZE, NULL, &writable, NULL, NULL));
    SHOW(FD_ISSET(NEVER_OPENED, &writable));
  }
}

CASE(select_reaches_a_high_descriptor_in_a_long_set) {
  enum { SOFT_LIMIT = 4096, HIGH = 3000, BITS = 8 * sizeof(long) };
  set_soft_limit(SOFT_LIMIT);
  struct pair p = warm_pair();
  MUST(dup2(MUST(open("/dev/null", O_WRONLY)), HIGH));
  for (int count = HIGH + 1; count <= SOFT_LIMIT; count += (SOFT_LIMIT - HIGH - 1) / 3) {
    unsigned long writable[SOFT_LIMIT / BITS] = {1ul << p.a, [HIGH / BITS] = 1ul << HIGH % BITS};
    SHOW(select(count, NULL, (fd_set *)writable, NULL, NULL));
  }
}

CASE(poll_finds_every_number_closed_that_the_program_has_not_opened) {
  enum { SOFT_LIMIT = 256, FIRST = 16, NUMBERS = 2 * SOFT_LIMIT };
  set_soft_limit(SOFT_LIMIT);
  show_exchange(warm_pair());
  long invalid = 0;
  for (int fd = FIRST; fd < FIRST + NUMBERS; fd++) {
    struct pollfd entry = {fd, POLLIN | POLLOUT, 0};
    invalid += poll(&entry, 1, 0) == 1 && entry.revents == POLLNVAL;
  }
  SHOW(invalid);
}

static atomic_bool is_done;

static long count_wrong_limits(struct task *task) {
  long wrong = 0;
  for (struct rlimit limit; !is_done; sched_yield()) {
    wrong += MUST(getrlimit(RLIMIT_NOFILE, &limit)) == 0 && limit.rlim_cur != (rlim_t)task->fd;
    wrong += (sysconf(_SC_OPEN_MAX) != task->fd) + (getdtablesize() != task->fd);
  }
  return wrong;
}

CASE(another_thread_always_reads_the_programs_own_limit) {
  MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){200, 1000}));
  struct task *reader = start(count_wrong_limits, 200);
  for (int i = 0; i < 10; i++) warm_pair();
  is_done = true;
  SHOW(join(reader));
}
