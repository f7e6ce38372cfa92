// Steps that give the process an io_uring.
#include <dlfcn.h>
#include <liburing.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "talk.h"

static struct io_uring ring;

static int (*submit_and_wait)(struct io_uring *, unsigned) = io_uring_submit_and_wait;

static ssize_t complete(void) {
  struct io_uring_cqe *completion;
  if ((errno = -submit_and_wait(&ring, 1)) > 0 || (errno = -io_uring_wait_cqe(&ring, &completion))) return -1;
  int result = completion->res;
  io_uring_cqe_seen(&ring, completion);
  errno = -result;
  return result < 0 ? -1 : result;
}

// Makes one by liburing, and reads a file through it.
STEP(ring) {
  char byte;
  if ((errno = -io_uring_queue_init(4, &ring, 0))) err(1, "io_uring_queue_init");
  int file = CHECK(open("/dev/zero", O_RDONLY | O_CLOEXEC));
  if ((errno = -io_uring_register_files(&ring, &file, 1))) err(1, "io_uring_register_files");
  io_uring_prep_read(io_uring_get_sqe(&ring), file, &byte, 1, 0);
  CHECK(complete());
}

static int ring_file, ring_flags;

static ssize_t send_by_ring(const void *bytes, size_t size) {
  struct io_uring_sqe *request = io_uring_get_sqe(&ring);
  io_uring_prep_send(request, ring_file, bytes, size, 0);
  io_uring_sqe_set_flags(request, ring_flags);
  return complete();
}

static ssize_t receive_by_ring(void *bytes, size_t size) {
  struct io_uring_sqe *request = io_uring_get_sqe(&ring);
  io_uring_prep_recv(request, ring_file, bytes, size, 0);
  io_uring_sqe_set_flags(request, ring_flags);
  return complete();
}

// From here on, moves the bytes through that ring.
STEP(by_ring) {
  ring_file = current.fd;
  send_some = send_by_ring;
  receive_some = receive_by_ring;
}

// As `by-ring`, with the socket in the ring's own table.
STEP(by_fixed_file) {
  if (io_uring_register_files_update(&ring, 0, &current.fd, 1) != 1) errx(1, "io_uring_register_files_update");
  ring_flags = IOSQE_FIXED_FILE;
  send_some = send_by_ring;
  receive_some = receive_by_ring;
}

// Makes one past libc, as a static liburing does.
STEP(hidden_ring) {
  int fd = CHECK(call_past_libc(SYS_io_uring_setup, 4, (long)&(struct io_uring_params){0}, 0, 0, 0));
  if (mmap(NULL, 4096, PROT_READ, MAP_SHARED, fd, IORING_OFF_SQ_RING) == MAP_FAILED) err(1, "mmap");
}

// Makes one whose requests a kernel thread takes.
STEP(polled_ring) { CHECK(syscall(SYS_io_uring_setup, 4, &(struct io_uring_params){.flags = IORING_SETUP_SQPOLL})); }

static int enter_by_libc(struct io_uring *ring, unsigned count) {
  io_uring_smp_store_release(ring->sq.ktail, ring->sq.sqe_head = ring->sq.sqe_tail);
  return CHECK(syscall(SYS_io_uring_enter, ring->ring_fd, 1, count, IORING_ENTER_GETEVENTS, NULL, 0));
}

static int enter_past_libc(struct io_uring *ring, unsigned count) {
  io_uring_smp_store_release(ring->sq.ktail, ring->sq.sqe_head = ring->sq.sqe_tail);
  return call_past_libc(SYS_io_uring_enter, ring->ring_fd, 1, count, IORING_ENTER_GETEVENTS, 0);
}

// From here on, enters the ring by libc's `syscall`.
STEP(enter_by_libc) { submit_and_wait = enter_by_libc; }

// Makes the ring for `by-ring` past libc, and enters it so.
STEP(raw_ring) {
  struct io_uring_params parameters = {0};
  int fd = CHECK(call_past_libc(SYS_io_uring_setup, 4, (long)&parameters, 0, 0, 0));
  if ((errno = -io_uring_queue_mmap(fd, &parameters, &ring))) err(1, "io_uring_queue_mmap");
  for (unsigned index = 0; index < parameters.sq_entries; index++) ring.sq.array[index] = index;
  submit_and_wait = enter_past_libc;
}

// FILE NAME: calls that function of a build of uring.c.
STEP(ring_plugin) {
  void *library = dlopen(next_word(), RTLD_NOW);
  int (*function)(struct io_uring *) = library ? dlsym(library, next_word()) : NULL;
  if (!function) errx(1, "%s", dlerror());
  if ((errno = -function(&ring))) err(1, "the plugin has failed");
}
