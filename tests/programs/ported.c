// A ttcp-style program, written for TCP and ported to SDP by the five lines below its includes.
//   ported -r|-t [-6] [-l SIZE] [-n COUNT] [-z THRESHOLD]... ADDRESS PORT
#include <arpa/inet.h>
#include <err.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <sdp_sock.h>
#undef AF_INET
#undef AF_INET6
#define AF_INET AF_INET_SDP
#define AF_INET6 AF_INET6_SDP

#define CHECK(call) ({ __auto_type result_ = (call); if (result_ < 0) err(1, "%s", #call); result_; })

union address {
  struct sockaddr any;
  struct sockaddr_in v4;
  struct sockaddr_in6 v6;
};

static bool ipv6;
static size_t size = 8192, count = 1;

static int family(void) { return ipv6 ? AF_INET6 : AF_INET; }

static void *host_of(union address *address) { return ipv6 ? (void *)&address->v6.sin6_addr : &address->v4.sin_addr; }

static int accept_one(const char *host, const char *port) {
  union address address = {.v6 = {.sin6_family = family(), .sin6_port = htons(atoi(port))}};
  socklen_t length = ipv6 ? sizeof address.v6 : sizeof address.v4;
  if (inet_pton(family(), host, host_of(&address)) != 1) err(1, "inet_pton");
  int listener = CHECK(socket(family(), SOCK_STREAM, 0));
  CHECK(bind(listener, &address.any, length));
  CHECK(listen(listener, 1));
  int fd = CHECK(accept(listener, NULL, NULL));

  char text[INET6_ADDRSTRLEN];
  CHECK(getsockname(fd, &address.any, &length));
  if (!inet_ntop(family(), host_of(&address), text, sizeof text)) err(1, "inet_ntop");
  printf("local %s\n", text);
  return fd;
}

static int connect_to(const char *host, const char *port) {
  struct addrinfo *found, hints = {.ai_family = family(), .ai_socktype = SOCK_STREAM};
  int failure = getaddrinfo(host, port, &hints, &found);
  if (failure) errx(1, "getaddrinfo: %s", gai_strerror(failure));
  int fd = CHECK(socket(found->ai_family, found->ai_socktype, found->ai_protocol));
  CHECK(connect(fd, found->ai_addr, found->ai_addrlen));
  freeaddrinfo(found);
  return fd;
}

static void show_threshold(int fd) {
  int threshold;
  CHECK(getsockopt(fd, SOL_TCP, SDP_ZCOPY_THRESH, &threshold, &(socklen_t){sizeof threshold}));
  printf("threshold %d\n", threshold);
}

// The receiver's byte shows that the lane is up, so that the threshold alone decides how the payload goes.
static void transmit(int fd, unsigned char *buffer) {
  if (CHECK(read(fd, buffer, 1)) != 1) errx(1, "the receiver is gone");
  for (size_t number = 0; number < count; number++) {
    memset(buffer, number, size);
    if ((size_t)CHECK(write(fd, buffer, size)) != size) errx(1, "short write");
  }
}

static void receive(int fd, unsigned char *buffer) {
  size_t total = 0;
  CHECK(write(fd, "!", 1));
  for (size_t got; (got = CHECK(read(fd, buffer, size))) > 0; total += got)
    for (size_t i = 0; i < got; i++)
      if (buffer[i] != (total + i) / size % 256) errx(1, "wrong byte at offset %zu", total + i);
  printf("received %zu\n", total);
}

int main(int argc, char **argv) {
  bool transmits = false;
  int thresholds[argc], threshold_count = 0;
  for (int option; (option = getopt(argc, argv, "rt6l:n:z:")) != -1;) {
    switch (option) {
      case 'r': transmits = false; break;
      case 't': transmits = true; break;
      case '6': ipv6 = true; break;
      case 'l': size = atol(optarg); break;
      case 'n': count = atol(optarg); break;
      case 'z': thresholds[threshold_count++] = atoi(optarg); break;
      default: return 2;
    }
  }
  if (argc - optind != 2) errx(2, "give an address and a port");
  int fd = (transmits ? connect_to : accept_one)(argv[optind], argv[optind + 1]);
  if (threshold_count > 0) show_threshold(fd);
  for (int i = 0; i < threshold_count; i++) {
    CHECK(setsockopt(fd, SOL_TCP, SDP_ZCOPY_THRESH, &thresholds[i], sizeof(int)));
    show_threshold(fd);
  }
  (transmits ? transmit : receive)(fd, malloc(size));
  CHECK(close(fd));
}
