// A plugin that sends and receives for its host.
#include <sys/socket.h>

ssize_t courier_send(int fd, const void *bytes, size_t size, int flags) { return send(fd, bytes, size, flags); }

ssize_t courier_recv(int fd, void *bytes, size_t size, int flags) { return recv(fd, bytes, size, flags); }
