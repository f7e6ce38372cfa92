// A bad address gives EFAULT, and the stream goes on with no byte lost or repeated.
#include <linux/aio_abi.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>

#include "../suite.h"

enum { SDP_ZCOPY_THRESH = 80 };

static const size_t SIZES[] = {1, 24, 64, 700, 4 * KIB, 20 * KIB, 100 * KIB, MIB};

static void show_bad_sends(int fd, void *bad) {
  for (size_t i = 0; i < COUNT(SIZES); i++) {
    SHOW(write(fd, bad, SIZES[i]));
    SHOW(send(fd, bad, SIZES[i], MSG_DONTWAIT));
  }
  struct iovec parts[] = {{"good", 4}, {bad, 4}};
  SHOW(writev(fd, parts, 2));
  SHOW(sendmsg(fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0));
  SHOW(write(fd, bad, 0));
}

static void show_bad_receives(struct pair p, void *bad) {
  SHOW(recv(p.b, bad, 4, MSG_DONTWAIT));
  deliver(p.a, p.b, "every byte is kept");
  for (size_t i = 0; i < COUNT(SIZES); i++) {
    SHOW(read(p.b, bad, SIZES[i]));
    SHOW(recv(p.b, bad, SIZES[i], MSG_PEEK));
    SHOW(recv(p.b, bad, SIZES[i], MSG_WAITALL));
  }
  SHOW(readv(p.b, (struct iovec[]){{(char[4]){0}, 4}, {bad, 4}}, 2));
  SHOW(recv(p.b, bad, 6, MSG_TRUNC));
  show_recv(p.b, 64, 0);
}

CASE(a_send_from_a_bad_buffer_gives_efault) {
  struct pair p = warm_pair();
  show_bad_sends(p.a, bad_memory(MIB));
  show_bad_sends(p.a, truncated_file(MIB));
  SHOW(write(p.a, (void *)(1UL << 62), 4));
  SHOW(write(p.a, memory_ending_after(99, MIB), 100));
  show_exchange(p);
}

CASE(a_receive_into_a_bad_buffer_gives_efault) {
  struct pair p = warm_pair();
  show_bad_receives(p, bad_memory(MIB));
  show_bad_receives(p, truncated_file(MIB));
  show_bad_receives(p, protected_memory(MIB, PROT_READ));
  show_exchange(p);
}

CASE(a_receive_needs_only_the_room_that_it_fills) {
  struct pair p = warm_pair();
  char *room = memory_ending_after(4, MIB);
  deliver(p.a, p.b, "fits");
  show_bytes(room, SHOW(read(p.b, room, MIB)));
}

static long receive_into_bad_memory(struct task *task) { return read(task->fd, bad_memory(KIB), KIB); }

CASE(a_blocked_receive_into_a_bad_buffer_fails_when_bytes_come) {
  struct pair p = warm_pair();
  struct task *reader = start_blocked(receive_into_bad_memory, p.b);
  put(p.a, "kept");
  show_join(reader);
  show_recv(p.b, 64, 0);
}

// Under --eager these sends wait for the lane in the spool.
CASE(a_bad_buffer_before_the_switch_gives_efault) {
  struct pair p = cold_pair();
  put(p.a, "first");
  show_bad_sends(p.a, bad_memory(MIB));
  put(p.a, "second");
  show_recv(p.b, 11, MSG_WAITALL);
  warm_up(p);
}

CASE(bad_buffers_give_efault_once_the_peer_has_closed) {
  struct pair p = warm_pair();
  void *bad = bad_memory(KIB);
  deliver(p.a, p.b, "left over");
  MUST(hang_up(p.a));
  await_events(p.b, POLLRDHUP);
  SHOW(read(p.b, bad, 4));
  SHOW(write(p.b, bad, 4));
  show_recv(p.b, 64, 0);
  SHOW(read(p.b, bad, 4));
}

enum { GOOD = 300 * KIB + 5, BAD = 128 * KIB, WHOLE = GOOD + BAD };

static long receive_whole(struct task *task) {
  unsigned char *bytes = new_memory(WHOLE), *expected = new_memory(WHOLE);
  make_pattern(expected, WHOLE, 0);
  return recv(task->fd, bytes, WHOLE, MSG_WAITALL) == WHOLE && memcmp(bytes, expected, WHOLE) == 0;
}

static long send_whole(struct task *task) {
  unsigned char *bytes = new_memory(WHOLE);
  make_pattern(bytes, WHOLE, 0);
  return write(task->fd, bytes, WHOLE);
}

// How far the calls get depends on the sizes of packets, so only the rest is shown.
static void move_through_a_bad_end(int fd, unsigned char *bytes, bool sends) {
  long done = 0, count;
  while ((count = sends ? write(fd, bytes + done, WHOLE - done) : read(fd, bytes + done, WHOLE - done)) > 0)
    done += count;
  show_result("the last call", count);
  SHOW(done > 0 && done <= GOOD);
  MUST(mprotect(bytes + GOOD, BAD, PROT_READ | PROT_WRITE));
  if (sends) make_pattern(bytes + GOOD, BAD, GOOD);
  SHOW((sends ? write(fd, bytes + done, WHOLE - done) : recv(fd, bytes + done, WHOLE - done, MSG_WAITALL)) + done);
}

// The option is Sidelane's, and the kernel refuses it.
static struct pair pair_with_zero_copy_from(int bytes) {
  struct pair p = warm_pair();
  setsockopt(p.a, IPPROTO_TCP, SDP_ZCOPY_THRESH, &bytes, sizeof bytes);
  setsockopt(p.b, IPPROTO_TCP, SDP_ZCOPY_THRESH, &bytes, sizeof bytes);
  return p;
}

CASE(a_send_that_turns_bad_half_way_counts_what_it_has_sent) {
  for (int threshold = 0; threshold <= 64 * KIB; threshold += 64 * KIB) {
    struct pair p = pair_with_zero_copy_from(threshold);
    unsigned char *bytes = memory_ending_after(GOOD, BAD);
    make_pattern(bytes, GOOD, 0);
    struct task *reader = start(receive_whole, p.b);
    move_through_a_bad_end(p.a, bytes, true);
    show_join(reader);
    show_exchange(p);
  }
}

CASE(a_receive_that_turns_bad_half_way_leaves_the_rest) {
  for (int threshold = 0; threshold <= 64 * KIB; threshold += 64 * KIB) {
    struct pair p = pair_with_zero_copy_from(threshold);
    unsigned char *bytes = memory_ending_after(GOOD, BAD);
    struct task *writer = start(send_whole, p.a);
    move_through_a_bad_end(p.b, bytes, false);
    show_bytes(bytes, WHOLE);
    show_join(writer);
    show_exchange(p);
  }
}

// With zero copy, a device has the buffer registered by then.
CASE(a_buffer_that_has_served_gives_efault_once_it_is_protected) {
  struct pair p = pair_with_zero_copy_from(64 * KIB);
  unsigned char *bytes = new_memory(WHOLE);
  for (int round = 0; round < 3; round++) {
    struct task *writer = start(send_whole, p.a);
    SHOW(recv(p.b, bytes, WHOLE, MSG_WAITALL));
    join(writer);
    struct task *reader = start_blocked(receive_whole, p.a);
    SHOW(write(p.b, bytes, WHOLE));
    show_join(reader);
  }
  MUST(mprotect(bytes, WHOLE, PROT_NONE));
  struct task *reader = start_blocked(receive_whole, p.a);
  SHOW(write(p.b, bytes, WHOLE));
  MUST(mprotect(bytes, WHOLE, PROT_READ));
  SHOW(write(p.b, bytes, WHOLE));
  show_join(reader);
  struct task *writer = start(send_whole, p.a);
  SHOW(read(p.b, bytes, WHOLE));
  show_join(start(receive_whole, p.b));
  show_join(writer);
}

CASE(a_thread_that_blocks_all_signals_gets_efault_for_null_and_for_long_buffers) {
  struct pair p = warm_pair();
  void *volatile null = NULL;
  sigset_t mask;
  sigfillset(&mask);
  MUST(sigprocmask(SIG_BLOCK, &mask, NULL));
  SHOW(write(p.a, null, 4));
  SHOW(writev(p.a, (struct iovec[]){{"good", 4}, {null, 4}}, 2));
  SHOW(write(p.a, bad_memory(MIB), MIB));
  MUST(sigprocmask(SIG_BLOCK, NULL, &mask));
  SHOW(sigismember(&mask, SIGSEGV) + sigismember(&mask, SIGBUS));
  show_exchange(p);
}

static long read_asynchronously(struct task *task) {
  aio_context_t context = 0;
  struct io_event event;
  struct iocb request = {.aio_fildes = task->fd, .aio_buf = (uintptr_t)bad_memory(KIB), .aio_nbytes = KIB};
  MUST(syscall(SYS_io_setup, 1, &context));
  MUST(syscall(SYS_io_submit, context, 1, (struct iocb *[]){&request}));
  MUST(syscall(SYS_io_getevents, context, 1, 1, &event, NULL));
  return -event.res;
}

CASE(an_asynchronous_read_into_a_bad_buffer_completes_with_efault) {
  struct pair p = warm_pair();
  struct task *reader = start_blocked(read_asynchronously, p.b);
  put(p.a, "kept");
  SHOW(join(reader) == EFAULT);
  show_recv(p.b, 64, 0);
}

static void show_bad_lists_and_headers(struct pair p) {
  void *bad = bad_memory(KIB);
  struct iovec part = {(char[]){"sent"}, 4}, *cut_short = memory_ending_after(sizeof part, KIB);
  *cut_short = part;
  deliver(p.a, p.b, "0123456789abcdefghij");
  SHOW(writev(p.b, bad, 1));
  SHOW(writev(p.b, cut_short, 2));
  SHOW(readv(p.b, bad, 1));
  SHOW(sendmsg(p.b, bad, 0));
  SHOW(recvmsg(p.b, bad, 0));
  SHOW(sendmsg(p.b, &(struct msghdr){.msg_iov = bad, .msg_iovlen = 1}, 0));
  SHOW(recvmsg(p.b, &(struct msghdr){.msg_iov = bad, .msg_iovlen = 1}, 0));
  SHOW(sendmsg(p.b, &(struct msghdr){bad, 16, &part, 1, NULL, 0, 0}, 0));
  SHOW(sendto(p.b, "x", 1, 0, bad, 16));
  SHOW(sendmmsg(p.b, bad, 1, 0));
  SHOW(recvmmsg(p.b, bad, 1, 0, NULL));
  SHOW(recvmmsg(p.b, &(struct mmsghdr){0}, 1, 0, bad));
  SHOW(sendfile(p.b, MUST(open("/proc/self/exe", O_RDONLY)), bad, 4));
  // The kernel finds these two only after it has taken the bytes.
  SHOW(recvfrom(p.b, part.iov_base, 4, 0, (struct sockaddr *)&(struct sockaddr_storage){0}, bad));
  SHOW(recvmsg(p.b, read_only_copy(&(struct msghdr){.msg_iov = &part, .msg_iovlen = 1}, sizeof(struct msghdr)), 0));
  show_recv(p.b, 64, 0);
  struct mmsghdr *one = memory_ending_after(sizeof *one, KIB);
  one->msg_hdr = (struct msghdr){.msg_iov = &part, .msg_iovlen = 1};
  SHOW(sendmmsg(p.b, one, 2, 0));
  show_recv(p.a, 4, MSG_WAITALL);
  show_exchange(p);
}

static void show_bad_values(struct pair p) {
  void *bad = bad_memory(KIB);
  int fresh = new_socket(0), value, local[2];
  SHOW(connect(fresh, bad, 16));
  SHOW(bind(fresh, bad, 16));
  SHOW(setsockopt(p.a, SOL_SOCKET, SO_RCVLOWAT, bad, sizeof value));
  SHOW(setsockopt(p.a, IPPROTO_TCP, TCP_NODELAY, bad, sizeof value));
  SHOW(getsockopt(p.a, SOL_SOCKET, SO_ERROR, bad, &(socklen_t){sizeof value}));
  SHOW(getsockopt(p.a, SOL_SOCKET, SO_ERROR, &value, bad));
  SHOW(getsockopt(p.a, SOL_SOCKET, SO_RCVLOWAT, &value, read_only_copy(&(socklen_t){sizeof value}, sizeof value)));
  SHOW(getsockopt(p.a, IPPROTO_TCP, TCP_INFO, bad, &(socklen_t){100}));
  SHOW(ioctl(p.a, FIONREAD, bad));
  SHOW(ioctl(p.a, TIOCOUTQ, bad));
  SHOW(ioctl(p.a, FIONBIO, bad));
  SHOW(ioctl(p.a, FIOASYNC, bad));
  MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, local));
  SHOW(sendmsg(local[0], bad, 0));
  SHOW(sendmsg(local[0], &(struct msghdr){.msg_control = bad, .msg_controllen = 24}, 0));
  SHOW(sendmmsg(local[0], bad, 1, 0));
  show_exchange(p);
}

static void show_bad_waits(struct pair p) {
  void *bad = bad_memory(KIB);
  struct pollfd entry = {p.b, POLLIN, 0};
  struct epoll_event *one = memory_ending_after(sizeof *one, KIB);
  int epoll = epoll_watching(p.b, EPOLLIN, 1);
  fd_set set;
  FD_ZERO(&set);
  FD_SET(p.b, &set);
  deliver(p.a, p.b, "ready");
  SHOW(poll(bad, 1, 0));
  SHOW(poll(read_only_copy(&entry, sizeof entry), 1, 0));
  SHOW(ppoll(&entry, 1, NULL, bad));
  SHOW(select(p.b + 1, bad, NULL, NULL, NULL));
  SHOW(select(p.b + 1, read_only_copy(&set, sizeof set), NULL, NULL, NULL));
  SHOW(epoll_ctl(epoll, EPOLL_CTL_MOD, p.b, bad));
  SHOW(epoll_pwait(epoll, one, 1, 0, bad));
  SHOW(epoll_wait(epoll, bad, 8, PATIENCE_MS));
  SHOW(epoll_wait(epoll, one, 8, PATIENCE_MS));
  MUST(epoll_set(epoll, EPOLL_CTL_ADD, p.a, EPOLLOUT, 2));
  SHOW(epoll_wait(epoll, one, 8, PATIENCE_MS));
  show_recv(p.b, 64, 0);
}

CASE(bad_lists_and_headers_give_efault) { show_bad_lists_and_headers(warm_pair()); }

CASE(bad_addresses_and_option_values_give_efault) { show_bad_values(warm_pair()); }

CASE(bad_poll_lists_and_epoll_arrays_give_efault) { show_bad_waits(warm_pair()); }

// With default settings, the process has no handler for faults yet.
CASE(bad_arguments_give_efault_before_any_lane) {
  show_bad_waits(cold_pair());
  show_bad_values(cold_pair());
  show_bad_lists_and_headers(cold_pair());
  warm_pair();
}
