// Each conversation has a worker of its own, which holds it in one of these ways:
//   threads   one thread blocks in recv while another blocks in send
//   split     the same with two processes that share the socket after the first steps, as in rsync
//   turns     a process forks again and again, and each child takes a few steps before its parent goes on
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "chatter.h"

// The reader and the writer each have a copy. The reader posts whenever there is more to send.
struct duplex {
  struct conversation reader, writer;
  sem_t requests;
  _Atomic size_t requested;
};

static void *shared_memory(size_t size) {
  void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) err(1, "mmap");
  return memory;
}

static void await_child(pid_t child) {
  int status;
  CHECK(waitpid(child, &status, 0));
  if (status) errx(1, "a child ended with status %#x", status);
}

static void sit_out_thought(const struct conversation *talk) {
  int64_t left = talk->thinks_until - now_us();
  if (left > 0) usleep(left);
}

// Half of the calls wait in poll first, and the others block by themselves.
static int flags_after_wait(struct conversation *talk, short event) {
  if (below(talk, 2)) return 0;
  struct pollfd entry = {talk->fd, event, 0};
  if (!CHECK(poll(&entry, 1, STALL_SECONDS * 1000))) fail(talk, "the conversation hangs in poll");
  // Only the writer knows of its shutdown.
  check_events(talk, entry.revents & ~(talk->ending == CLIENT_SHUTS_DOWN && !settings.is_server ? POLLHUP : 0));
  return MSG_DONTWAIT;
}

static void *read_all(void *argument) {
  struct duplex *duplex = argument;
  struct conversation *talk = &duplex->reader;
  // With this, the conversation is over once the reading is.
  talk->sent = talk->total;
  while (!is_over(talk)) {
    if (receive_some(talk, flags_after_wait(talk, POLLIN)) == REFUSED) fail(talk, "a read finds nothing after poll");
    sit_out_thought(talk);
    duplex->requested = talk->requested;
    sem_post(&duplex->requests);
  }
  return NULL;
}

static void write_all(struct duplex *duplex) {
  struct conversation *talk = &duplex->writer;
  while (talk->sent < talk->total) {
    if ((talk->requested = duplex->requested) == talk->sent)
      sem_wait(&duplex->requests);
    else if (send_some(talk, flags_after_wait(talk, POLLOUT)) == REFUSED)
      fail(talk, "a send is refused after poll");
  }
}

static void take_steps(struct conversation *talk) {
  for (size_t steps = 1 + below(talk, (size_t)2 << below(talk, 7)); steps > 0 && !is_over(talk); steps--) {
    sit_out_thought(talk);
    struct pollfd entry = {talk->fd, wishes(talk), 0};
    if (!CHECK(poll(&entry, 1, STALL_SECONDS * 1000))) fail(talk, "the conversation hangs in poll");
    check_events(talk, entry.revents);
    if (entry.revents & POLLOUT && send_some(talk, MSG_DONTWAIT) == REFUSED) fail(talk, "a send is refused after poll");
    if (entry.revents & POLLIN && receive_some(talk, 0) == REFUSED) fail(talk, "a read finds nothing after poll");
  }
}

static struct duplex *new_duplex(struct conversation talk) {
  struct duplex *duplex = shared_memory(sizeof *duplex);
  duplex->reader = duplex->writer = talk;
  duplex->requested = duplex->reader.requested;
  CHECK(sem_init(&duplex->requests, true, 0));
  return duplex;
}

static void by_threads(int fd) {
  struct duplex *duplex = new_duplex(begin(fd));
  pthread_t reader;
  if ((errno = pthread_create(&reader, NULL, read_all, duplex))) err(1, "pthread_create");
  write_all(duplex);
  pthread_join(reader, NULL);
  finish(&duplex->reader);
  munmap(duplex, sizeof *duplex);
}

// Half of the conversations are shared late, so that a lane has had the time to come. Both ends know the total.
static struct conversation begin_alone(int fd) {
  struct conversation talk = begin(fd);
  do take_steps(&talk);
  while (talk.total % 2 && talk.received < talk.total / 4 * 3);
  return talk;
}

static void by_split(int fd) {
  struct conversation talk = begin_alone(fd);
  struct duplex *duplex = new_duplex(talk);
  pid_t reader = CHECK(fork());
  if (reader == 0) {
    alarm(STALL_SECONDS);
    read_all(duplex);
    exit(0);
  }
  write_all(duplex);
  bool closes_early = below(&duplex->writer, 2);
  if (closes_early) finish(&duplex->writer);
  await_child(reader);
  if (!closes_early) finish(&duplex->reader);
  munmap(duplex, sizeof *duplex);
}

static void by_turns(int fd) {
  struct conversation *talk = shared_memory(sizeof *talk);
  for (*talk = begin_alone(fd); !is_over(talk); take_steps(talk)) {
    pid_t child = CHECK(fork());
    if (child == 0) {
      alarm(STALL_SECONDS);
      take_steps(talk);
      exit(0);
    }
    await_child(child);
  }
  finish(talk);
  munmap(talk, sizeof *talk);
}

static void work(void (*hold)(int fd)) {
  while (!is_time_up()) {
    int fd = next_connection();
    alarm(STALL_SECONDS);
    hold(fd);
    alarm(0);
  }
  exit(0);
}

bool run_workers(const char *name) {
  static const struct {
    const char *name;
    void (*hold)(int fd);
  } ways[] = {{"threads", by_threads}, {"split", by_split}, {"turns", by_turns}};
  size_t way = 0;
  while (strcmp(ways[way].name, name))
    if (++way == COUNT(ways)) return false;
  for (size_t i = 0; i < settings.width; i++)
    if (CHECK(fork()) == 0) work(ways[way].hold);
  for (size_t i = 0; i < settings.width; i++) await_child(-1);
  return true;
}
