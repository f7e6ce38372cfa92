// Makes blocking calls on other threads, and counts signals.
#include <err.h>
#include <sys/select.h>

#include "suite.h"

atomic_int signals_caught;

static void *run_task(void *argument) {
  struct task *task = argument;
  task->tid = gettid();
  errno = UNTOUCHED_ERRNO;
  task->result = task->call(task);
  task->error = errno;
  task->done = true;
  return NULL;
}

struct task *start(long (*call)(struct task *), int fd) {
  struct task *task = calloc(1, sizeof *task);
  task->call = call;
  task->fd = fd;
  if (pthread_create(&task->thread, NULL, run_task, task)) errx(1, "pthread_create failed");
  return task;
}

static bool is_asleep(pid_t tid) {
  char path[64], state = 0;
  snprintf(path, sizeof path, "/proc/self/task/%d/stat", tid);
  FILE *file = fopen(path, "r");
  if (!file) return false;
  bool asleep = fscanf(file, "%*d %*s %c", &state) == 1 && state == 'S';
  fclose(file);
  return asleep;
}

// One sample could catch a short sleep on a lock, on the way to the wait that is meant.
void await_asleep(struct task *task) {
  for (int samples = 0; samples < 3; usleep(5000)) {
    if (task->done) errx(1, "a call that should block returned %ld (%s)", task->result, strerror(task->error));
    samples = is_asleep(task->tid) ? samples + 1 : 0;
  }
}

struct task *start_blocked(long (*call)(struct task *), int fd) {
  struct task *task = start(call, fd);
  await_asleep(task);
  return task;
}

long join(struct task *task) {
  pthread_join(task->thread, NULL);
  return task->result;
}

void show_join(struct task *task) {
  long result = join(task);
  errno = task->error;
  show_result("the thread's call", result);
  show_bytes(task->bytes, strnlen(task->bytes, sizeof task->bytes));
}

long task_recv(struct task *task) { return recv(task->fd, task->bytes, sizeof task->bytes, 0); }

// A call that is cut short gives a count that depends on buffer sizes, so this goes on to the first failure.
long task_send_forever(struct task *task) {
  static const char block[16 * KIB];
  while (send(task->fd, block, sizeof block, 0) >= 0) continue;
  return -1;
}

long task_poll(struct task *task) { return poll(&(struct pollfd){task->fd, POLLIN, 0}, 1, -1); }

long task_select(struct task *task) {
  fd_set readable;
  FD_ZERO(&readable);
  FD_SET(task->fd, &readable);
  return select(task->fd + 1, &readable, NULL, NULL, NULL);
}

long task_epoll_wait(struct task *task) { return epoll_wait(task->fd, &(struct epoll_event){0}, 1, -1); }

static void count_signal(int number __attribute__((unused))) { signals_caught++; }

void catch_signal(int number, int flags) {
  MUST(sigaction(number, &(struct sigaction){.sa_handler = count_signal, .sa_flags = flags}, NULL));
}

void await_signals(int count) {
  for (int ms = 0; signals_caught < count; ms++) {
    if (ms == PATIENCE_MS) errx(1, "only %d of %d signals came", signals_caught, count);
    usleep(1000);
  }
}
