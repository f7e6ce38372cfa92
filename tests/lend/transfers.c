// Steps that move bytes through the buffer.
#include <poll.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/uio.h>
#include <time.h>

#include "lend.h"

enum { SOL_SIDELANE = 0x534c, SIDELANE_REPORT = 1, TRY_SECONDS = 20 };

static size_t largest_read = SIZE_MAX;

static void put(size_t size) {
  for (size_t turn; (turn = least(size, buffer.size)); size -= turn, current.sent += turn) {
    const char *bytes = load_buffer(turn);
    for (size_t done = 0; done < turn;) done += CHECK(send_some(bytes + done, turn - done));
  }
}

// Stops early at the end of the stream.
static void get(char *bytes, size_t room, size_t size) {
  for (size_t count = 1, at = 0; size && count; size -= count, at = (at + count) % room) {
    count = CHECK(receive_some(bytes + at, least(least(size, room - at), largest_read)));
    accept_bytes(bytes + at, count);
  }
}

static void get_all(char *bytes, size_t room, size_t size) {
  size_t end = current.received + size;
  get(bytes, room, size);
  if (current.received != end) errx(1, "the stream ends early, at offset %zu", current.received);
}

// SIZE
STEP(put) { put(next_number()); }

// FILE: sends until it exists.
STEP(put_until) {
  for (char *path = next_word(); access(path, F_OK);) put(buffer.size);
}

// One call for the whole buffer, which must be cut short. Keeps the error of one that sent nothing for `post`.
STEP(put_part) {
  ssize_t count = send(current.fd, load_buffer(buffer.size), buffer.size, MSG_NOSIGNAL);
  EXPECT(count < (ssize_t)buffer.size);
  if (count < 0) findings.ending = strerrorname_np(errno);
  else current.sent += count;
}

// SIZE
STEP(get) { get_all(buffer.bytes, buffer.size, next_number()); }

STEP(get_rest) { get(buffer.bytes, buffer.size, SIZE_MAX); }

// The buffer still holds the bytes that came last.
STEP(unchanged) {
  current.received -= buffer.size;
  accept_bytes(buffer.bytes, buffer.size);
}

static void *put_buffer(void *unused) {
  put(buffer.size);
  return unused;
}

// Sends the buffer from another thread, while this one receives as much.
STEP(exchange) {
  pthread_t sender = start_thread(put_buffer);
  get_all(map_pages(NULL, 1024 * KIB), 1024 * KIB, buffer.size);
  pthread_join(sender, NULL);
}

struct account {
  size_t zcopy, hits, misses;
};

static size_t number_after(const char *line, const char *section, const char *key) {
  EXPECT((line = strstr(line, section)) && (line = strstr(line, key)));
  return strtoul(line + strlen(key), NULL, 10);
}

static struct account account(const char *direction) {
  char line[1024] = "";
  CHECK(getsockopt(current.fd, SOL_SIDELANE, SIDELANE_REPORT, line, &(socklen_t){sizeof line - 1}));
  return (struct account){number_after(line, direction, "zcopy\":"), number_after(line, "\"cache\"", "hits\":"),
                          number_after(line, "\"cache\"", "misses\":")};
}

static bool peer_agrees(bool ours) {
  bool theirs;
  EXPECT(write(current.fd, &ours, 1) == 1);
  CHECK(poll(&(struct pollfd){current.fd, POLLIN, 0}, 1, -1));
  EXPECT(read(current.fd, &theirs, 1) == 1);
  return ours && theirs;
}

// A late peer turns any one transfer into a copy, so both ends repeat it until each has seen what it wants.
static void repeat_until_lent(bool is_sender) {
  const char *wanted = next_word(), *direction = is_sender ? "\"sent\"" : "\"received\"";
  for (time_t deadline = time(NULL) + TRY_SECONDS; time(NULL) < deadline;) {
    struct account before = account(direction);
    is_sender ? put(buffer.size) : get_all(buffer.bytes, buffer.size, buffer.size);
    struct account after = account(direction);
    bool is_hit = after.hits > before.hits && after.misses == before.misses;
    if (peer_agrees(after.zcopy - before.zcopy > buffer.size / 2 && (is_hit || strcmp(wanted, "cached")))) return;
  }
  errx(1, "no transfer was %s", wanted);
}

// `zcopy` or `cached`: moves the buffer until most of it has gone that way. One end gives, and the other takes.
STEP(give) { repeat_until_lent(true); }

STEP(take) { repeat_until_lent(false); }

// SIZE: the most that one read asks for.
STEP(pieces) { largest_read = next_number(); }

static bool awaited(ssize_t result, short events) {
  return result < 0 && errno == EAGAIN && CHECK(poll(&(struct pollfd){current.fd, events, 0}, 1, -1));
}

static ssize_t send_by_poll(const void *bytes, size_t size) {
  ssize_t count;
  while (awaited(count = write(current.fd, bytes, size), POLLOUT)) continue;
  return count;
}

static ssize_t receive_by_poll(void *bytes, size_t size) {
  ssize_t count;
  while (awaited(count = read(current.fd, bytes, size), POLLIN)) continue;
  return count;
}

STEP(nonblocking) {
  CHECK(fcntl(current.fd, F_SETFL, O_NONBLOCK));
  send_some = send_by_poll;
  receive_some = receive_by_poll;
}

static ssize_t receive_after_poll(void *bytes, size_t size) {
  CHECK(poll(&(struct pollfd){current.fd, POLLIN, 0}, 1, -1));
  return recv(current.fd, bytes, size, MSG_DONTWAIT);
}

// Takes EAGAIN after poll for an error, as wrk does.
STEP(trust_poll) { receive_some = receive_after_poll; }

static ssize_t receive_what_is_announced(void *bytes, size_t size) {
  int announced;
  CHECK(poll(&(struct pollfd){current.fd, POLLIN, 0}, 1, -1));
  CHECK(ioctl(current.fd, FIONREAD, &announced));
  ssize_t count = recv(current.fd, bytes, size, MSG_DONTWAIT);
  EXPECT(announced > 0 && count >= (ssize_t)least(size, announced));
  return count;
}

// Needs FIONREAD to be above zero after poll, and a read to give that much.
STEP(trust_fionread) { receive_some = receive_what_is_announced; }

// Large parts between small and empty ones, none of them aligned.
static ssize_t in_parts(ssize_t (*call)(int, const struct iovec *, int), char *bytes, size_t size) {
  size_t lengths[] = {13, size / 2, 0, 101, size};
  struct iovec parts[COUNT(lengths)];
  for (size_t i = 0, at = 0; i < COUNT(parts); at += parts[i++].iov_len)
    parts[i] = (struct iovec){bytes + at, least(lengths[i], size - at)};
  return call(current.fd, parts, COUNT(parts));
}

static ssize_t send_in_parts(const void *bytes, size_t size) { return in_parts(writev, (char *)bytes, size); }

static ssize_t receive_in_parts(void *bytes, size_t size) { return in_parts(readv, bytes, size); }

STEP(vectored) {
  send_some = send_in_parts;
  receive_some = receive_in_parts;
}

static ssize_t send_from_file(const void *bytes, size_t size) {
  return sendfile(current.fd, buffer.file, &(off_t){(const char *)bytes - buffer.bytes}, size);
}

// The buffer must be a mapped file.
STEP(by_sendfile) { send_some = send_from_file; }

// MILLISECONDS
STEP(send_timeout) {
  size_t milliseconds = next_number();
  struct timeval limit = {milliseconds / 1000, milliseconds % 1000 * 1000};
  CHECK(setsockopt(current.fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit));
}

static void hand_back(void) { EXPECT(fdopen(current.fd, "r+")); }

STEP(hand_back) { hand_back(); }

// One byte outside the pattern, which tells the peer that this end has come so far.
STEP(cue) { EXPECT(write(current.fd, "!", 1) == 1); }

static void await_cue(void) { EXPECT(read(current.fd, &(char){0}, 1) == 1); }

STEP(await_cue) { await_cue(); }

static pthread_t main_thread;

static void ignore(int number) { (void)number; }

static void *signal_on_cue(void *unused) {
  await_cue();
  pthread_kill(main_thread, SIGUSR1);
  return unused;
}

static void *hand_back_on_cue(void *unused) {
  await_cue();
  hand_back();
  return unused;
}

// Each of these acts from another thread, while the script goes on.

STEP(signal_on_cue) {
  main_thread = pthread_self();
  CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL));
  start_thread(signal_on_cue);
}

STEP(hand_back_on_cue) { start_thread(hand_back_on_cue); }

// SIZE
STEP(recv_zeroes) {
  for (size_t left = next_number(); left > 0; left--) {
    char byte;
    EXPECT(read(current.fd, &byte, 1) == 1 && byte == 0);
  }
}
