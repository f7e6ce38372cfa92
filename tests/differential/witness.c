// Proves from the kernel's TCP_INFO that a connection's bytes left TCP.
#include <err.h>

#include "../programs/tcp_info.h"
#include "suite.h"

enum { WARM_UP_ROUNDS = 100, WARM_UP_PAUSE_MS = 50, LEAST_CHURN_ROUNDS = 12 };

static struct watch {
  bool active;
  int fds[2];
  uint64_t written[2];
} watches[256];
static size_t watch_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool failed;

static struct watch watch_from_now(struct pair pair) {
  return (struct watch){true, {pair.a, pair.b}, {written_to_tcp(pair.a), written_to_tcp(pair.b)}};
}

// A FIN that is not sent yet counts as one byte.
static bool avoided_tcp(const struct watch *watch) {
  for (int end = 0; end < 2; end++)
    if (written_to_tcp(watch->fds[end]) > watch->written[end] + 1) return false;
  return true;
}

static void fail(const char *why) {
  warnx("not on a lane: %s", why);
  failed = true;
}

static void round_trip(struct pair pair) {
  put(pair.a, "ping");
  drain(pair.b, 4);
  put(pair.b, "pong");
  drain(pair.a, 4);
}

// Churn keeps no connection in one state. A case starts on a lane if one comes soon, and otherwise in any state.
static void seek_lane_briefly(struct pair pair) {
  // The period is long where a lane is slow to set up.
  int period_ms = atoi(getenv("SIDELANE_CHURN_PERIOD") ?: "4");
  for (int round = 0; round < LEAST_CHURN_ROUNDS + period_ms; round++, usleep(period_ms * 1000 / 8)) {
    struct watch watch = watch_from_now(pair);
    round_trip(pair);
    if (avoided_tcp(&watch)) return warnx("some bytes left TCP");
  }
}

void warm_up(struct pair pair) {
  round_trip(pair);
  if (settings.under_churn) seek_lane_briefly(pair);
  if (!settings.on_lane || failed) return;
  for (int round = 0; round < WARM_UP_ROUNDS; round++) {
    struct watch watch = watch_from_now(pair);
    round_trip(pair);
    if (avoided_tcp(&watch)) {
      pthread_mutex_lock(&lock);
      if (watch_count == COUNT(watches)) errx(2, "too many connections in one case");
      watches[watch_count++] = watch;
      pthread_mutex_unlock(&lock);
      return;
    }
    usleep(WARM_UP_PAUSE_MS * 1000);
  }
  fail("a connection never left TCP");
}

enum { EVERY_PAIR = -1 };

static void take_proof(int fd) {
  pthread_mutex_lock(&lock);
  for (struct watch *watch = watches; watch < watches + watch_count; watch++) {
    if (!watch->active || (fd != EVERY_PAIR && fd != watch->fds[0] && fd != watch->fds[1])) continue;
    watch->active = false;
    if (!avoided_tcp(watch)) fail("a connection went back to TCP");
  }
  pthread_mutex_unlock(&lock);
}

int hang_up(int fd) {
  take_proof(fd);
  return close(fd);
}

#undef shutdown
int shut_down(int fd, int how) {
  if (how == SHUT_WR || how == SHUT_RDWR) take_proof(fd);
  return shutdown(fd, how);
}

void allow_hand_back(void) { take_proof(EVERY_PAIR); }

bool every_proof_held(void) {
  take_proof(EVERY_PAIR);
  return !failed;
}
