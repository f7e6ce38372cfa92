// The kernel's own count of a socket's bytes.
#pragma once
#include <err.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>

// Sidelane hooks libc's getsockopt and syscall, so the question goes straight to the kernel.
static inline struct tcp_info kernel_tcp_info(int fd) {
  struct tcp_info info = {0};
  socklen_t size = sizeof info;
#ifdef __aarch64__
  register long result __asm__("x0") = fd, x1 __asm__("x1") = IPPROTO_TCP, x2 __asm__("x2") = TCP_INFO;
  register long x3 __asm__("x3") = (long)&info, x4 __asm__("x4") = (long)&size, x8 __asm__("x8") = SYS_getsockopt;
  __asm__ volatile("svc 0" : "+r"(result) : "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x8) : "memory");
#else
  long result;
  register void *r10 __asm__("r10") = &info;
  register socklen_t *r8 __asm__("r8") = &size;
  __asm__ volatile("syscall"
                   : "=a"(result)
                   : "0"((long)SYS_getsockopt), "D"((long)fd), "S"((long)IPPROTO_TCP), "d"((long)TCP_INFO),
                     "r"(r10), "r"(r8)
                   : "rcx", "r11", "memory");
#endif
  if (result < 0) errx(1, "TCP_INFO of descriptor %d: %s", fd, strerror(-result));
  return info;
}

static inline uint64_t written_to_tcp(int fd) {
  struct tcp_info info = kernel_tcp_info(fd);
  return info.tcpi_bytes_sent - info.tcpi_bytes_retrans + info.tcpi_notsent_bytes;
}

// Both directions together.
static inline uint64_t carried_by_tcp(int fd) { return written_to_tcp(fd) + kernel_tcp_info(fd).tcpi_bytes_received; }
