// Makes connections, and brings them into known states.
#include <err.h>
#include <linux/sock_diag.h>
#include <netdb.h>

#include "suite.h"

static struct address local_address(void) {
  struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST};
  if (getaddrinfo(settings.address, NULL, &hints, &found)) errx(2, "bad address %s", settings.address);
  struct address address = {.size = found->ai_addrlen};
  memcpy(&address.storage, found->ai_addr, address.size);
  freeaddrinfo(found);
  return address;
}

int new_socket(int flags) { return MUST(socket(local_address().storage.ss_family, SOCK_STREAM | flags, 0)); }

int new_listener(struct address *bound) {
  int fd = new_socket(0);
  *bound = local_address();
  MUST(bind(fd, (struct sockaddr *)&bound->storage, bound->size));
  MUST(listen(fd, 16));
  MUST(getsockname(fd, (struct sockaddr *)&bound->storage, &bound->size));
  return fd;
}

int connect_to(int fd, const struct address *address) {
  return connect(fd, (const struct sockaddr *)&address->storage, address->size);
}

struct pair cold_pair(void) {
  struct address address;
  int listener = new_listener(&address), a = new_socket(0);
  MUST(connect_to(a, &address));
  int b = MUST(accept(listener, NULL, NULL));
  MUST(close(listener));
  return (struct pair){a, b};
}

struct pair warm_pair(void) {
  struct pair pair = cold_pair();
  warm_up(pair);
  return pair;
}

void put(int fd, const char *text) {
  if (MUST(write(fd, text, strlen(text))) != (long)strlen(text)) errx(1, "short write of \"%s\"", text);
}

void deliver(int from, int to, const char *text) {
  int before = unread(to);
  put(from, text);
  await_unread(to, before + strlen(text));
}

void show_exchange(struct pair pair) {
  deliver(pair.a, pair.b, "there");
  show_recv(pair.b, 64, 0);
  deliver(pair.b, pair.a, "back");
  show_recv(pair.a, 64, 0);
}

int unread(int fd) {
  int count;
  MUST(ioctl(fd, FIONREAD, &count));
  return count;
}

void await_unread(int fd, int count) {
  for (int ms = 0; unread(fd) < count; ms++) {
    if (ms == PATIENCE_MS) errx(1, "only %d of %d bytes arrived", unread(fd), count);
    usleep(1000);
  }
}

// poll also returns for a hang-up or an error that was not asked for, hence the loop.
void await_events(int fd, short events) {
  struct pollfd entry = {fd, events, 0};
  for (int ms = 0; ms < PATIENCE_MS && MUST(poll(&entry, 1, PATIENCE_MS)); ms++) {
    if (entry.revents & events) return;
    usleep(1000);
  }
  errx(1, "events %#x never came; there are %#x", events, entry.revents);
}

static size_t send_until_refused(int fd) {
  static const char block[16 * KIB];
  size_t total = 0;
  for (ssize_t count; (count = send(fd, block, sizeof block, MSG_DONTWAIT)) > 0;) total += count;
  if (errno != EAGAIN) err(1, "send");
  return total;
}

// Whether the kernel's socket holds some bytes, and would take more.
static bool is_partly_full(int fd) {
  uint32_t memory[SK_MEMINFO_VARS];
  MUST(getsockopt(fd, SOL_SOCKET, SO_MEMINFO, memory, &(socklen_t){sizeof memory}));
  return memory[SK_MEMINFO_WMEM_QUEUED] > 0 && memory[SK_MEMINFO_WMEM_QUEUED] < memory[SK_MEMINFO_SNDBUF];
}

// Late acknowledgements make room again, so the socket is full only after a pause in which it took nothing. A switch
// that is being tried refuses that last bit of room, so the kernel must agree.
size_t fill(int fd) {
  size_t total = 0;
  for (size_t count; (count = send_until_refused(fd)) > 0 || is_partly_full(fd); usleep(2 * BRIEF_MS * 1000))
    total += count;
  return total;
}

void drain(int fd, size_t count) {
  static char block[64 * KIB];
  while (count > 0) {
    long got = MUST(read(fd, block, count < sizeof block ? count : sizeof block));
    if (got == 0) errx(1, "the stream ends %zu bytes early", count);
    count -= got;
  }
}

void set_option(int fd, int level, int name, int value) { MUST(setsockopt(fd, level, name, &value, sizeof value)); }

int get_option(int fd, int level, int name) {
  int value;
  MUST(getsockopt(fd, level, name, &value, &(socklen_t){sizeof value}));
  return value;
}

void set_timeout(int fd, int name, int ms) {
  struct timeval timeout = {ms / 1000, ms % 1000 * 1000};
  MUST(setsockopt(fd, SOL_SOCKET, name, &timeout, sizeof timeout));
}

void reset(int fd, int peer) {
  struct linger abort = {.l_onoff = 1, .l_linger = 0};
  MUST(setsockopt(fd, SOL_SOCKET, SO_LINGER, &abort, sizeof abort));
  MUST(hang_up(fd));
  await_events(peer, POLLERR);
}

int epoll_set(int epoll, int operation, int fd, unsigned events, uint64_t data) {
  return epoll_ctl(epoll, operation, fd, &(struct epoll_event){events, {.u64 = data}});
}

int epoll_watching(int fd, unsigned events, uint64_t data) {
  int epoll = MUST(epoll_create1(0));
  MUST(epoll_set(epoll, EPOLL_CTL_ADD, fd, events, data));
  return epoll;
}

void make_pattern(unsigned char *bytes, size_t size, size_t offset) {
  for (size_t i = 0; i < size; i++) bytes[i] = (offset + i + 1) * UINT64_C(0x9e3779b97f4a7c15) >> 56;
}
