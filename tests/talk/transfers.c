// Steps that move bytes. Each byte is a function of its offset, so a reader notices a lost or foreign one.
#include <sys/epoll.h>

#include "talk.h"

enum { BLOCK = 64 * 1024 };

static int epoll_fd;

static ssize_t write_plainly(const void *bytes, size_t size) { return write(current.fd, bytes, size); }

static ssize_t read_plainly(void *bytes, size_t size) { return read(current.fd, bytes, size); }

ssize_t (*send_some)(const void *bytes, size_t size) = write_plainly;
ssize_t (*receive_some)(void *bytes, size_t size) = read_plainly;

// Never zero, so that dprintf can send it.
static unsigned char byte_at(size_t offset) { return (offset + 1) * UINT64_C(0x9e3779b97f4a7c15) >> 56 ?: 1; }

static unsigned char *next_bytes(size_t size) {
  unsigned char *bytes = malloc(size);
  for (size_t i = 0; i < size; i++) bytes[i] = byte_at(current.sent + i);
  return bytes;
}

static void verify(const unsigned char *bytes, size_t size) {
  for (size_t i = 0; i < size; i++, current.received++)
    if (bytes[i] != byte_at(current.received)) errx(1, "wrong byte at offset %zu", current.received);
}

void send_pattern(size_t size) {
  unsigned char *bytes = next_bytes(size);
  for (size_t done = 0; done < size;) done += CHECK(send_some(bytes + done, size - done));
  current.sent += size;
  free(bytes);
}

// Gives false if the stream ends first.
static bool receive_unless_ended(size_t size) {
  unsigned char *bytes = malloc(size);
  size_t done = 0;
  for (size_t count = 1; done < size && count > 0; done += count)
    count = CHECK(receive_some(bytes + done, size - done));
  verify(bytes, done);
  free(bytes);
  return done == size;
}

void receive_pattern(size_t size) {
  if (!receive_unless_ended(size)) errx(1, "the stream ends early, at offset %zu", current.received);
}

static void drain(void) {
  static unsigned char bytes[BLOCK];
  ssize_t count;
  while ((count = receive_some(bytes, sizeof bytes)) > 0) verify(bytes, count);
  findings.ending = count == 0 ? "eof" : strerrorname_np(errno);
}

// SIZE, in one call if the socket takes it.
STEP(send) { send_pattern(next_number()); }

// OFFSET: sends the stream up to there.
STEP(send_up_to) { send_pattern(next_number() - current.sent); }

// SIZE
STEP(recv) { receive_pattern(next_number()); }

// SIZE: sends as much of it as the socket takes without blocking.
STEP(offer) {
  size_t size = next_number(), done = 0;
  unsigned char *bytes = next_bytes(size);
  for (ssize_t count; done < size; done += CHECK(count))
    if ((count = send(current.fd, bytes + done, size - done, MSG_DONTWAIT)) < 0 && errno == EAGAIN) break;
  current.sent += done;
  free(bytes);
}

// MILLISECONDS SIZE: makes one call, with that for its SO_SNDTIMEO.
STEP(send_once) {
  size_t milliseconds = next_number(), size = next_number();
  struct timeval limit = {milliseconds / 1000, milliseconds % 1000 * 1000};
  CHECK(setsockopt(current.fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit));
  unsigned char *bytes = next_bytes(size);
  current.sent += CHECK(send_some(bytes, size));
  free(bytes);
}

// Expects the end of the stream.
STEP(eof) {
  unsigned char byte;
  if (CHECK(receive_some(&byte, 1))) errx(1, "the stream goes on after offset %zu", current.received);
}

// Reads up to the end or an error, and keeps which it was for `post`.
STEP(drain) { drain(); }

// Sends up to an error, and keeps it for `post`.
STEP(flood) {
  for (ssize_t count = 0; count >= 0;) {
    current.sent += count;
    unsigned char *bytes = next_bytes(BLOCK);
    if ((count = send(current.fd, bytes, BLOCK, MSG_NOSIGNAL)) < 0) findings.ending = strerrorname_np(errno);
    free(bytes);
  }
}

// SIZE FILE: both ends send and then receive SIZE, again and again, until either finds its FILE.
STEP(duplex) {
  size_t size = next_number();
  char *stop = next_word();
  // A guest has one core, and the test needs some of it. Most pauses come with bytes unread, but a switch needs one that
  // comes with none.
  for (size_t round = 1; access(stop, F_OK); round++) {
    send_pattern(size);
    if (round % 4) usleep(10000);
    if (!receive_unless_ended(size)) break;
    if (round % 4 == 0) usleep(10000);
  }
  CHECK(shutdown(current.fd, SHUT_WR));
  drain();
}

static bool awaited_edge(ssize_t result) {
  return result < 0 && errno == EAGAIN && CHECK(epoll_wait(epoll_fd, &(struct epoll_event){0}, 1, -1));
}

static ssize_t send_by_epoll(const void *bytes, size_t size) {
  ssize_t count;
  while (awaited_edge(count = send(current.fd, bytes, size, MSG_DONTWAIT))) continue;
  return count;
}

static ssize_t receive_by_epoll(void *bytes, size_t size) {
  ssize_t count;
  while (awaited_edge(count = recv(current.fd, bytes, size, MSG_DONTWAIT))) continue;
  return count;
}

// From here on, waits by edge-triggered epoll.
STEP(epoll) {
  epoll_fd = CHECK(epoll_create1(0));
  CHECK(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, current.fd, &(struct epoll_event){.events = EPOLLIN | EPOLLOUT | EPOLLET}));
  send_some = send_by_epoll;
  receive_some = receive_by_epoll;
}
