// Steps that choose the buffer's memory, and change it behind the library's back.
#include <malloc.h>
#include <stdatomic.h>
#include <sys/shm.h>
#include <sys/wait.h>

#include "lend.h"

// The buffer lies inside a larger mapping, so that watching only the buffer would split that.
enum { MARGIN = 16 * PAGE };

struct buffer buffer = {.file = -1};
static bool is_read_only;

static void *mapped(void *result) {
  if (result == MAP_FAILED) err(1, "a mapping");
  return result;
}

char *map_pages(void *address, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0);
  return mapped(mmap(address, size, PROT_READ | PROT_WRITE, flags, -1, 0));
}

static char *mapping(void) { return buffer.bytes - MARGIN; }

static size_t mapping_size(void) { return buffer.size + 2 * MARGIN; }

// A file is written through its descriptor, so that only the kernel knows of the change.
const char *load_buffer(size_t size) {
  if (is_read_only) return pattern_at(current.sent);
  if (buffer.file < 0) fill(buffer.bytes, size, current.sent);
  for (size_t done = 0; buffer.file >= 0 && done < size;)
    done += CHECK(pwrite(buffer.file, pattern_at(current.sent + done), least(size - done, PATTERN_SPAN), done));
  return buffer.bytes;
}

// Each of these takes SIZE.

STEP(anonymous) {
  buffer.size = next_number();
  buffer.bytes = map_pages(NULL, mapping_size()) + MARGIN;
}

STEP(malloc) {
  // Left alone, the threshold rises at the first free, and later ones unmap nothing.
  EXPECT(mallopt(M_MMAP_THRESHOLD, 128 * KIB));
  buffer.bytes = malloc(buffer.size = next_number());
}

STEP(heap) {
  EXPECT(mallopt(M_MMAP_MAX, 0) && mallopt(M_TRIM_THRESHOLD, 0));
  buffer.bytes = malloc(buffer.size = next_number());
}

STEP(stack) {
  char bytes[buffer.size = next_number()];
  buffer.bytes = bytes;
  run_script();
  buffer.bytes = NULL;
}

STEP(static) {
  static char bytes[PATTERN_SPAN];
  EXPECT((buffer.size = next_number()) <= sizeof bytes);
  buffer.bytes = bytes;
}

STEP(read_only) {
  EXPECT((buffer.size = next_number()) <= PATTERN_SPAN);
  is_read_only = true;
}

static void map_file(int protection, int flags) {
  buffer.file = CHECK(open(".", O_TMPFILE | O_RDWR, 0600));
  CHECK(ftruncate(buffer.file, buffer.size = next_number()));
  buffer.bytes = mapped(mmap(NULL, buffer.size, protection, flags, buffer.file, 0));
}

STEP(shared_file) { map_file(PROT_READ | PROT_WRITE, MAP_SHARED); }

STEP(private_file) { map_file(PROT_READ | PROT_WRITE, MAP_PRIVATE); }

STEP(read_only_private_file) { map_file(PROT_READ, MAP_PRIVATE); }

// Each of these leaves the buffer with other pages, or at another address.

STEP(unmap) {
  CHECK(munmap(mapping(), mapping_size()));
  map_pages(mapping(), mapping_size());
}

STEP(map_over) { map_pages(mapping(), mapping_size()); }

STEP(map_over_one_page) { map_pages(buffer.bytes + buffer.size / 2, PAGE); }

STEP(grow) {
  size_t old_size = mapping_size();
  buffer.bytes = (char *)mapped(mremap(mapping(), old_size, 4 * old_size, MREMAP_MAYMOVE)) + MARGIN;
}

STEP(shrink_and_grow) {
  mapped(mremap(mapping(), mapping_size(), 2 * MARGIN, 0));
  buffer.bytes = (char *)mapped(mremap(mapping(), 2 * MARGIN, mapping_size(), MREMAP_MAYMOVE)) + MARGIN;
}

static void move(char *from, char *to, int flags) {
  mapped(mremap(from, mapping_size(), mapping_size(), MREMAP_MAYMOVE | MREMAP_FIXED | flags, to));
}

STEP(move_away) { move(mapping(), map_pages(NULL, mapping_size()), MREMAP_DONTUNMAP); }

STEP(move_onto) { move(map_pages(NULL, mapping_size()), mapping(), 0); }

STEP(discard) { CHECK(madvise(buffer.bytes, buffer.size, MADV_DONTNEED)); }

// Afterwards the memory is shared, and so is registered for each call.
STEP(attach_over) {
  int segment = CHECK(shmget(IPC_PRIVATE, mapping_size(), 0600));
  mapped(shmat(segment, mapping(), SHM_REMAP));
  CHECK(shmctl(segment, IPC_RMID, NULL));
}

// A kernel before 6.13 refuses, and the pages stay.
STEP(guard) {
  enum { GUARD_INSTALL = 102, GUARD_REMOVE };
  if (madvise(buffer.bytes, PAGE, GUARD_INSTALL) == 0) CHECK(madvise(buffer.bytes, PAGE, GUARD_REMOVE));
}

STEP(free) {
  free(buffer.bytes);
  malloc_trim(0);
  buffer.bytes = malloc(buffer.size);
}

STEP(truncate) {
  CHECK(ftruncate(buffer.file, 0));
  CHECK(ftruncate(buffer.file, buffer.size));
}

// A child keeps its copy of the buffer until the parent ends, so each page that the parent writes is copied first.
STEP(share_with_child) {
  int ends[2];
  CHECK(pipe(ends));
  if (CHECK(fork()) != 0) return;
  CHECK(close(current.fd) | close(ends[1]));
  _exit(read(ends[0], &(char){0}, 1));
}

// A child reads every page of the buffer.
STEP(child_reads) {
  if (CHECK(fork()) == 0) {
    for (size_t at = 0; at < buffer.size; at += PAGE) (void)((volatile char *)buffer.bytes)[at];
    _exit(0);
  }
  EXPECT(child_status() == 0);
}

static atomic_bool is_calm;
static atomic_size_t changes;
static pthread_t meddler;

static void *remap_margins(void *unused) {
  for (char *after = buffer.bytes + buffer.size; !is_calm; usleep(2000)) {
    changes++;
    map_pages(mapping(), PAGE)[0] = after[0] = 1;
    CHECK(madvise(after, MARGIN, MADV_DONTNEED));
    CHECK(munmap(mapped(mremap(map_pages(NULL, MARGIN), MARGIN, 2 * MARGIN, MREMAP_MAYMOVE)), 2 * MARGIN));
    free(memset(malloc(256 * KIB), 1, PAGE));
  }
  return unused;
}

static void *fork_children(void *unused) {
  for (; !is_calm; usleep(100000)) {
    changes++;
    if (CHECK(fork()) == 0) _exit(memset(buffer.bytes, 0, buffer.size) == NULL);
    EXPECT(child_status() == 0);
  }
  return unused;
}

// Each of these goes on in another thread, until `calm`.

STEP(keep_remapping) { meddler = start_thread(remap_margins); }

STEP(keep_forking) { meddler = start_thread(fork_children); }

STEP(calm) {
  is_calm = true;
  pthread_join(meddler, NULL);
  EXPECT(changes > 0);
}

static atomic_bool is_discarding;

static void *discard_buffer(void *unused) {
  EXPECT(sched_setscheduler(0, SCHED_IDLE, &(struct sched_param){0}) == 0);
  is_discarding = true;
  CHECK(madvise(buffer.bytes, buffer.size, MADV_DONTNEED));
  return unused;
}

// Sends the buffer while a thread that gets the processor last is discarding it. Any bytes may come of that.
STEP(send_while_discarding) {
  is_discarding = false;
  pthread_t discarder = start_thread(discard_buffer);
  while (!is_discarding) usleep(200);
  EXPECT(write(current.fd, buffer.bytes, buffer.size) == (ssize_t)buffer.size);
  pthread_join(discarder, NULL);
}

STEP(skip_buffer) { EXPECT(recv(current.fd, buffer.bytes, buffer.size, MSG_WAITALL) == (ssize_t)buffer.size); }

// Unmaps the buffer, which a send must then refuse, and maps it again.
STEP(send_unmapped) {
  CHECK(munmap(buffer.bytes, buffer.size));
  EXPECT(write(current.fd, buffer.bytes, buffer.size) == -1 && errno == EFAULT);
  EXPECT(send(current.fd, buffer.bytes, buffer.size, MSG_DONTWAIT) == -1 && errno == EFAULT);
  map_pages(buffer.bytes, buffer.size);
}
