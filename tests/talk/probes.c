// Steps that ask the kernel whether a connection is off TCP at this point of the script.
// The verdict goes to the file `probes`, and the script goes on either way. Its bytes are not part of the pattern.
#include <time.h>

#include "../programs/tcp_info.h"
#include "talk.h"

enum { AGAIN = '?', LAST = '.' };

static int own_peer = -1;

static void round_trip(int fd, char sent) {
  char echoed;
  CHECK(write(fd, &sent, 1));
  if (own_peer >= 0) {
    CHECK(read(own_peer, &echoed, 1));
    findings.count += CHECK(write(own_peer, &echoed, 1));
  }
  if (CHECK(read(fd, &echoed, 1)) != 1 || echoed != sent) errx(1, "a probe was not echoed");
}

bool reaches_lane(int fd, size_t seconds) {
  time_t deadline = time(NULL) + seconds;
  for (useconds_t pause = 1;; pause += pause < 20000 ? pause / 4 + 1 : 0) {
    uint64_t before = carried_by_tcp(fd);
    round_trip(fd, AGAIN);
    if (carried_by_tcp(fd) == before) return true;
    if (time(NULL) >= deadline) return false;
    usleep(pause);
  }
}

void record_probe(bool on_lane) {
  FILE *file = fopen("probes", "a");
  if (!file) err(1, "probes");
  fputs(on_lane ? "lane\n" : "tcp\n", file);
  CHECK(fclose(file));
}

void end_probe(bool on_lane) {
  record_probe(on_lane);
  round_trip(current.fd, LAST);
}

// SECONDS: the peer must `answer` or `serve`.
STEP(probe) { end_probe(reaches_lane(current.fd, next_number())); }

STEP(answer) {
  for (char byte = AGAIN; byte != LAST; CHECK(write(current.fd, &byte, 1)))
    if (CHECK(read(current.fd, &byte, 1)) != 1 || (byte != AGAIN && byte != LAST)) errx(1, "that is no probe");
}

// SECONDS: as `probe`, with the connection before this one as the echoing end. `post` gives the bytes each way.
STEP(probe_own) {
  own_peer = previous.fd;
  record_probe(reaches_lane(current.fd, next_number()));
}

// LIMIT: sends bytes of the pattern one by one, until one is accepted and does not reach TCP. That shows a lane, or a
// switch that has found one. It takes at least a millisecond for each.
STEP(probe_sends) {
  bool is_held = false;
  for (size_t limit = next_number(); !is_held && current.sent < limit; usleep(is_held ? 0 : 1000)) {
    uint64_t before = written_to_tcp(current.fd);
    send_pattern(1);
    is_held = written_to_tcp(current.fd) == before;
  }
  record_probe(is_held);
}

static bool maps_lane(void) {
  static char maps[1 << 16];
  FILE *file = fopen("/proc/self/maps", "r");
  if (!file) err(1, "maps");
  maps[fread(maps, 1, sizeof maps - 1, file)] = 0;
  CHECK(fclose(file));
  return strstr(maps, "/memfd:sidelane ");
}

// LIMIT: as probe-sends, until the process has the memory of an shm lane.
STEP(probe_memory) {
  bool has_lane = false;
  for (size_t limit = next_number(); !(has_lane = maps_lane()) && current.sent < limit; usleep(1000)) send_pattern(1);
  record_probe(has_lane);
}
