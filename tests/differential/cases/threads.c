// Several threads on one socket, and one thread disturbing another.
#include <err.h>

#include "../suite.h"

enum { STREAM_SIZE = MIB, CHUNK = 10007, WORKERS = 3, REUSES = 20 };

static long send_pattern(struct task *task) {
  unsigned char chunk[CHUNK];
  long sent = 0;
  for (; sent < STREAM_SIZE; sent += CHUNK) {
    make_pattern(chunk, CHUNK, sent);
    if (send(task->fd, chunk, CHUNK, 0) != CHUNK) return -1;
  }
  return sent;
}

static long check_pattern(struct task *task) {
  unsigned char chunk[CHUNK], expected[CHUNK];
  long received = 0;
  for (long count; received < STREAM_SIZE; received += count) {
    count = MUST(recv(task->fd, chunk, CHUNK, MSG_WAITALL));
    make_pattern(expected, CHUNK, received);
    if (count != CHUNK || memcmp(chunk, expected, CHUNK)) errx(1, "wrong bytes after offset %ld", received);
  }
  return received;
}

static long sum_until_the_end(struct task *task) {
  unsigned char chunk[CHUNK];
  long sum = 0;
  for (long count; (count = MUST(recv(task->fd, chunk, CHUNK, 0))) > 0;)
    for (long i = 0; i < count; i++) sum += chunk[i] + 1;
  return sum;
}

CASE(a_reader_and_a_writer_share_each_end) {
  struct pair p = warm_pair();
  struct task *tasks[] = {start(check_pattern, p.a), start(check_pattern, p.b), start(send_pattern, p.a),
                          start(send_pattern, p.b)};
  for (size_t i = 0; i < COUNT(tasks); i++) show_join(tasks[i]);
}

CASE(several_readers_and_writers_lose_and_double_nothing) {
  struct pair p = warm_pair();
  struct task *readers[WORKERS], *writers[WORKERS];
  for (int i = 0; i < WORKERS; i++) readers[i] = start(sum_until_the_end, p.b);
  for (int i = 0; i < WORKERS; i++) writers[i] = start(send_pattern, p.a);
  for (int i = 0; i < WORKERS; i++) show_join(writers[i]);
  MUST(shutdown(p.a, SHUT_WR));
  long sum = 0;
  for (int i = 0; i < WORKERS; i++) sum += join(readers[i]);
  printf("sum: %ld\n", sum);
}

CASE(a_blocked_reader_does_not_hold_up_other_calls) {
  struct pair p = warm_pair();
  struct task *reader = start_blocked(task_recv, p.b);
  show_recv(p.b, 64, MSG_DONTWAIT);
  show_ready(p.b);
  deliver(p.b, p.a, "meanwhile");
  put(p.a, "at last");
  show_join(reader);
}

CASE(shutdown_wakes_a_blocked_reader_and_poller) {
  struct pair p = warm_pair();
  struct task *reader = start_blocked(task_recv, p.b), *poller = start_blocked(task_poll, p.b);
  SHOW(shutdown(p.b, SHUT_RD));
  show_join(reader);
  show_join(poller);
}

CASE(shutdown_wakes_a_blocked_writer) {
  struct pair p = warm_pair();
  struct task *writer = start_blocked(task_send_forever, p.a);
  SHOW(shutdown(p.a, SHUT_WR));
  show_join(writer);
}

CASE(the_peers_close_wakes_a_blocked_reader_and_writer) {
  struct pair p = warm_pair(), q = warm_pair();
  struct task *reader = start_blocked(task_recv, p.b), *writer = start_blocked(task_send_forever, q.a);
  MUST(hang_up(p.a));
  MUST(hang_up(q.b));
  show_join(reader);
  // Whether a short count takes the ECONNRESET and leaves EPIPE depends on where the buffer filled.
  join(writer);
  SHOW(writer->error == ECONNRESET || writer->error == EPIPE);
}

// Linux keeps the socket open for the call that is inside it.
CASE(a_blocked_reader_outlives_the_close_of_its_descriptor) {
  struct pair p = warm_pair();
  struct task *reader = start_blocked(task_recv, p.b);
  SHOW(hang_up(p.b));
  await_asleep(reader);
  put(p.a, "still open");
  show_join(reader);
  show_recv(p.a, 64, 0);
}

static long alternate_sockets_and_pipes(struct task *task __attribute__((unused))) {
  long intact = 0;
  for (int i = 0; i < REUSES; i++) {
    struct pair p = warm_pair();
    int pipe_ends[2];
    char bytes[8];
    MUST(hang_up(p.a));
    MUST(pipe(pipe_ends));
    put(pipe_ends[1], "pipe");
    intact += read(pipe_ends[0], bytes, sizeof bytes) == 4 && read(p.b, bytes, sizeof bytes) == 0;
    MUST(close(p.b) | close(pipe_ends[0]) | close(pipe_ends[1]));
  }
  return intact;
}

CASE(descriptor_numbers_reused_in_a_race_keep_their_own_streams) {
  struct task *tasks[WORKERS];
  for (int i = 0; i < WORKERS; i++) tasks[i] = start(alternate_sockets_and_pipes, -1);
  for (int i = 0; i < WORKERS; i++) printf("intact: %ld\n", join(tasks[i]));
}

static void show_cancel(struct task *task) {
  void *result;
  pthread_cancel(task->thread);
  pthread_join(task->thread, &result);
  SHOW(result == PTHREAD_CANCELED);
}

CASE(cancelling_a_blocked_call_leaves_the_socket_usable) {
  struct pair p = warm_pair();
  show_cancel(start_blocked(task_recv, p.b));
  show_cancel(start_blocked(task_poll, p.b));
  show_cancel(start_blocked(task_select, p.b));
  show_cancel(start_blocked(task_epoll_wait, epoll_watching(p.b, EPOLLIN, 1)));
  show_exchange(p);
}

CASE(cancelling_a_blocked_writer_leaves_the_socket_usable) {
  struct pair p = warm_pair();
  show_cancel(start_blocked(task_send_forever, p.a));
  struct task *reader = start(sum_until_the_end, p.b);
  SHOW(send(p.a, "more", 4, 0));
  MUST(hang_up(p.a));
  SHOW(join(reader) > 0);
}

static long exchange_until_cancelled(struct task *task) {
  pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
  for (char byte;;) {
    recv(task->fd, &byte, 1, MSG_DONTWAIT);
    poll(&(struct pollfd){task->fd, POLLIN | POLLOUT, 0}, 1, 0);
  }
  return 0;
}

// iperf3 ends its streams so.
CASE(cancelling_a_thread_at_any_instruction_leaves_the_socket_usable) {
  struct pair p = warm_pair();
  for (int i = 0; i < REUSES; i++) {
    struct task *task = start(exchange_until_cancelled, p.b);
    usleep(1000);
    show_cancel(task);
  }
  show_exchange(p);
}

static long poll_and_leave(struct task *task) {
  pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
  return poll(&(struct pollfd){task->fd, POLLIN, 0}, 1, 1);
}

// As iperf3 does with its workers.
CASE(a_thread_may_be_cancelled_asynchronously_while_it_exits) {
  struct pair p = warm_pair();
  for (int round = 0; round < 200; round++) {
    struct task *task = start(poll_and_leave, p.b);
    while (!task->done) sched_yield();
    usleep(round % 4 * 20);
    pthread_cancel(task->thread);
    join(task);
  }
  show_exchange(p);
}
