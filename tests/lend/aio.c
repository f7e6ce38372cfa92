// Steps that use Linux AIO. A request's bytes are checked when `reap` comes to it, in the order of submission.
#include <libaio.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "lend.h"

enum { DEPTH = 8, UNTOUCHED = 0x5a };

static struct request {
  struct iocb iocb;
  struct iovec parts[3];
  char *bytes;
  size_t size;
  bool is_write, is_done;
  long result;
} requests[DEPTH];

static size_t submitted, reaped;
static io_context_t context;
static bool is_raw, is_vectored;
static int notifier = -1;

static long negated_errno(long result) { return result < 0 ? -errno : result; }

// Gives a negative errno on failure, as libaio does.
#define AIO(name, ...) (is_raw ? negated_errno(syscall(SYS_##name, __VA_ARGS__)) : name(__VA_ARGS__))

// `libaio` or `syscall`
STEP(aio) {
  is_raw = !strcmp(next_word(), "syscall");
  context = NULL;
  EXPECT(AIO(io_setup, DEPTH, &context) == 0);
}

STEP(aio_vectored) { is_vectored = true; }

// From here on, an eventfd must announce each completion, and nothing else.
STEP(aio_eventfd) { notifier = CHECK(eventfd(0, EFD_SEMAPHORE | EFD_NONBLOCK)); }

static struct iocb *prepare(int fd, bool is_write, size_t size) {
  EXPECT(submitted - reaped < DEPTH);
  struct request *request = &requests[submitted++ % DEPTH];
  struct iocb *iocb = &request->iocb;
  char *bytes = request->size == size ? request->bytes : map_pages(NULL, size);
  *request = (struct request){.bytes = bytes, .size = size, .is_write = is_write};
  if (is_write) fill(bytes, size, current.sent);
  else memset(bytes, UNTOUCHED, size);
  if (is_write && fd == current.fd) current.sent += size;
  request->parts[0] = (struct iovec){bytes, size - 7};
  request->parts[2] = (struct iovec){bytes + size - 7, 7};
  if (is_vectored) (is_write ? io_prep_pwritev : io_prep_preadv)(iocb, fd, request->parts, COUNT(request->parts), 0);
  else (is_write ? io_prep_pwrite : io_prep_pread)(iocb, fd, bytes, size, 0);
  if (notifier >= 0) io_set_eventfd(iocb, notifier);
  iocb->data = request;
  return iocb;
}

static void submit(bool is_write, size_t count, size_t size) {
  struct iocb *batch[DEPTH];
  for (size_t i = 0; i < count; i++) batch[i] = prepare(current.fd, is_write, size);
  EXPECT(AIO(io_submit, context, count, batch) == (long)count);
}

static void take_event(void) {
  struct io_event event;
  if (notifier >= 0) {
    CHECK(poll(&(struct pollfd){notifier, POLLIN, 0}, 1, -1));
    CHECK(eventfd_read(notifier, &(eventfd_t){0}));
  }
  EXPECT(AIO(io_getevents, context, 1L, 1L, &event, notifier >= 0 ? &(struct timespec){0} : NULL) == 1);
  struct request *request = event.data;
  EXPECT(event.obj == &request->iocb && !request->is_done);
  request->is_done = true;
  request->result = event.res;
}

static long result_of(struct request *request) {
  while (!request->is_done) take_event();
  return request->result;
}

static long reap_oldest(void) {
  struct request *request = &requests[reaped++ % DEPTH];
  long result = result_of(request);
  if (result < 0) errx(1, "request %zu: %s", reaped, strerror(-result));
  if (request->is_write) EXPECT((size_t)result == request->size);
  else accept_bytes(request->bytes, result);
  return result;
}

static void reap(void) {
  while (reaped < submitted) reap_oldest();
  if (notifier >= 0) EXPECT(eventfd_read(notifier, &(eventfd_t){0}) < 0);
}

// COUNT SIZE: submits them in one call.
STEP(writes) {
  size_t count = next_number();
  submit(true, count, next_number());
}

// COUNT SIZE
STEP(reads) {
  size_t count = next_number();
  submit(false, count, next_number());
}

STEP(reap) { reap(); }

// COUNT SIZE: keeps four in flight.
STEP(stream_writes) {
  size_t count = next_number(), size = next_number();
  for (; count; count--, submit(true, 1, size))
    if (submitted - reaped == 4) reap_oldest();
  reap();
}

// SIZE: keeps four reads in flight. At the end of the stream, each of them must give nothing.
STEP(stream_reads) {
  size_t size = next_number();
  do submit(false, submitted - reaped < 4 ? 4 - (submitted - reaped) : 0, size);
  while (reap_oldest());
  while (reaped < submitted) EXPECT(reap_oldest() == 0);
  reap();
}

// Cancels the newest request, which cannot have begun.
STEP(cancel) {
  struct request *request = &requests[--submitted % DEPTH];
  EXPECT(AIO(io_cancel, context, &request->iocb, &(struct io_event){0}) == -EINPROGRESS);
  EXPECT(result_of(request) == -ECANCELED);
  if (request->is_write) current.sent -= request->size;
}

STEP(destroy) { EXPECT(AIO(io_destroy, context) == 0); }

// No read that was left pending has been given a byte.
STEP(untouched) {
  for (; reaped < submitted; reaped++) {
    const struct request *request = &requests[reaped % DEPTH];
    for (size_t i = 0; i < request->size; i++) EXPECT(request->bytes[i] == UNTOUCHED);
  }
}

// SIZE: one call submits a write to a file between two to the socket.
STEP(writes_around_a_file) {
  size_t size = next_number(), offset = current.sent + size;
  int file = CHECK(open(".", O_TMPFILE | O_RDWR, 0600));
  struct iocb *batch[3];
  for (size_t i = 0; i < COUNT(batch); i++) batch[i] = prepare(i == 1 ? file : current.fd, true, size);
  EXPECT(AIO(io_submit, context, COUNT(batch), batch) == COUNT(batch));
  reap();
  char *written = map_pages(NULL, size);
  EXPECT(read(file, written, size) == (ssize_t)size && !memcmp(written, pattern_at(offset), least(size, PATTERN_SPAN)));
}

// Asks for the socket's readability, which only the kernel can answer.
STEP(aio_poll) {
  struct iocb iocb, *batch[] = {&iocb};
  struct io_event event;
  io_prep_poll(&iocb, current.fd, POLLIN);
  EXPECT(AIO(io_submit, context, 1L, batch) == 1);
  EXPECT(AIO(io_getevents, context, 1L, 1L, &event, NULL) == 1 && event.obj == &iocb && event.res & POLLIN);
}
