// io_uring does its work where no hook sees it. On a kernel that forbids it, only the refusal is compared.
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>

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

// libuv registers its descriptors this way.
CASE(io_uring_registers_a_socket_with_epoll) {
  struct pair p = warm_pair();
  allow_hand_back();
  if (!set_up_ring()) return;
  int epoll = MUST(epoll_create1(0));
  struct epoll_event event = {EPOLLIN, {.u64 = 1}};
  struct io_uring_sqe request = {
      .opcode = IORING_OP_EPOLL_CTL, .fd = epoll, .off = p.b, .addr = (uintptr_t)&event, .len = EPOLL_CTL_ADD};
  printf("epoll_ctl by ring: %d\n", complete(request));
  put(p.a, "wake");
  show_epoll(epoll, PATIENCE_MS);
  show_recv(p.b, 64, 0);
}
