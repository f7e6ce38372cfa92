// The steps that move bytes. Each byte is a function of its conversation, its direction and its offset.
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

#include "../programs/tcp_info.h"
#include "stress.h"

// An empty pipe takes this much, even for a user who has too many.
enum { PIPE_ROOM = 8192 };

// A socket, a way to use it, and the descriptors that this way needs.
struct channel {
  int fd;
  enum call call;
  int epoll, pipe[2];
};

static unsigned char bytes[LARGEST_PIECE];

static uint64_t salt(enum end sender) { return (2 * board->plan.recipe.number + sender + 1) << 32; }

static unsigned char byte_at(uint64_t salted_offset) { return salted_offset * UINT64_C(0x9e3779b97f4a7c15) >> 56; }

static struct channel open_channel(int fd, enum call call) {
  struct channel channel = {.fd = fd, .call = call};
  if (call == BY_SPLICE) CHECK(pipe(channel.pipe));
  if (call == BY_EPOLL) {
    channel.epoll = CHECK(epoll_create1(0));
    CHECK(epoll_ctl(channel.epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN | EPOLLOUT | EPOLLET}));
  }
  return channel;
}

static void close_channel(const struct channel *channel) {
  if (channel->call == BY_SPLICE) CHECK(close(channel->pipe[0]) | close(channel->pipe[1]));
  if (channel->call == BY_EPOLL) CHECK(close(channel->epoll));
}

static void await_events(const struct channel *channel, short events) {
  CHECK(poll(&(struct pollfd){channel->fd, events, 0}, 1, -1));
}

// A stop interrupts epoll_wait.
static bool awaited_edge(const struct channel *channel, ssize_t result) {
  if (result >= 0 || errno != EAGAIN) return false;
  return CHECK(TEMP_FAILURE_RETRY(epoll_wait(channel->epoll, &(struct epoll_event){0}, 1, -1)));
}

static ssize_t send_by_splice(const struct channel *channel, size_t size) {
  ssize_t count = CHECK(write(channel->pipe[1], bytes, least(size, PIPE_ROOM)));
  for (ssize_t left = count, moved; left > 0; left -= moved)
    if ((moved = splice(channel->pipe[0], NULL, channel->fd, NULL, left, 0)) <= 0) return moved;
  return count;
}

// The file is new each time, since the kernel sends from its pages long after the call.
static ssize_t send_by_sendfile(const struct channel *channel, size_t size) {
  int file = CHECK(memfd_create("piece", 0));
  CHECK(pwrite(file, bytes, size, 0));
  ssize_t count = sendfile(channel->fd, file, NULL, size);
  if (count >= 0) CHECK(close(file));
  return count;
}

static ssize_t send_once(const struct channel *channel, size_t size) {
  ssize_t count;
  switch (channel->call) {
    case BY_VECTOR: return writev(channel->fd, (struct iovec[]){{bytes, size / 2}, {bytes + size / 2, size - size / 2}}, 2);
    case BY_POLL:
      while ((count = send(channel->fd, bytes, size, MSG_DONTWAIT)) < 0 && errno == EAGAIN) await_events(channel, POLLOUT);
      return count;
    case BY_EPOLL:
      while (awaited_edge(channel, count = send(channel->fd, bytes, size, MSG_DONTWAIT))) continue;
      return count;
    case BY_SPLICE: return send_by_splice(channel, size);
    case BY_SENDFILE: return send_by_sendfile(channel, size);
    default: return write(channel->fd, bytes, size);
  }
}

// EAGAIN after poll fails the conversation, since no other holder reads meanwhile.
static ssize_t receive_once(const struct channel *channel, size_t size) {
  ssize_t count;
  switch (channel->call) {
    case BY_VECTOR: return readv(channel->fd, (struct iovec[]){{bytes, size / 2}, {bytes + size / 2, size - size / 2}}, 2);
    case BY_POLL: await_events(channel, POLLIN); return recv(channel->fd, bytes, size, MSG_DONTWAIT);
    case BY_EPOLL:
      while (awaited_edge(channel, count = recv(channel->fd, bytes, size, MSG_DONTWAIT))) continue;
      return count;
    case BY_SPLICE:
      count = splice(channel->fd, NULL, channel->pipe[1], NULL, size, 0);
      return count > 0 ? read(channel->pipe[0], bytes, count) : count;
    case BY_PEEK:
      count = recv(channel->fd, bytes, size, MSG_PEEK);
      return count > 0 ? recv(channel->fd, bytes, count, MSG_WAITALL) : count;
    default: return read(channel->fd, bytes, size);
  }
}

static void send_pattern(const struct channel *channel, size_t size) {
  for (ssize_t count; size > 0; size -= count) {
    uint64_t start = salt(board->end) + board->standing.sent;
    for (size_t i = 0; i < size; i++) bytes[i] = byte_at(start + i);
    if ((count = send_once(channel, size)) < 0) fail_call("send");
    if (count == 0) fail("a send took nothing");
    board->standing.sent += count;
  }
}

static void receive_pattern(const struct channel *channel, size_t size) {
  for (ssize_t count; size > 0; size -= count) {
    size_t offset = board->standing.received;
    uint64_t start = salt(other(board->end)) + offset;
    if ((count = receive_once(channel, size)) < 0) fail_call("receive");
    if (count == 0) fail("lost bytes: a clean end at offset %zu", offset);
    for (ssize_t i = 0; i < count; i++)
      if (bytes[i] != byte_at(start + i))
        fail("a wrong byte at offset %zu, in a read of %zd from %zu", offset + i, count, offset);
    board->standing.received += count;
  }
}

void transfer(int fd, const struct step *step) {
  struct channel channel = open_channel(fd, step->call);
  for (size_t left = step->size, piece; (piece = least(left, step->piece)) > 0; left -= piece) {
    pause_for(step->pause_us);
    if (step->action == RECEIVE || step->action == ANSWER) receive_pattern(&channel, piece);
    // The kernel's word. It is taken here, where the peer still waits for an answer.
    if (step->action == ANSWER && piece == left)
      board->standing.has_left_tcp |= kernel_tcp_info(fd).tcpi_bytes_received < board->standing.received;
    if (step->action != RECEIVE) send_pattern(&channel, piece);
    if (step->action == ASK) receive_pattern(&channel, piece);
  }
  close_channel(&channel);
}

void read_end(int fd, enum call call) {
  struct channel channel = open_channel(fd, call);
  ssize_t count = receive_once(&channel, PIPE_ROOM);
  if (count < 0) fail_call("receive");
  if (count > 0) fail("%zd foreign bytes in place of the end", count);
  close_channel(&channel);
}

static void *wait_in_vain(void *channel) {
  ssize_t count = receive_once(channel, PIPE_ROOM);
  if (count < 0) fail_call("receive");
  fail("a read gave %zd while the peer was silent", count);
}

// glibc may cancel a call that has already moved bytes, so only one that cannot is a fair test.
void cancel_a_wait(int fd, const struct step *step) {
  struct channel channel = open_channel(fd, step->call);
  pthread_t waiter;
  if ((errno = pthread_create(&waiter, NULL, wait_in_vain, &channel))) fail("pthread_create: %m");
  pause_for(step->pause_us);
  pthread_cancel(waiter);
  pthread_join(waiter, NULL);
  close_channel(&channel);
}
