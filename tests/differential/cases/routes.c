// Every name by which libc reaches a socket.
#include <execinfo.h>
#include <linux/openat2.h>
#include <pty.h>
#include <sys/mman.h>
#include <sys/pidfd.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "../../programs/raw.h"
#include "../suite.h"

// What _FORTIFY_SOURCE compiles calls to.
ssize_t __read_chk(int, void *, size_t, size_t);
ssize_t __recv_chk(int, void *, size_t, size_t, int);
ssize_t __recvfrom_chk(int, void *, size_t, size_t, int, struct sockaddr *, socklen_t *);
int __poll_chk(struct pollfd *, nfds_t, int, size_t);
int __ppoll_chk(struct pollfd *, nfds_t, const struct timespec *, const sigset_t *, size_t);

static char bytes[64];
static struct iovec outgoing[] = {{"ab", 2}, {NULL, 0}, {"cdef", 4}};
static struct iovec incoming[] = {{bytes, 1}, {NULL, 0}, {bytes + 1, 5}};

#define SHOW_READ(call) (errno = UNTOUCHED_ERRNO, show_bytes(bytes, show_result(#call, call)))

CASE(fortified_calls_reach_the_socket) {
  struct pair p = warm_pair();
  struct pollfd entry = {p.b, POLLIN, 0};
  deliver(p.a, p.b, "onetwosix");
  SHOW(__poll_chk(&entry, 1, 0, sizeof entry));
  SHOW(__ppoll_chk(&entry, 1, &(struct timespec){0}, NULL, sizeof entry));
  SHOW_READ(__read_chk(p.b, bytes, 3, sizeof bytes));
  SHOW_READ(__recv_chk(p.b, bytes, 3, sizeof bytes, 0));
  SHOW_READ(__recvfrom_chk(p.b, bytes, 3, sizeof bytes, 0, NULL, NULL));
}

CASE(fortified_read_still_aborts_on_an_overflow) {
  struct pair p = warm_pair();
  deliver(p.a, p.b, "too long");
  allow_hand_back();
  MUST(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
  if (MUST(fork()) == 0) _exit(__read_chk(p.b, bytes, 8, 4));
  int status;
  MUST(wait(&status));
  SHOW(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
}

CASE(vectored_calls_gather_and_scatter) {
  struct pair p = warm_pair();
  SHOW(writev(p.a, outgoing, 3));
  SHOW(pwritev2(p.a, outgoing, 3, -1, 0));
  SHOW(pwritev64v2(p.a, outgoing, 3, -1, 0));
  SHOW(sendmsg(p.a, &(struct msghdr){.msg_iov = outgoing, .msg_iovlen = 3}, 0));
  await_unread(p.b, 24);
  SHOW_READ(readv(p.b, incoming, 3));
  SHOW_READ(preadv2(p.b, incoming, 3, -1, 0));
  SHOW_READ(preadv64v2(p.b, incoming, 3, -1, 0));
  SHOW_READ(recvmsg(p.b, &(struct msghdr){.msg_iov = incoming, .msg_iovlen = 3}, 0));
  SHOW_READ(preadv2(p.b, incoming, 3, -1, RWF_NOWAIT));
  const int unknown_flag = 1 << 30;
  SHOW(pwritev2(p.a, outgoing, 3, -1, unknown_flag));
  SHOW_READ(preadv2(p.b, incoming, 3, -1, unknown_flag));
}

CASE(vectored_calls_refuse_offsets_and_bad_counts) {
  static struct iovec too_many[UIO_MAXIOV + 1];
  struct pair p = warm_pair();
  deliver(p.a, p.b, "kept");
  SHOW(preadv2(p.b, incoming, 3, 0, 0));
  SHOW(pwritev2(p.a, outgoing, 3, 0, 0));
  SHOW(pread(p.b, bytes, 1, 0));
  SHOW(writev(p.a, too_many, COUNT(too_many)));
  SHOW(readv(p.b, too_many, COUNT(too_many)));
  SHOW(sendmsg(p.a, &(struct msghdr){.msg_iov = too_many, .msg_iovlen = COUNT(too_many)}, 0));
  SHOW(readv(p.b, incoming, 0));
  show_recv(p.b, 64, 0);
}

CASE(empty_transfers_move_nothing) {
  struct pair p = warm_pair();
  SHOW(write(p.a, "", 0));
  SHOW(send(p.a, NULL, 0, 0));
  SHOW(read(p.b, bytes, 0));
  show_recv(p.b, 0, MSG_DONTWAIT);
  deliver(p.a, p.b, "kept");
  show_recv(p.b, 0, 0);
  show_recv(p.b, 64, 0);
}

CASE(mmsg_calls_move_several_messages) {
  struct pair p = warm_pair();
  struct mmsghdr out[2], in[3];
  for (int i = 0; i < 2; i++) out[i] = (struct mmsghdr){{.msg_iov = outgoing, .msg_iovlen = 3}, 99};
  struct iovec parts[] = {{bytes, 8}, {bytes + 8, 8}, {bytes + 16, 8}};
  for (int i = 0; i < 3; i++) in[i] = (struct mmsghdr){{.msg_iov = &parts[i], .msg_iovlen = 1}, 99};
  SHOW(sendmmsg(p.a, out, 2, 0));
  await_unread(p.b, 12);
  SHOW(recvmmsg(p.b, in, 3, MSG_WAITFORONE, NULL));
  printf("sent %u %u, received %u %u %u\n", out[0].msg_len, out[1].msg_len, in[0].msg_len, in[1].msg_len, in[2].msg_len);
  show_bytes(bytes, 12);
  SHOW(recvmmsg(p.b, in, 3, MSG_DONTWAIT, NULL));
}

CASE(sendfile_moves_its_offset_or_the_files) {
  struct pair p = warm_pair();
  int file = MUST(memfd_create("file", 0));
  put(file, "0123456789");
  MUST(lseek(file, 0, SEEK_SET));
  off_t offset = 6;
  SHOW(sendfile(p.a, file, NULL, 3));
  SHOW(sendfile64(p.a, file, &offset, 100));
  SHOW(sendfile(p.a, file, &offset, 100));
  SHOW(sendfile(p.a, -1, NULL, 1));
  SHOW(offset);
  SHOW(lseek(file, 0, SEEK_CUR));
  show_recv(p.b, 7, MSG_WAITALL);
}

CASE(epoll_pwait_and_pwait2_see_the_socket) {
  struct pair p = warm_pair();
  struct epoll_event event;
  int epoll = epoll_watching(p.b, EPOLLIN, 1);
  SHOW(epoll_pwait2(epoll, &event, 1, &(struct timespec){0, 1000}, NULL));
  put(p.a, "data");
  SHOW(epoll_pwait(epoll, &event, 1, -1, NULL));
  SHOW(epoll_pwait2(epoll, &event, 1, NULL, NULL));
}

CASE(libc_syscall_reaches_the_socket) {
  struct pair p = warm_pair();
  struct epoll_event event = {.events = EPOLLIN};
  int epoll = MUST(syscall(SYS_epoll_create1, 0)), copy = MUST(syscall(SYS_dup, p.b));
  SHOW(syscall(SYS_epoll_ctl, epoll, EPOLL_CTL_ADD, p.b, &event));
  SHOW(syscall(SYS_write, p.a, "one", 3));
  SHOW(syscall(SYS_sendto, p.a, "two", 3, 0, NULL, 0));
  SHOW(syscall(SYS_writev, p.a, outgoing, 3));
  await_unread(p.b, 12);
#ifdef SYS_poll
  SHOW(syscall(SYS_poll, &(struct pollfd){p.b, POLLIN, 0}, 1, 0));
  SHOW(syscall(SYS_epoll_wait, epoll, &event, 1, 0));
#endif
  SHOW_READ(syscall(SYS_read, copy, bytes, 3));
  SHOW_READ(syscall(SYS_recvfrom, p.b, bytes, 3, 0, NULL, NULL));
  SHOW_READ(syscall(SYS_readv, p.b, incoming, 3));
  SHOW(syscall(SYS_close, copy));
  SHOW(syscall(SYS_read, copy, bytes, 3));
  allow_hand_back();
  SHOW(syscall(SYS_shutdown, p.a, SHUT_WR));
  show_recv(p.b, 64, 0);
}

CASE(a_backtrace_keeps_its_place_in_the_stream) {
  struct pair p = warm_pair();
  put(p.a, "A");
  allow_hand_back();
  backtrace_symbols_fd(&(void *){(void *)1}, 1, p.a);
  put(p.a, "B");
  show_recv(p.b, strlen("A[0x1]\nB"), MSG_WAITALL);
}

FILE *_IO_fdopen(int, const char *);

CASE(a_stream_on_a_socket_writes_in_order_and_is_reopened_on_a_file) {
  struct pair p = warm_pair();
  put(p.a, "A");
  allow_hand_back();
  FILE *stream = _IO_fdopen(p.a, "w");
  SHOW(fputs("B", stream));
  SHOW(fileno(freopen("/dev/zero", "r+", stream)) == p.a);
  SHOW(write(p.a, "file", 4));
  SHOW_READ(read(p.a, bytes, 1));
  show_recv(p.b, 64, MSG_WAITALL);
}

CASE(a_copy_by_pidfd_getfd_has_the_unread_bytes) {
  struct pair p = warm_pair();
  deliver(p.a, p.b, "kept");
  allow_hand_back();
  show_recv(MUST(pidfd_getfd(MUST(pidfd_open(getpid(), 0)), p.b, 0)), 4, MSG_WAITALL);
}

static int open_terminal(void) { return posix_openpt(O_RDWR); }

static int open_both_sides(void) {
  int master, slave;
  return openpty(&master, &slave, NULL, NULL, NULL) ?: master;
}

static int open_process(void) { return pidfd_open(getpid(), 0); }

static int open_by_syscall(void) { return syscall(SYS_openat, AT_FDCWD, "/dev/null", O_RDWR); }

static int open_how(void) {
  return syscall(SYS_openat2, AT_FDCWD, "/dev/null", &(struct open_how){.flags = O_RDWR}, sizeof(struct open_how));
}

static int open_memory_by_syscall(void) { return syscall(SYS_memfd_create, "file", 0); }

static int open_pair_by_syscall(void) {
  int ends[2];
  return syscall(SYS_socketpair, AF_UNIX, SOCK_STREAM, 0, ends) ?: ends[0];
}

CASE(a_number_that_was_closed_unseen_serves_the_rarer_ways_to_open) {
  int (*openers[])(void) = {open_terminal,   getpt,    open_both_sides,        open_process,
                            open_by_syscall, open_how, open_memory_by_syscall, open_pair_by_syscall};
  for (size_t i = 0; i < COUNT(openers); i++) {
    struct pair p = warm_pair();
    allow_hand_back();
    int lowest = MUST(open("/dev/null", O_RDONLY));
    MUST(dup3(p.b, lowest, 0) | close(p.b));
    MUST(raw_call(SYS_close, lowest, 0, 0, 0, 0));
    SHOW(write(MUST(openers[i]()), "file bytes", 10));
    printf("the peer got %s\n", read(p.a, bytes, sizeof bytes) > 0 ? "bytes" : "nothing");
  }
}
