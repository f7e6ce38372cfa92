// Steps that try a race many times, each time at another moment.
#include <time.h>

#include "talk.h"

// A sleep would take much longer than this.
enum { LONGEST_SPIN_US = 500 };

static size_t round_number;

static int64_t now_us(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000 + time.tv_nsec / 1000;
}

static void pause_for(size_t microseconds) {
  if (microseconds > LONGEST_SPIN_US) usleep(microseconds);
  else
    for (int64_t end = now_us() + microseconds; now_us() < end;) continue;
}

// COUNT: takes the rest of the script so many times, and exits.
STEP(repeat) {
  size_t count = next_number();
  for (round_number = 0; round_number < count; round_number++) run_steps(rest_of_script());
  exit(0);
}

// COUNT: so many children take the rest of the script. This process exits with them, or when the first one fails.
STEP(workers) {
  size_t count = next_number();
  for (size_t i = 0; i < count; i++)
    if (CHECK(fork()) == 0) return srandom(i + 1);
  for (size_t i = 0; i < count; i++)
    if (child_status()) errx(1, "a worker failed");
  exit(0);
}

// LEAST MOST: waits for a number of microseconds in that range.
STEP(pause) {
  size_t least = next_number(), most = next_number();
  pause_for(least + random() % (most - least + 1));
}

// SIZE MICROSECONDS: sends records of that size, with that pause before each. Each round has one more than the last.
STEP(trickle) {
  size_t size = next_number(), microseconds = next_number();
  for (size_t i = 0; i <= round_number; i++) {
    pause_for(microseconds);
    send_pattern(size);
  }
}
