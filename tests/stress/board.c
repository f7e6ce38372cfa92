// What a referee and its holders share: the board, and how they fail and wait.
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

#include "stress.h"

// A sleep would take much longer than this.
enum { LONGEST_SPIN_US = 50 };

struct board *board;

static void move_to(int fd, int number) {
  CHECK(dup2(fd, number));
  CHECK(close(fd));
}

void create_board(void) {
  int courier[2];
  move_to(CHECK(memfd_create("board", 0)), BOARD_FD);
  CHECK(ftruncate(BOARD_FD, sizeof *board));
  map_board();
  CHECK(socketpair(AF_UNIX, SOCK_DGRAM, 0, courier));
  move_to(courier[0], COURIER_IN);
  move_to(courier[1], COURIER_OUT);
}

void map_board(void) {
  board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED, BOARD_FD, 0);
  if (board == MAP_FAILED) err(2, "no board");
}

void conclude(enum outcome outcome, const char *format, ...) {
  struct standing *standing = &board->standing;
  if (standing->outcome >= outcome) return;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(standing->complaint, sizeof standing->complaint, format, arguments);
  va_end(arguments);
  standing->outcome = outcome;
}

static _Noreturn void await_referee(void) {
  for (;;) pause();
}

void fail(const char *format, ...) {
  char complaint[sizeof board->standing.complaint];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(complaint, sizeof complaint, format, arguments);
  va_end(arguments);
  if (self == NOBODY) errx(2, "%s", complaint);
  conclude(FAILED, "holder %d: %s", self, complaint);
  await_referee();
}

void fail_call(const char *name) {
  bool is_reset = errno == ECONNRESET || errno == EPIPE || errno == ENOTCONN;
  conclude(is_reset ? RESET : FAILED, "holder %d: %s: %m", self, name);
  await_referee();
}

pid_t reap_child(void) {
  int status;
  pid_t pid = waitpid(-1, &status, WNOHANG);
  if (pid > 0 && status != 0 && status != SIGKILL && status != SIGTERM)
    conclude(FAILED, "process %d has ended with wait status %#x", pid, status);
  return pid;
}

bool has_ended(pid_t pid, int timeout_ms) {
  int process = CHECK(syscall(SYS_pidfd_open, pid, 0));
  int count = CHECK(TEMP_FAILURE_RETRY(poll(&(struct pollfd){process, POLLIN, 0}, 1, timeout_ms)));
  CHECK(close(process));
  return count > 0;
}

int64_t now_us(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

void pause_for(size_t microseconds) {
  if (microseconds > LONGEST_SPIN_US) usleep(microseconds);
  else
    for (int64_t end = now_us() + microseconds; now_us() < end;) continue;
}
