// Steps for many connections at once.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "talk.h"

// An exchange goes in pieces that any socket buffers, so that a blocking echo cannot deadlock.
enum { PIECE = 16 * 1024, PROBE_SECONDS = 10 };

static struct stream *crowd;
static size_t crowd_size;

static void watch(int epoll, int fd) {
  CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}));
}

// Gives false at the end of the stream.
static bool echo(int fd) {
  static char bytes[PIECE];
  ssize_t count = read(fd, bytes, sizeof bytes);
  if (CHECK(count) == 0) CHECK(close(fd));
  for (ssize_t done = 0; done < count;) done += CHECK(write(fd, bytes + done, count - done));
  return count != 0;
}

// Echoes to the end of the stream, and closes.
STEP(echo) {
  while (echo(current.fd)) continue;
}

// Echoes on every connection that comes, for ever.
STEP(serve) {
  int epoll = CHECK(epoll_create1(0));
  CHECK(setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
  watch(epoll, listener);
  for (struct epoll_event events[64];;) {
    for (int i = 0, count = CHECK(epoll_wait(epoll, events, COUNT(events), -1)); i < count; i++) {
      if (events[i].data.fd == listener)
        watch(epoll, CHECK(accept(listener, NULL, NULL)));
      else
        echo(events[i].data.fd);
    }
  }
}

static void exchange_by(struct stream *stream, size_t size, size_t most) {
  struct stream outer = current;
  current = *stream;
  for (size_t piece; (piece = size < most ? size : most) > 0; size -= piece) {
    send_pattern(piece);
    receive_pattern(piece);
  }
  *stream = current;
  current = outer;
}

static void exchange(struct stream *stream, size_t size) { exchange_by(stream, size, PIECE); }

// ADDRESS PORT COUNT SIZE: opens COUNT connections, or as many as there are descriptors, and has SIZE echoed on each.
STEP(crowd) {
  struct addrinfo *address = next_address();
  size_t count = next_number(), size = next_number();
  crowd = calloc(count, sizeof *crowd);
  for (crowd_size = 0; crowd_size < count && (crowd[crowd_size].fd = dial(address)) >= 0; crowd_size++)
    exchange(&crowd[crowd_size], size);
  findings.count = crowd_size;
}

// SIZE: has it echoed on each of the crowd's connections.
STEP(crowd_echo) {
  size_t size = next_number();
  for (size_t i = 0; i < crowd_size; i++) exchange(&crowd[i], size);
}

// SIZE: as `crowd-echo`, in writes of up to 64 KiB. Those run round the whole of a ring.
STEP(crowd_push) {
  size_t size = next_number();
  for (size_t i = 0; i < crowd_size; i++) exchange_by(&crowd[i], size, 4 * PIECE);
}

// COUNT SIZE: accepts COUNT connections, and echoes SIZE on each.
STEP(gather) {
  size_t count = next_number(), size = next_number();
  crowd = calloc(count, sizeof *crowd);
  for (crowd_size = 0; crowd_size < count; crowd[crowd_size++] = current) {
    current = (struct stream){.fd = CHECK(accept(listener, NULL, NULL))};
    receive_pattern(size);
    send_pattern(size);
  }
}

static void on_each(void (*transfer)(size_t)) {
  size_t size = next_number();
  for (size_t i = 0; i < crowd_size; crowd[i++] = current) {
    current = crowd[i];
    for (size_t done = 0; done < size; done += PIECE) transfer(PIECE);
  }
}

// SIZE: sends it on each of the crowd's connections.
STEP(crowd_send) { on_each(send_pattern); }

// SIZE
STEP(crowd_recv) { on_each(receive_pattern); }

// MILLISECONDS: asks epoll again and again which of the crowd are writable. No answer may name one twice.
STEP(crowd_watch) {
  int epoll = CHECK(epoll_create1(0)), timer = CHECK(timerfd_create(CLOCK_MONOTONIC, 0));
  size_t milliseconds = next_number(), room = 2 * crowd_size, *last_answer = calloc(crowd_size, sizeof *last_answer);
  struct epoll_event *events = calloc(room, sizeof *events);
  struct itimerspec limit = {.it_value = {milliseconds / 1000, milliseconds % 1000 * 1000000}};
  CHECK(timerfd_settime(timer, 0, &limit, NULL));
  for (size_t i = 0; i < crowd_size; i++)
    CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, crowd[i].fd, &(struct epoll_event){EPOLLOUT, {.u64 = i}}));
  for (size_t answer = 1; !CHECK(poll(&(struct pollfd){timer, POLLIN, 0}, 1, 0)); answer++) {
    for (int i = 0, count = CHECK(epoll_wait(epoll, events, room, 0)); i < count; i++) {
      size_t member = events[i].data.u64;
      if (last_answer[member] == answer) errx(1, "one epoll_wait names connection %zu twice", member);
      last_answer[member] = answer;
    }
  }
}

STEP(crowd_close) {
  while (crowd_size > 0) CHECK(close(crowd[--crowd_size].fd));
}

// ADDRESS PORT COUNT EVERY: makes COUNT connections in turn. One in EVERY stays until it is on a lane.
STEP(churn) {
  struct addrinfo *address = next_address();
  size_t count = next_number(), every = next_number();
  bool on_lanes = true;
  for (size_t i = 0; i < count; i++) {
    struct stream stream = {.fd = CHECK(dial(address))};
    if (i % every == 0) on_lanes = on_lanes && reaches_lane(stream.fd, PROBE_SECONDS);
    exchange(&stream, 100);
    CHECK(close(stream.fd));
  }
  record_probe(on_lanes);
}

static int held[1024];
static size_t held_count;

// COUNT: opens so many files, until `free-files`.
STEP(hold_files) {
  for (size_t count = next_number(); held_count < count && held_count < COUNT(held);)
    held[held_count++] = CHECK(open("/dev/null", O_RDONLY));
}

STEP(free_files) {
  while (held_count > 0) CHECK(close(held[--held_count]));
}

// Counts how many more files the program can open, for `post`.
STEP(files) {
  int *opened = calloc(getdtablesize(), sizeof *opened);
  size_t count = 0;
  while ((opened[count] = open("/dev/null", O_RDONLY)) >= 0) count++;
  if (errno != EMFILE) err(1, "open");
  findings.count = count;
  while (count > 0) CHECK(close(opened[--count]));
  free(opened);
}
