// Steps that make and end connections. All other steps work on the one that was made last.
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/syscall.h>

#include "../programs/raw.h"
#include "talk.h"

struct stream current = {.fd = -1}, previous;
int listener = -1;
static int buffer_size, type_of_service, deferral, time_to_live;

struct addrinfo *next_address(void) {
  struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
  char *host = next_word(), *port = next_word();
  if (getaddrinfo(host, port, &hints, &found)) errx(2, "bad address %s %s", host, port);
  return found;
}

static void set_unless_zero(int fd, int level, int name, int value) {
  if (value) CHECK(setsockopt(fd, level, name, &value, sizeof value));
}

static int new_socket(const struct addrinfo *address) {
  int fd = socket(address->ai_family, SOCK_STREAM, 0);
  if (fd < 0 && errno == EMFILE) return -1;
  set_unless_zero(CHECK(fd), SOL_SOCKET, SO_SNDBUF, buffer_size);
  set_unless_zero(fd, SOL_SOCKET, SO_RCVBUF, buffer_size);
  set_unless_zero(fd, IPPROTO_IP, IP_TOS, type_of_service);
  set_unless_zero(fd, IPPROTO_IP, IP_TTL, time_to_live);
  set_unless_zero(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, deferral);
  apply_path_option(fd);
  return fd;
}

int dial(const struct addrinfo *address) {
  int fd = new_socket(address);
  if (fd >= 0) CHECK(connect(fd, address->ai_addr, address->ai_addrlen));
  return fd;
}

static void use(int fd) {
  previous = current;
  current = (struct stream){.fd = fd};
}

// SIZE: SO_SNDBUF and SO_RCVBUF of the sockets made from here on.
STEP(buffers) { buffer_size = next_number(); }

// VALUE: IP_TOS of the sockets made from here on.
STEP(tos) { type_of_service = next_number(); }

// VALUE: IP_TTL of the sockets made from here on.
STEP(ttl) { time_to_live = next_number(); }

// VALUE: the time to live that the program reads, for IPv4 and where the socket has one for IPv6.
STEP(has_ttl) {
  int wanted = next_number(), v4, v6 = wanted;
  CHECK(getsockopt(current.fd, IPPROTO_IP, IP_TTL, &v4, &(socklen_t){sizeof v4}));
  getsockopt(current.fd, IPPROTO_IPV6, IPV6_UNICAST_HOPS, &v6, &(socklen_t){sizeof v6});
  if (v4 != wanted || v6 != wanted) errx(1, "the time to live reads %d and %d", v4, v6);
}

// ADDRESS PORT
STEP(listen) {
  struct addrinfo *address = next_address();
  listener = CHECK(new_socket(address));
  CHECK(bind(listener, address->ai_addr, address->ai_addrlen));
  CHECK(listen(listener, SOMAXCONN));
}

// SECONDS: TCP_DEFER_ACCEPT of the listener, or of the sockets made from here on if there is none yet.
STEP(defer) {
  int seconds = next_number();
  if (listener < 0) deferral = seconds;
  else CHECK(setsockopt(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, sizeof seconds));
}

// PROGRAM KERNEL: the listener's TCP_DEFER_ACCEPT as the program reads it, and as the kernel has it.
STEP(deferred) {
  int read, real, to_read = next_number(), to_have = next_number();
  socklen_t size = sizeof read;
  CHECK(getsockopt(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, &read, &size));
  CHECK(raw_call(SYS_getsockopt, listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, (long)&real, (long)&size));
  if (read != to_read || real != to_have) errx(1, "TCP_DEFER_ACCEPT reads %d, and the kernel has %d", read, real);
}

STEP(accept) { use(CHECK(accept(listener, NULL, NULL))); }

// ADDRESS PORT
STEP(connect) { use(CHECK(dial(next_address()))); }

// Goes back to the connection before this one.
STEP(swap) {
  struct stream other = previous;
  previous = current;
  current = other;
}

STEP(cloexec) { CHECK(fcntl(current.fd, F_SETFD, FD_CLOEXEC)); }

// Every descriptor above the socket's.
STEP(cloexec_others) { CHECK(close_range(current.fd + 1, ~0U, CLOSE_RANGE_CLOEXEC)); }

// Ends the outgoing stream.
STEP(shutdown) { CHECK(shutdown(current.fd, SHUT_WR)); }

STEP(shutdown_both) { CHECK(shutdown(current.fd, SHUT_RDWR)); }

// Waits until the socket has an error.
STEP(failed) {
  struct pollfd entry = {current.fd, 0, 0};
  CHECK(poll(&entry, 1, -1));
  if (!(entry.revents & POLLERR)) errx(1, "the socket has hung up with no error");
}

STEP(close) { CHECK(close(current.fd)); }

STEP(close_copy) { CHECK(close(CHECK(dup(current.fd)))); }

// NUMBER: the socket goes on under that number alone.
STEP(renumber) {
  int number = CHECK(dup2(current.fd, next_number()));
  CHECK(close(current.fd));
  current.fd = number;
}
