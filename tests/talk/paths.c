// Steps that protect or steer a connection, and that see what its packets look like.
#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/xfrm.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <sys/syscall.h>

#include "../programs/raw.h"
#include "talk.h"

enum { TCP_AO_ADD_KEY_ = 38, ROCE_PORT = 4791 };

static char *kind, *argument;

static struct tcp_md5sig md5_key(void) {
  struct tcp_md5sig key = {.tcpm_keylen = 6, .tcpm_key = "secret"};
  struct sockaddr_in *peer = (struct sockaddr_in *)&key.tcpm_addr;
  peer->sin_family = AF_INET;
  if (inet_pton(AF_INET, argument, &peer->sin_addr) != 1) errx(2, "bad address %s", argument);
  return key;
}

static void require_esp(int fd) {
  struct {
    struct xfrm_userpolicy_info policy;
    struct xfrm_user_tmpl template;
  } wanted = {{.sel.family = AF_INET},
              {.id.proto = IPPROTO_ESP, .family = AF_INET, .aalgos = ~0u, .ealgos = ~0u, .calgos = ~0u}};
  for (wanted.policy.dir = XFRM_POLICY_IN; wanted.policy.dir <= XFRM_POLICY_OUT; wanted.policy.dir++)
    CHECK(setsockopt(fd, IPPROTO_IP, IP_XFRM_POLICY, &wanted, sizeof wanted));
}

void apply_path_option(int fd) {
  int number = kind ? atoi(argument) : 0;
  struct sockaddr_in own = {.sin_family = AF_INET, .sin_port = htons(number)};
  if (!kind) return;
  if (!strcmp(kind, "md5")) {
    struct tcp_md5sig key = md5_key();
    CHECK(setsockopt(fd, IPPROTO_TCP, TCP_MD5SIG, &key, sizeof key));
  } else if (!strcmp(kind, "unseen-md5")) {
    struct tcp_md5sig key = md5_key();
    if (raw_call(SYS_setsockopt, fd, IPPROTO_TCP, TCP_MD5SIG, (long)&key, sizeof key)) errx(1, "the key is refused");
  } else if (!strcmp(kind, "ao")) {
    // Debian's kernels lack TCP-AO, so this shows only the wish for it.
    setsockopt(fd, IPPROTO_TCP, TCP_AO_ADD_KEY_, &number, sizeof number);
  } else if (!strcmp(kind, "esp")) {
    require_esp(fd);
  } else if (!strcmp(kind, "mark")) {
    CHECK(setsockopt(fd, SOL_SOCKET, SO_MARK, &number, sizeof number));
  } else if (!strcmp(kind, "tos")) {
    CHECK(setsockopt(fd, IPPROTO_IP, IP_TOS, &number, sizeof number));
  } else if (!strcmp(kind, "device")) {
    CHECK(setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, argument, strlen(argument)));
  } else if (!strcmp(kind, "port")) {
    CHECK(bind(fd, &own, sizeof own));
  } else {
    errx(2, "no option '%s'", kind);
  }
}

// KIND ARGUMENT: for the sockets made from here on. `apply_path_option` has the kinds.
STEP(with) {
  kind = next_word();
  argument = next_word();
}

// KIND ARGUMENT: the same for the current socket.
STEP(set) {
  step_with();
  apply_path_option(current.fd);
  kind = NULL;
}

// KIND ARGUMENT: a child does that and ends, and the parent goes on.
STEP(child_sets) {
  step_with();
  if (CHECK(fork()) == 0) apply_path_option(current.fd), exit(0);
  kind = NULL;
  if (child_status()) errx(1, "the child could not set the option");
}

// WORD: waits until the library has that in the connection's reason or detail.
STEP(await_reason) {
  enum { SOL_SIDELANE = 0x534c, SIDELANE_REPORT = 1 };
  char line[1024] = "";
  for (char *reason = next_word(); !strstr(line, reason); usleep(20000))
    CHECK(getsockopt(current.fd, SOL_SIDELANE, SIDELANE_REPORT, line, &(socklen_t){sizeof line - 1}));
}

// `post` gives the time to live that was left in an accepted connection's handshake.
STEP(handshake_ttl) {
  int family, left;
  CHECK(getsockopt(current.fd, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof family}));
  CHECK(getsockopt(current.fd, family == AF_INET ? IPPROTO_IP : IPPROTO_IPV6,
                   family == AF_INET ? IP_MULTICAST_TTL : IPV6_MULTICAST_HOPS, &left, &(socklen_t){sizeof left}));
  findings.count = left;
}

// VALUE: the time to live that the kernel has, as a raw call reads it.
STEP(kernel_ttl) {
  int wanted = next_number(), found;
  CHECK(raw_call(SYS_getsockopt, current.fd, IPPROTO_IP, IP_TTL, (long)&found, (long)&(socklen_t){sizeof found}));
  if (found != wanted) errx(1, "the kernel's time to live is %d", found);
}

// Nearly every byte of the pattern is 0x9e or 0x9f more than the one before.
static bool has_pattern(const unsigned char *frame, size_t size) {
  size_t run = 0;
  for (size_t i = 1; i < size && run < 32; i++) run = (unsigned char)(frame[i] - frame[i - 1] - 0x9e) <= 1 ? run + 1 : 0;
  return run == 32;
}

static bool is_roce(const unsigned char *frame) {
  const unsigned char *ip = frame + ETH_HLEN + (frame[12] << 8 == ETH_P_8021Q ? 4 : 0);
  bool is_v4 = ip[0] >> 4 == 4;
  const unsigned char *udp = ip + (is_v4 ? 20 : 40);
  return ip[is_v4 ? 9 : 6] == IPPROTO_UDP && (udp[2] << 8 | udp[3]) == ROCE_PORT;
}

// INTERFACE FILE: captures what leaves by the interface until the file exists. It prints "ready", and at the end how
// many frames there were, and how many of RoCE's and of all others showed the pattern.
STEP(wiretap) {
  static unsigned char frame[1 << 17];
  struct sockaddr_ll place = {AF_PACKET, htons(ETH_P_ALL), .sll_ifindex = if_nametoindex(next_word())};
  char *stop = next_word();
  int tap = CHECK(socket(AF_PACKET, SOCK_RAW, 0));
  CHECK(setsockopt(tap, SOL_SOCKET, SO_RCVBUFFORCE, &(int){64 << 20}, sizeof(int)));
  CHECK(bind(tap, (struct sockaddr *)&place, sizeof place));
  dprintf(STDOUT_FILENO, "ready\n");
  while (access(stop, F_OK)) usleep(50000);
  size_t frames = 0, shown[2] = {0};
  for (ssize_t size; (size = recvfrom(tap, frame, sizeof frame, MSG_DONTWAIT, (void *)&place, &(socklen_t){sizeof place})) > 0;) {
    if (place.sll_pkttype != PACKET_OUTGOING) continue;
    frames++;
    shown[is_roce(frame)] += has_pattern(frame, size);
  }
  struct tpacket_stats counts;
  CHECK(getsockopt(tap, SOL_PACKET, PACKET_STATISTICS, &counts, &(socklen_t){sizeof counts}));
  if (counts.tp_drops) errx(1, "the capture has missed %u frames", counts.tp_drops);
  printf("%zu %zu %zu\n", frames, shown[true], shown[false]);
}
