// The kernel's own count of a socket's bytes.
#pragma once
#include <err.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>

#include "raw.h"

// Sidelane hooks libc's getsockopt and syscall, so the question goes straight to the kernel.
static inline struct tcp_info kernel_tcp_info(int fd) {
  struct tcp_info info = {0};
  socklen_t size = sizeof info;
  long result = visible_call(SYS_getsockopt, fd, IPPROTO_TCP, TCP_INFO, (long)&info, (long)&size);
  if (result < 0) errx(1, "TCP_INFO of descriptor %d: %s", fd, strerror(-result));
  return info;
}

static inline uint64_t written_to_tcp(int fd) {
  struct tcp_info info = kernel_tcp_info(fd);
  return info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes;
}

// Both directions together.
static inline uint64_t carried_by_tcp(int fd) { return written_to_tcp(fd) + kernel_tcp_info(fd).tcpi_bytes_received; }
