// io_uring through libc's `syscall`. On a kernel that forbids it, only the refusal is compared.
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "../../programs/raw.h"
#include "../suite.h"

// A ring of one entry.
static struct {
  int fd;
  struct io_uring_params layout;
  char *queues;
  struct io_uring_sqe *entry;
} ring;

static bool set_up_ring(void) {
  ring.fd = syscall(SYS_io_uring_setup, 1, &ring.layout);
  if (ring.fd < 0) return show_result("io_uring_setup", ring.fd) >= 0;
  ring.queues = mmap(NULL, 4 * KIB, PROT_READ | PROT_WRITE, MAP_SHARED, ring.fd, IORING_OFF_SQ_RING);
  ring.entry = mmap(NULL, sizeof *ring.entry, PROT_READ | PROT_WRITE, MAP_SHARED, ring.fd, IORING_OFF_SQES);
  MUST(ring.queues == MAP_FAILED || ring.entry == MAP_FAILED ? -1 : 0);
  return true;
}

static atomic_uint *counter(unsigned offset) { return (atomic_uint *)(ring.queues + offset); }

static int complete(struct io_uring_sqe request) {
  *ring.entry = request;
  ++*counter(ring.layout.sq_off.tail);
  MUST(syscall(SYS_io_uring_enter, ring.fd, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0));
  struct io_uring_cqe *completions = (struct io_uring_cqe *)(ring.queues + ring.layout.cq_off.cqes);
  int result = completions[*counter(ring.layout.cq_off.head) % ring.layout.cq_entries].res;
  ++*counter(ring.layout.cq_off.head);
  return result;
}

static void show_echo_by_ring(struct pair p) {
  char bytes[4];
  struct io_uring_sqe request = {.opcode = IORING_OP_RECV, .fd = p.b, .addr = (uintptr_t)bytes, .len = sizeof bytes};
  printf("recv by ring: %d\n", complete(request));
  request.opcode = IORING_OP_SEND;
  printf("send by ring: %d\n", complete(request));
  show_recv(p.a, sizeof bytes, MSG_WAITALL);
}

CASE(io_uring_moves_the_bytes_of_old_and_new_connections) {
  struct pair old = warm_pair();
  deliver(old.a, old.b, "old.");
  allow_hand_back();
  if (!set_up_ring()) return;
  show_echo_by_ring(old);
  struct pair new = cold_pair();
  put(new.a, "new.");
  show_echo_by_ring(new);
}

static void show_control_by_ring(int epoll, int operation, int fd, unsigned events, int flags) {
  struct epoll_event event = {events, {.u64 = events}};
  struct io_uring_sqe request = {
      .opcode = IORING_OP_EPOLL_CTL, .flags = flags, .fd = epoll, .off = fd, .addr = (uintptr_t)&event, .len = operation};
  printf("epoll_ctl %d by ring: %d\n", operation, complete(request));
}

// libuv registers its descriptors this way, and answers EEXIST with a change.
CASE(io_uring_registers_a_socket_with_epoll) {
  struct pair p = warm_pair();
  if (!set_up_ring()) return;
  int epoll = MUST(epoll_create1(0));
  show_control_by_ring(epoll, EPOLL_CTL_MOD, p.b, EPOLLIN, 0);
  show_control_by_ring(epoll, EPOLL_CTL_ADD, p.b, EPOLLIN, 0);
  show_control_by_ring(epoll, EPOLL_CTL_ADD, p.b, EPOLLOUT, 0);
  put(p.a, "wake");
  show_epoll(epoll, PATIENCE_MS);
  show_recv(p.b, 64, 0);
  show_control_by_ring(epoll, EPOLL_CTL_MOD, p.b, EPOLLOUT | EPOLLEXCLUSIVE, 0);
  show_control_by_ring(epoll, EPOLL_CTL_MOD, p.b, EPOLLOUT, 0);
  show_epoll(epoll, PATIENCE_MS);
  show_control_by_ring(epoll, EPOLL_CTL_DEL, p.b, 0, 0);
  show_control_by_ring(epoll, EPOLL_CTL_DEL, p.b, 0, 0);
  show_control_by_ring(epoll, EPOLL_CTL_MOD, p.b, EPOLLOUT, 0);
  show_control_by_ring(999, EPOLL_CTL_ADD, p.b, EPOLLIN, 0);
  show_epoll(epoll, 0);
  show_exchange(p);
}

CASE(io_uring_registers_a_socket_with_epoll_in_its_turn) {
  struct pair p = warm_pair();
  allow_hand_back();
  if (!set_up_ring()) return;
  int epoll = MUST(epoll_create1(0));
  show_control_by_ring(epoll, EPOLL_CTL_ADD, p.b, EPOLLIN, IOSQE_IO_DRAIN);
  put(p.a, "wake");
  show_epoll(epoll, PATIENCE_MS);
  show_recv(p.b, 64, 0);
}

CASE(io_uring_polls_an_epoll_set_that_has_a_lane) {
  struct pair p = warm_pair();
  if (!set_up_ring()) return;
  int epoll = epoll_watching(p.b, EPOLLIN, 1);
  put(p.a, "wake");
  printf("poll: %d\n", complete((struct io_uring_sqe){.opcode = IORING_OP_POLL_ADD, .fd = epoll, .poll32_events = POLLIN}));
  show_epoll(epoll, 0);
  show_recv(p.b, 64, 0);
}

CASE(io_uring_reads_a_registered_socket) {
  struct pair p = warm_pair();
  char bytes[4];
  deliver(p.a, p.b, "kept");
  allow_hand_back();
  if (!set_up_ring()) return;
  SHOW(syscall(SYS_io_uring_register, ring.fd, IORING_REGISTER_FILES, &p.b, 1));
  struct io_uring_sqe request = {.opcode = IORING_OP_RECV, .flags = IOSQE_FIXED_FILE, .addr = (uintptr_t)bytes, .len = 4};
  show_bytes(bytes, complete(request));
}

CASE(io_uring_closes_a_socket_whose_number_then_means_a_pipe) {
  struct pair p = warm_pair();
  int ends[2];
  put(p.b, "last");
  allow_hand_back();
  if (!set_up_ring()) return;
  MUST(pipe(ends));
  printf("close: %d\n", complete((struct io_uring_sqe){.opcode = IORING_OP_CLOSE, .fd = p.b}));
  show_recv(p.a, 64, MSG_WAITALL);
  MUST(raw_call(SYS_dup3, ends[1], p.b, 0, 0, 0));
  SHOW(write(p.b, "pipe", 4));
  show_unread(ends[0]);
}
