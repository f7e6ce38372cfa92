// Passing a descriptor by SCM_RIGHTS.
#pragma once
#include <string.h>
#include <sys/socket.h>

// Sends `fd` over a unix socket, or receives one if it is negative. Gives the descriptor, or -1.
static inline int carry(int courier, int fd) {
  union {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof fd)];
  } control = {{.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
  struct msghdr message = {NULL, 0, &(struct iovec){&(char){0}, 1}, 1, &control, sizeof control, 0};
  memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
  if ((fd < 0 ? recvmsg(courier, &message, 0) : sendmsg(courier, &message, 0)) < 0) return -1;
  memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
  return fd;
}
