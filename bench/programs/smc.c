// A preload that gives a program the kernel's SMC sockets in place of TCP ones.
#include <netinet/in.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SMC_OVER_IPV4, SMC_OVER_IPV6 };

int socket(int family, int type, int protocol) {
  bool is_ip = family == AF_INET || family == AF_INET6;
  bool is_stream = (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_STREAM;
  if (is_ip && is_stream && (protocol == 0 || protocol == IPPROTO_TCP))
    return syscall(SYS_socket, AF_SMC, type, family == AF_INET ? SMC_OVER_IPV4 : SMC_OVER_IPV6);
  return syscall(SYS_socket, family, type, protocol);
}
