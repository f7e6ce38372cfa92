// splice between pipes and connections.
#include "../suite.h"

static int ends[2];

static void show_pipe(void) {
  char bytes[64];
  show_bytes(bytes, SHOW(read(ends[0], bytes, sizeof bytes)));
}

CASE(splice_moves_bytes_both_ways_and_finds_each_end) {
  struct pair p = warm_pair();
  MUST(pipe(ends));
  MUST(write(ends[1], "onetwo", 6));
  SHOW(splice(ends[0], NULL, p.a, NULL, 3, 0));
  SHOW(splice(ends[0], NULL, p.a, NULL, 64, SPLICE_F_MORE | SPLICE_F_MOVE));
  await_unread(p.b, 6);
  SHOW(splice(p.b, NULL, ends[1], NULL, 2, 0));
  show_unread(p.b);
  SHOW(splice(p.b, NULL, ends[1], NULL, 64, 0));
  show_pipe();
  MUST(shutdown(p.a, SHUT_WR));
  SHOW(splice(p.b, NULL, ends[1], NULL, 64, 0));
  MUST(close(ends[1]));
  SHOW(splice(ends[0], NULL, p.b, NULL, 64, 0));
}

CASE(splice_refuses_what_the_kernel_refuses_and_loses_nothing) {
  struct pair p = warm_pair();
  int file = MUST(open("/dev/null", O_RDWR));
  MUST(pipe(ends));
  MUST(write(ends[1], "pipe", 4));
  deliver(p.a, p.b, "kept");
  SHOW(splice(p.b, NULL, file, NULL, 4, 0));
  SHOW(splice(p.b, NULL, p.a, NULL, 4, 0));
  SHOW(splice(p.b, NULL, ends[0], NULL, 4, 0));
  SHOW(splice(ends[1], NULL, p.b, NULL, 4, 0));
  SHOW(splice(p.b, &(off_t){0}, ends[1], NULL, 4, 0));
  SHOW(splice(ends[0], &(off_t){0}, p.b, NULL, 4, 0));
  SHOW(splice(p.b, NULL, ends[1], NULL, 4, 1 << 8));
  SHOW(splice(p.b, NULL, ends[1], NULL, 0, 0));
  show_recv(p.b, 64, 0);
  show_pipe();
}

CASE(splice_gives_eagain_for_an_empty_source_and_a_full_pipe) {
  struct pair p = warm_pair();
  static char block[4 * KIB];
  MUST(pipe(ends));
  SHOW(splice(ends[0], NULL, p.a, NULL, 64, SPLICE_F_NONBLOCK));
  MUST(fcntl(p.b, F_SETFL, O_NONBLOCK));
  SHOW(splice(p.b, NULL, ends[1], NULL, 64, 0));
  MUST(fcntl(ends[1], F_SETFL, O_NONBLOCK));
  while (write(ends[1], block, sizeof block) > 0) continue;
  deliver(p.a, p.b, "kept");
  SHOW(splice(p.b, NULL, ends[1], NULL, 64, 0));
  show_recv(p.b, 64, 0);
}

CASE(splice_to_a_full_socket_leaves_the_rest_in_the_pipe) {
  struct pair p = warm_pair();
  static unsigned char bytes[48 * KIB], wanted[sizeof bytes];
  size_t piped = 0, sent = 0;
  MUST(pipe(ends));
  MUST(fcntl(p.a, F_SETFL, O_NONBLOCK));
  for (ssize_t count = 0; count >= 0; count = splice(ends[0], NULL, p.a, NULL, MIB, 0)) {
    if ((sent += count) < piped) continue;
    make_pattern(bytes, sizeof bytes, piped);
    piped += MUST(write(ends[1], bytes, sizeof bytes));
  }
  SHOW(errno == EAGAIN && unread(ends[0]) == (int)(piped - sent));
  bool is_right = true;
  for (size_t done = 0, count; done < sent; done += count) {
    count = MUST(read(p.b, bytes, sizeof bytes));
    make_pattern(wanted, count, done);
    is_right &= memcmp(bytes, wanted, count) == 0;
  }
  SHOW(is_right);
}

CASE(splice_to_a_closed_pipe_raises_sigpipe_and_keeps_the_bytes) {
  struct pair p = warm_pair();
  catch_signal(SIGPIPE, 0);
  MUST(pipe(ends));
  MUST(close(ends[0]));
  deliver(p.a, p.b, "kept");
  SHOW(splice(p.b, NULL, ends[1], NULL, 64, 0));
  SHOW(signals_caught);
  show_recv(p.b, 64, 0);
}

static long splice_out(struct task *task) { return splice(task->fd, NULL, ends[1], NULL, 64, 0); }

static long splice_in(struct task *task) { return splice(ends[0], NULL, task->fd, NULL, 64, 0); }

CASE(splice_waits_for_its_source) {
  struct pair p = warm_pair();
  MUST(pipe(ends));
  struct task *reader = start_blocked(splice_out, p.b);
  put(p.a, "wake");
  SHOW(join(reader));
  show_pipe();
  struct task *writer = start_blocked(splice_in, p.b);
  MUST(write(ends[1], "echo", 4));
  SHOW(join(writer));
  show_recv(p.a, 4, MSG_WAITALL);
}
