// Built twice, to stand in for releases of liburing that Debian lacks.
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>

#ifdef FIRST_LAYOUT

// liburing.so.1, whose ring is this long. It does nothing with one.
enum { RING_SIZE = 168 };

int io_uring_queue_init(unsigned entries, void *ring, unsigned flags) {
  memset(ring, 0, RING_SIZE);
  return !entries || flags;
}

int io_uring_submit(void *ring) { return !ring; }

// The program's part: its ring ends where its memory does.
int use_ring(void) {
  char *pages = mmap(NULL, 2 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  void *ring = pages + 4096 - RING_SIZE;
  return munmap(pages + 4096, 4096) || io_uring_queue_init(4, ring, 0) || io_uring_submit(ring);
}

#else

#include <liburing.h>

// As in liburing 2.9, the requests get a new mapping, and the old one goes. The size stays, so any kernel will do.
int io_uring_resize_rings(struct io_uring *ring, struct io_uring_params *parameters) {
  size_t size = *ring->sq.kring_entries * sizeof *ring->sq.sqes;
  void *moved = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, ring->ring_fd, IORING_OFF_SQES);
  if (moved == MAP_FAILED || munmap(ring->sq.sqes, size)) return -errno;
  ring->sq.sqes = moved;
  return parameters->flags = 0;
}

int resize(struct io_uring *ring) {
  return io_uring_resize_rings(ring, &(struct io_uring_params){.sq_entries = 8, .cq_entries = 16});
}

#endif
