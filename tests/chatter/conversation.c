// What the two ends say to each other. The seed and the client's port decide it, so both know how it ends.
#include <sys/ioctl.h>

#include "../programs/tcp_info.h"
#include "chatter.h"

enum { BLOCK = 96 * 1024, TOTAL_BITS = 21, LONGEST_THOUGHT_BITS = 15, SMALL_BUFFER = 16 * 1024 };

size_t below(struct conversation *talk, size_t limit) {
  talk->chance = talk->chance * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
  return (talk->chance >> 33) % limit;
}

// From 1 up, with every order of magnitude as likely as the next.
static size_t some_size(struct conversation *talk, size_t bits) { return 1 + below(talk, (size_t)2 << below(talk, bits)); }

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static unsigned char byte_at(size_t offset) { return (offset + 1) * UINT64_C(0x9e3779b97f4a7c15) >> 56; }

static unsigned client_port(int fd) {
  struct sockaddr_in6 address;  // The port is at the same place in both families.
  socklen_t size = sizeof address;
  struct sockaddr *name = (struct sockaddr *)&address;
  CHECK(settings.is_server ? getpeername(fd, name, &size) : getsockname(fd, name, &size));
  return ntohs(address.sin6_port);
}

void fail(const struct conversation *talk, const char *what) {
  errx(1, "%s (descriptor %d, ending %d; of %zu bytes %zu sent and %zu received)", what, talk->fd, talk->ending,
       talk->total, talk->sent, talk->received);
}

static void think(struct conversation *talk) {
  if (below(talk, 2)) talk->thinks_until = now_us() + settings.slowness * some_size(talk, LONGEST_THOUGHT_BITS);
}

static void request_more(struct conversation *talk) {
  talk->requested = least(talk->total, talk->requested + talk->total / 32 + some_size(talk, TOTAL_BITS - 2));
  think(talk);
}

struct conversation begin(int fd) {
  struct conversation talk = {.fd = fd, .last_progress = now_us()};
  talk.chance = (settings.seed << 16 | client_port(fd)) * UINT64_C(0x9e3779b97f4a7c15);
  talk.total = some_size(&talk, TOTAL_BITS);
  talk.ending = below(&talk, 3);
  talk.chance += settings.is_server;
  if (below(&talk, 8) == 0) CHECK(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){SMALL_BUFFER}, sizeof(int)));
  if (!settings.is_server) request_more(&talk);
  return talk;
}

short wishes(struct conversation *talk) {
  if (now_us() < talk->thinks_until) return 0;
  return (talk->has_seen_end ? 0 : POLLIN) | (talk->sent < talk->requested ? POLLOUT : 0);
}

enum outcome send_some(struct conversation *talk, int flags) {
  unsigned char bytes[BLOCK];
  size_t size = least(talk->requested - talk->sent, below(talk, 2) ? BLOCK : some_size(talk, 16));
  for (size_t i = 0; i < size; i++) bytes[i] = byte_at(talk->sent + i);
  ssize_t count = send(talk->fd, bytes, size, flags);
  if (count < 0 && errno == EAGAIN && flags) return REFUSED;
  if (count <= 0) fail(talk, count ? strerror(errno) : "a send took nothing");
  if ((size_t)count < size && !flags) fail(talk, "a blocking send was short");
  talk->sent += count;
  talk->last_progress = now_us();
  if (talk->sent == talk->total && talk->ending == CLIENT_SHUTS_DOWN && !settings.is_server) {
    talk->has_shut_down = true;
    CHECK(shutdown(talk->fd, SHUT_WR));
  }
  return (size_t)count < size ? SHORT : MOVED;
}

enum outcome receive_some(struct conversation *talk, int flags) {
  unsigned char bytes[BLOCK];
  size_t size = below(talk, 2) ? BLOCK : some_size(talk, 16);
  int announced = 0;
  if (below(talk, 4) == 0) CHECK(ioctl(talk->fd, FIONREAD, &announced));
  ssize_t count = recv(talk->fd, bytes, size, flags);
  if (count < 0 && (errno != EAGAIN || !flags)) fail(talk, strerror(errno));
  if ((size_t)(count < 0 ? 0 : count) < least(size, announced)) fail(talk, "a read gave less than FIONREAD had said");
  if (count < 0) return REFUSED;
  for (ssize_t i = 0; i < count; i++)
    if (bytes[i] != byte_at(talk->received + i)) fail(talk, "a wrong byte");
  talk->received += count;
  talk->has_seen_end = count == 0;
  talk->last_progress = now_us();
  if (count == 0 ? talk->received != talk->total : talk->received > talk->total) fail(talk, "the length is wrong");
  if (settings.is_server) {
    talk->requested = talk->received;
    if (below(talk, 4) == 0) think(talk);
  } else if (talk->received == talk->requested) {
    request_more(talk);
  }
  return MOVED;
}

bool is_over(const struct conversation *talk) {
  bool closes_first = talk->ending == (settings.is_server ? SERVER_CLOSES : CLIENT_CLOSES);
  return talk->sent == talk->total && talk->received == talk->total && (closes_first || talk->has_seen_end);
}

void finish(struct conversation *talk) {
  // The kernel's word, which holds once the peer has answered every byte.
  count_conversation(2 * talk->total, talk->received == talk->total && written_to_tcp(talk->fd) < talk->total);
  CHECK(close(talk->fd));
  talk->fd = -1;
}

void check_events(const struct conversation *talk, unsigned events) {
  if (events & POLLNVAL) fail(talk, "a wait calls an open descriptor invalid");
  if (events & POLLERR) fail(talk, "a wait reports an error");
  if (events & POLLHUP && !talk->has_shut_down) fail(talk, "a wait reports a hang-up");
}

void check_progress(const struct conversation *talk) {
  if (now_us() - talk->last_progress > STALL_SECONDS * 1000000L) fail(talk, "the conversation hangs");
}
