// splice and sendfile take many steps on a lane. Whatever other threads do in between, each is still one call.
#include <dirent.h>
#include <netinet/tcp.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "../suite.h"

enum { FILE_SIZE = MIB, PIPE_SIZE = 64 * KIB, ROUNDS = 40 };

static int ends[2], file;
static off_t offset;

static long splice_to_pipe(struct task *task) { return splice(task->fd, NULL, ends[1], NULL, 5, 0); }

static long splice_from_pipe(struct task *task) { return splice(ends[0], NULL, task->fd, NULL, PIPE_SIZE, 0); }

static long send_file(struct task *task) { return sendfile(task->fd, file, &offset, FILE_SIZE); }

static long send_file_from_its_position(struct task *task) { return sendfile(task->fd, file, NULL, FILE_SIZE); }

static void show_pipe(int fd) {
  char bytes[64];
  await_events(fd, POLLIN | POLLHUP);
  show_bytes(bytes, SHOW(read(fd, bytes, sizeof bytes)));
}

static void fill_pipe(void) {
  static const char block[PIPE_SIZE];
  MUST(write(ends[1], block, sizeof block));
}

static int new_file(size_t pattern_offset) {
  static unsigned char bytes[FILE_SIZE];
  int fd = MUST(memfd_create("file", 0));
  make_pattern(bytes, sizeof bytes, pattern_offset);
  MUST(pwrite(fd, bytes, sizeof bytes, 0));
  return fd;
}

// The file does not fit in its buffers.
static struct pair narrow_pair(void) {
  struct pair p = cold_pair();
  set_option(p.a, SOL_SOCKET, SO_SNDBUF, 64 * KIB);
  set_option(p.b, SOL_SOCKET, SO_RCVBUF, 64 * KIB);
  warm_up(p);
  return p;
}

static bool receives_pattern(int fd, size_t size) {
  static unsigned char bytes[FILE_SIZE], wanted[FILE_SIZE];
  make_pattern(wanted, size, 0);
  return recv(fd, bytes, size, MSG_WAITALL) == (ssize_t)size && memcmp(bytes, wanted, size) == 0;
}

// Each gives the number `fd` to the file of `other`.
static void reuse_by_close(int fd, int other) {
  MUST(close(fd));
  MUST(dup2(other, fd));
}

static void reuse_by_dup2(int fd, int other) { MUST(dup2(other, fd)); }

static void reuse_by_close_range(int fd, int other) {
  MUST(syscall(SYS_close_range, fd, fd, 0));
  MUST(dup2(other, fd));
}

static void reuse_by_fclose(int fd, int other) {
  fclose(fdopen(fd, (fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY ? "w" : "r"));
  MUST(dup2(other, fd));
}

static void (*const reuses[])(int, int) = {reuse_by_close, reuse_by_dup2, reuse_by_close_range, reuse_by_fclose};

static void reuse_socket(int fd, int other) {
  MUST(hang_up(fd));
  MUST(dup2(other, fd));
}

CASE(sendfile_keeps_its_socket_when_the_number_is_reused) {
  struct pair p = narrow_pair(), other = warm_pair();
  file = new_file(0);
  struct task *sender = start_blocked(send_file, p.a);
  reuse_socket(p.a, other.a);
  SHOW(receives_pattern(p.b, FILE_SIZE));
  SHOW(join(sender));
  show_recv(p.b, 64, 0);
  show_unread(other.b);
}

CASE(sendfile_keeps_its_file_when_the_number_is_reused) {
  struct pair p = narrow_pair();
  int other = new_file(1);
  for (size_t i = 0; i < COUNT(reuses); i++) {
    file = new_file(0);
    int copy = MUST(dup(file));
    struct task *sender = start_blocked(send_file_from_its_position, p.a);
    reuses[i](file, other);
    SHOW(receives_pattern(p.b, FILE_SIZE));
    SHOW(join(sender));
    SHOW(lseek(copy, 0, SEEK_CUR));
    SHOW(lseek(other, 0, SEEK_CUR));
  }
}

// Closing any copy of the descriptor would release it.
CASE(sendfile_leaves_the_files_record_lock_alone) {
  struct pair p = narrow_pair();
  struct flock lock = {.l_type = F_WRLCK};
  file = new_file(0);
  MUST(fcntl(file, F_SETLK, &lock));
  struct task *sender = start_blocked(send_file, p.a);
  SHOW(receives_pattern(p.b, FILE_SIZE));
  SHOW(join(sender));
  MUST(fcntl(file, F_OFD_GETLK, &lock));
  SHOW(lock.l_type == F_WRLCK);
}

CASE(splice_from_a_pipe_keeps_its_socket_when_the_number_is_reused) {
  struct pair p = warm_pair(), other = warm_pair();
  MUST(pipe(ends));
  struct task *sender = start_blocked(splice_from_pipe, p.a);
  reuse_socket(p.a, other.a);
  put(ends[1], "private");
  SHOW(join(sender));
  show_recv(p.b, 64, 0);
  show_recv(p.b, 64, 0);
  show_unread(other.b);
}

CASE(splice_to_a_full_pipe_keeps_its_socket_when_the_number_is_reused) {
  struct pair p = warm_pair(), other = warm_pair();
  MUST(pipe(ends));
  fill_pipe();
  deliver(p.a, p.b, "right");
  deliver(other.a, other.b, "wrong");
  struct task *receiver = start_blocked(splice_to_pipe, p.b);
  reuse_socket(p.b, other.b);
  drain(ends[0], PIPE_SIZE);
  SHOW(join(receiver));
  show_pipe(ends[0]);
  show_recv(other.b, 64, 0);
  show_recv(p.a, 64, 0);
}

CASE(splice_keeps_the_pipe_that_it_reads_when_the_number_is_reused) {
  struct pair p = warm_pair();
  int other[2];
  MUST(pipe(other));
  put(other[1], "wrong");
  for (size_t i = 0; i < COUNT(reuses); i++) {
    MUST(pipe(ends));
    struct task *sender = start_blocked(splice_from_pipe, p.a);
    reuses[i](ends[0], other[0]);
    await_asleep(sender);
    put(ends[1], "right");
    SHOW(join(sender));
    show_recv(p.b, 64, 0);
    SHOW(write(ends[1], "late", 4));
  }
  show_pipe(other[0]);
}

CASE(splice_keeps_the_pipe_that_it_writes_when_the_number_is_reused) {
  struct pair p = warm_pair();
  int other[2];
  MUST(pipe(other));
  for (size_t i = 0; i < COUNT(reuses); i++) {
    MUST(pipe(ends));
    struct task *receiver = start_blocked(splice_to_pipe, p.b);
    reuses[i](ends[1], other[1]);
    put(p.a, "right");
    SHOW(join(receiver));
    show_pipe(ends[0]);
    show_pipe(ends[0]);
  }
  show_unread(other[0]);
}

CASE(splice_that_waits_for_room_in_its_pipe_holds_no_bytes) {
  struct pair p = warm_pair();
  MUST(pipe(ends));
  fill_pipe();
  deliver(p.a, p.b, "first");
  struct task *receiver = start_blocked(splice_to_pipe, p.b);
  show_recv(p.b, 64, 0);
  deliver(p.a, p.b, "later");
  drain(ends[0], PIPE_SIZE);
  SHOW(join(receiver));
  show_pipe(ends[0]);
  show_unread(p.b);
}

CASE(splice_to_a_failed_socket_leaves_the_bytes_in_the_pipe) {
  struct pair p = warm_pair();
  catch_signal(SIGPIPE, 0);
  MUST(pipe(ends));
  reset(p.b, p.a);
  SHOW(splice(ends[0], NULL, p.a, NULL, 64, SPLICE_F_NONBLOCK));
  put(ends[1], "kept");
  SHOW(splice(ends[0], NULL, p.a, NULL, 64, 0));
  SHOW(splice(ends[0], NULL, p.a, NULL, 64, 0));
  SHOW(signals_caught);
  show_pipe(ends[0]);
}

// Any reader may get any part of the stream, so it is checked by how often each byte value comes.
enum { STREAM_SIZE = 2 * MIB };
static atomic_long balance[256];

static void tally(const unsigned char *bytes, long size, int sign) {
  long counts[256] = {0};
  for (long i = 0; i < size; i++) counts[bytes[i]] += sign;
  for (int value = 0; value < 256; value++) balance[value] += counts[value];
}

static long write_stream(struct task *task) {
  unsigned char bytes[2 * KIB];
  for (size_t done = 0; done < STREAM_SIZE; done += sizeof bytes) {
    make_pattern(bytes, sizeof bytes, done);
    tally(bytes, MUST(write(task->fd, bytes, sizeof bytes)), 1);
  }
  return STREAM_SIZE;
}

static long read_stream(struct task *task) {
  unsigned char bytes[3000];
  long total = 0;
  for (long count; (count = MUST(read(task->fd, bytes, sizeof bytes))) > 0; total += count) tally(bytes, count, -1);
  return total;
}

static long pump(int from, int to) {
  while (MUST(splice(from, NULL, to, NULL, 5000, 0)) > 0) continue;
  return 0;
}

static long pump_to_pipe(struct task *task) { return pump(task->fd, ends[1]); }

static long pump_from_pipe(struct task *task) { return pump(ends[0], task->fd); }

static bool is_balanced(void) {
  for (int value = 0; value < 256; value++)
    if (balance[value] != 0) return false;
  return true;
}

CASE(splices_share_a_socket_with_a_reader_and_a_pipe_with_a_writer) {
  struct pair p = warm_pair();
  MUST(pipe(ends));
  struct task *pumps[] = {start(pump_to_pipe, p.b), start(pump_to_pipe, p.b)};
  struct task *readers[] = {start(read_stream, p.b), start(read_stream, ends[0])};
  struct task *writers[] = {start(write_stream, p.a), start(write_stream, ends[1])};
  // The kernel's splice keeps the pipe locked while it waits for the socket, so that must end first.
  SHOW(join(writers[0]));
  MUST(shutdown(p.a, SHUT_WR));
  SHOW(join(writers[1]) + join(pumps[0]) + join(pumps[1]));
  MUST(close(ends[1]));
  SHOW(join(readers[0]) + join(readers[1]));
  SHOW(is_balanced());
}

CASE(splices_to_two_sockets_share_a_pipe_with_a_reader) {
  struct pair p = warm_pair(), q = warm_pair();
  MUST(pipe(ends));
  struct task *pumps[] = {start(pump_from_pipe, p.a), start(pump_from_pipe, q.a)};
  struct task *readers[] = {start(read_stream, p.b), start(read_stream, q.b), start(read_stream, ends[0])};
  SHOW(join(start(write_stream, ends[1])));
  MUST(close(ends[1]));
  SHOW(join(pumps[0]) + join(pumps[1]));
  MUST(shutdown(p.a, SHUT_WR) | shutdown(q.a, SHUT_WR));
  SHOW(join(readers[0]) + join(readers[1]) + join(readers[2]));
  SHOW(is_balanced());
}

// With no options the new connection starts on TCP, where the limit would refuse bytes that have left the pipe.
CASE(splice_to_a_socket_with_few_unsent_bytes_does_not_block) {
  static unsigned char bytes[PIPE_SIZE];
  warm_pair();
  struct pair p = cold_pair();
  size_t piped = 0, sent = 0;
  MUST(pipe(ends));
  set_option(p.b, SOL_SOCKET, SO_RCVBUF, 16 * KIB);
  set_option(p.a, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 64);
  MUST(fcntl(p.a, F_SETFL, O_NONBLOCK));
  await_events(p.a, POLLOUT);
  for (ssize_t count = 0; count >= 0; count = splice(ends[0], NULL, p.a, NULL, MIB, 0)) {
    if ((sent += count) < piped) continue;
    make_pattern(bytes, sizeof bytes, piped);
    piped += MUST(write(ends[1], bytes, sizeof bytes));
  }
  SHOW(errno == EAGAIN && unread(ends[0]) == (int)(piped - sent));
  SHOW(get_option(p.a, IPPROTO_TCP, TCP_NOTSENT_LOWAT));
  SHOW(receives_pattern(p.b, sent));
}

static long count_descriptors(void) {
  long count = 0;
  DIR *folder = opendir("/proc/self/fd");
  while (readdir(folder)) count++;
  closedir(folder);
  return count;
}

static long mapped_pages(void) {
  long pages = 0;
  FILE *status = fopen("/proc/self/statm", "r");
  if (fscanf(status, "%ld", &pages) != 1) abort();
  fclose(status);
  return pages;
}

static sigjmp_buf way_out;
static long (*call_to_leave)(struct task *);

static void jump(int number __attribute__((unused))) { siglongjmp(way_out, 1); }

static long call_until_jump(struct task *task) {
  if (sigsetjmp(way_out, 1)) return 0;
  for (;;) call_to_leave(task);
}

static struct task *start_to_jump(long (*call)(struct task *), int fd) {
  signal(SIGUSR1, jump);
  call_to_leave = call;
  return start_blocked(call_until_jump, fd);
}

static void end_by_jump(struct task *task) {
  pthread_kill(task->thread, SIGUSR1);
  join(task);
}

static void end_by_cancellation(struct task *task) {
  pthread_cancel(task->thread);
  join(task);
}

// libc's sendfile is no cancellation point.
static long send_file_cancellably(struct task *task) {
  pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
  return sendfile(task->fd, file, &(off_t){0}, FILE_SIZE);
}

// A thread or a lane that starts meanwhile takes memory once. A leak reaches a new peak in every round.
static void show_leaks(long (*call)(struct task *), int fd, void (*end)(struct task *), int peer) {
  static char block[FILE_SIZE];
  long descriptors = 0, peak = 0, peaks = 0;
  for (int round = -1; round < ROUNDS; round++) {
    if (round == 0) descriptors = count_descriptors();
    end(start_to_jump(call, fd));
    while (recv(peer, block, sizeof block, MSG_DONTWAIT) > 0) continue;
    long pages = mapped_pages();
    if (pages > peak) peak = pages, peaks++;
  }
  SHOW(count_descriptors() - descriptors < ROUNDS / 2);
  SHOW(peaks < ROUNDS / 2);
}

static void show_leaks_of_each_call(void (*end)(struct task *)) {
  struct pair p = narrow_pair();
  MUST(pipe(ends));
  file = new_file(0);
  show_leaks(splice_to_pipe, p.a, end, p.b);
  show_leaks(splice_from_pipe, p.a, end, p.b);
  fill_pipe();
  show_leaks(splice_to_pipe, p.a, end, p.b);
  show_leaks(send_file_cancellably, p.a, end, p.b);
}

CASE(calls_that_are_left_by_a_jump_leak_nothing) { show_leaks_of_each_call(end_by_jump); }

CASE(calls_that_are_cancelled_leak_nothing) { show_leaks_of_each_call(end_by_cancellation); }

CASE(a_call_that_is_left_closes_what_only_it_has_kept_open) {
  void (*const endings[])(struct task *) = {end_by_jump, end_by_cancellation};
  long (*const calls[])(struct task *) = {splice_from_pipe, task_recv};
  for (int i = 0; i < 4; i++) {
    struct pair p = warm_pair();
    MUST(pipe(ends));
    struct task *task = start_to_jump(calls[i / 2], p.a);
    MUST(hang_up(p.a) | close(ends[0]));
    await_asleep(task);
    endings[i % 2](task);
    await_events(p.b, POLLRDHUP);
    SHOW(write(ends[1], "late", 4));
  }
}

CASE(sendfile_has_moved_its_offset_when_a_handler_jumps_out) {
  struct pair p = narrow_pair();
  file = new_file(0);
  end_by_jump(start_to_jump(send_file, p.a));
  SHOW(offset > 0 && receives_pattern(p.b, offset));
  show_exchange(p);
}

CASE(a_signal_ends_or_restarts_a_splice_that_waits_for_its_pipe) {
  struct pair p = warm_pair();
  MUST(pipe(ends));
  set_timeout(p.a, SO_SNDTIMEO, 1);
  catch_signal(SIGUSR1, 0);
  struct task *sender = start_blocked(splice_from_pipe, p.a);
  pthread_kill(sender->thread, SIGUSR1);
  show_join(sender);
  catch_signal(SIGUSR1, SA_RESTART);
  sender = start_blocked(splice_from_pipe, p.a);
  pthread_kill(sender->thread, SIGUSR1);
  await_signals(2);
  await_asleep(sender);
  put(ends[1], "on");
  show_join(sender);
  show_recv(p.b, 64, 0);
}

CASE(the_sockets_time_out_ends_a_splice_and_a_sendfile) {
  struct pair p = narrow_pair();
  MUST(pipe(ends));
  file = new_file(0);
  set_timeout(p.a, SO_RCVTIMEO, BRIEF_MS);
  set_timeout(p.a, SO_SNDTIMEO, BRIEF_MS);
  SHOW(splice(p.a, NULL, ends[1], NULL, 64, 0));
  long sent = MUST(sendfile(p.a, file, &offset, FILE_SIZE));
  SHOW(sent == offset && sent < FILE_SIZE && receives_pattern(p.b, sent));
}

CASE(a_child_that_is_forked_during_a_splice_has_no_part_in_it) {
  struct pair p = warm_pair();
  int gate[2];
  MUST(pipe(ends) | pipe(gate));
  struct task *sender = start_blocked(splice_from_pipe, p.a);
  pid_t child = MUST(fork());
  if (child == 0) {
    MUST(close(ends[0]) | close(p.a) | close(gate[1]));
    _exit(read(gate[0], &(char){0}, 1));
  }
  put(ends[1], "parent");
  SHOW(join(sender));
  show_recv(p.b, 64, 0);
  MUST(close(ends[0]) | hang_up(p.a));
  await_events(ends[1], POLLERR);
  await_events(p.b, POLLRDHUP);
  MUST(close(gate[1]));
  SHOW(waitpid(child, NULL, 0) == child);
}

CASE(splice_and_sendfile_work_with_no_descriptor_to_spare) {
  struct pair p = narrow_pair();
  MUST(pipe(ends));
  file = new_file(0);
  allow_hand_back();
  struct task *receiver = start_blocked(splice_to_pipe, p.b);
  MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64}));
  int first_copy = MUST(dup(file));
  while (dup(file) >= 0) continue;
  put(p.a, "there");
  SHOW(join(receiver));
  SHOW(splice(ends[0], NULL, p.b, NULL, 64, 0));
  show_recv(p.a, 64, 0);
  struct task *sender = start(send_file, p.a);
  SHOW(receives_pattern(p.b, FILE_SIZE));
  SHOW(join(sender));
  // The report needs a number.
  closefrom(first_copy);
}

enum { WORDS = 200000, WORDS_AT_ONCE = 64 };

static long send_words(struct task *task) {
  for (uint64_t word = 0, block[WORDS_AT_ONCE]; word < WORDS;) {
    for (size_t i = 0; i < WORDS_AT_ONCE; i++) block[i] = word++;
    MUST(write(task->fd, block, sizeof block));
    if (word % (16 * WORDS_AT_ONCE) == 0) usleep(200);
  }
  return shutdown(task->fd, SHUT_WR);
}

// A read may end inside a word, so the bytes are only counted and added up.
static void add_up_by_splice(int fd, uint64_t totals[2]) {
  unsigned char bytes[8 * WORDS_AT_ONCE];
  MUST(pipe(ends));
  for (ssize_t count; (count = MUST(splice(fd, NULL, ends[1], NULL, sizeof bytes, 0)));) {
    totals[0] += MUST(read(ends[0], bytes, count));
    while (count--) totals[1] += bytes[count];
  }
}

CASE(two_processes_that_splice_from_one_socket_get_each_byte_once) {
  struct pair p = warm_pair();
  uint64_t(*totals)[2] = mmap(NULL, 2 * sizeof *totals, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  allow_hand_back();
  pid_t child = MUST(fork());
  struct task *sender = child ? start(send_words, p.a) : NULL;
  add_up_by_splice(p.b, totals[!child]);
  if (!child) _exit(0);
  SHOW(join(sender));
  MUST(waitpid(child, NULL, 0));
  SHOW(totals[0][0] + totals[1][0]);
  SHOW(totals[0][1] + totals[1][1]);
}
