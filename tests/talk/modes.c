// Steps that change whether the socket blocks, and find out whether it does.
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/time.h>

#include "talk.h"

static void set_by_fcntl(int fd, int is_on) { CHECK(fcntl(fd, F_SETFL, is_on ? O_NONBLOCK : 0)); }

// fcntl|ioctl|syscall|dup 0|1: sets O_NONBLOCK in that way.
STEP(o_nonblock) {
  const char *way = next_word();
  int is_on = next_number();
  if (!strcmp(way, "fcntl")) {
    set_by_fcntl(current.fd, is_on);
  } else if (!strcmp(way, "ioctl")) {
    CHECK(ioctl(current.fd, FIONBIO, &is_on));
  } else if (!strcmp(way, "syscall")) {
    CHECK(syscall(SYS_fcntl, current.fd, F_SETFL, is_on ? O_NONBLOCK : 0));
  } else if (!strcmp(way, "dup")) {
    int copy = CHECK(dup(current.fd));
    set_by_fcntl(copy, is_on);
    CHECK(close(copy));
  } else {
    errx(2, "no way '%s'", way);
  }
}

static void ignore(int signal __attribute__((unused))) {}

// A read of a silent socket must end with this error, while a signal comes again and again.
static void read_until_signal(int expected) {
  CHECK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL));
  CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 10000}, {0, 10000}}, NULL));
  int error = read(current.fd, &(char){0}, 1) < 0 ? errno : 0;
  CHECK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));
  if (error != expected) errx(1, "a read gives '%s', not %s", strerror(error), strerrorname_np(expected));
}

STEP(read_waits) { read_until_signal(EINTR); }

STEP(read_gives_up) { read_until_signal(EAGAIN); }
