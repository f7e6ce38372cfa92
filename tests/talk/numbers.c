// What a program may do with the lowest free descriptor number, done without a pause while a connection finds its lane.
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/select.h>

#include "talk.h"

static atomic_bool is_done;

static void must_be_closed(int result, const char *call) {
  if (result != -1 || errno != EBADF) errx(1, "%s has found a closed number open", call);
}

static void take(int number, int taken) {
  if (CHECK(taken) != number) errx(1, "the lowest free number is %d, and the call gave %d", number, taken);
  CHECK(close(taken));
}

static void by_opening(int number) {
  take(number, open("/dev/null", O_RDONLY));
  take(number, dup(STDERR_FILENO));
  take(number, socket(AF_UNIX, SOCK_DGRAM, 0));
}

static void by_using(int number) {
  must_be_closed(read(number, NULL, 0), "read");
  must_be_closed(fcntl(number, F_GETFD), "fcntl");
  must_be_closed(send(number, "", 0, 0), "send");
}

static void by_waiting(int number) {
  struct pollfd entry = {.fd = number, .events = POLLIN};
  if (poll(&entry, 1, 0) != 1 || entry.revents != POLLNVAL) errx(1, "poll has found a closed number open");
  fd_set set = {0};
  FD_SET(number, &set);
  must_be_closed(select(number + 1, &set, NULL, NULL, &(struct timeval){0}), "select");
}

static void by_closing(int number) { must_be_closed(close(number), "close"); }

static void by_replacing(int number) {
  CHECK(dup2(STDERR_FILENO, number));
  for (int i = 0; i < 8; i++) CHECK(fcntl(number, F_GETFD));
  CHECK(close(number));
}

static void by_forking(int number) {
  if (!CHECK(fork())) _exit(dup(STDERR_FILENO) != number);
  if (child_status()) errx(1, "a child has inherited the lowest free number");
}

static const struct way {
  const char *name;
  void (*meddle)(int number);
} ways[] = {{"opening", by_opening}, {"using", by_using},         {"waiting", by_waiting},
            {"closing", by_closing}, {"replacing", by_replacing}, {"forking", by_forking}};

static int lowest_free;

static void *meddle(void *way) {
  while (!is_done) ((const struct way *)way)->meddle(lowest_free);
  return NULL;
}

// WAY SECONDS: as `probe`, while another thread meddles.
STEP(meddling_probe) {
  const struct way *way = ways;
  for (const char *name = next_word(); strcmp(way->name, name);)
    if (++way == ways + COUNT(ways)) errx(2, "no way '%s'", name);
  CHECK(close(lowest_free = CHECK(dup(STDERR_FILENO))));
  pthread_t thread;
  is_done = false;
  if (pthread_create(&thread, NULL, meddle, (void *)way)) errx(1, "no thread");
  bool on_lane = reaches_lane(current.fd, next_number());
  is_done = true;
  pthread_join(thread, NULL);
  end_probe(on_lane);
}
