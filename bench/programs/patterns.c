// One pattern of work between a client and a server that it forks. It prints its result as JSON.
//   patterns ADDRESS PORT NAME [FIRST [SECOND]]
// The table at the end says what each pattern's two numbers are.
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define CHECK(call) ({ __auto_type result_ = (call); if (result_ < 0) err(1, "%s", #call); result_; })

enum { MESSAGE = 64, CHUNK = 64 << 10, MOST_SOCKETS = 8192, BATCH = 64, WARMING_ROUNDS = 20 };
static const double WARM_UP_SECONDS = 0.25, MEASURED_SECONDS = 0.5;

static long first, second;
static struct sockaddr_in address = {.sin_family = AF_INET};
static int listener, sockets[MOST_SOCKETS], file, pipe_ends[2];
static char *buffer;
// What the client has moved and opened, for the check of the path.
static atomic_long payload, connections;

static double seconds_on(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static void compute(long microseconds) {
  if (microseconds == 0) return;
  double end = seconds_on(CLOCK_THREAD_CPUTIME_ID) + microseconds / 1e6;
  while (seconds_on(CLOCK_THREAD_CPUTIME_ID) < end) {}
}

static void start_thread(void *(*run)(void *), long argument) {
  pthread_t thread;
  if ((errno = pthread_create(&thread, NULL, run, (void *)argument))) err(1, "pthread_create");
}

static void send_all(int fd, const char *bytes, long size) {
  for (long done = 0; done < size;) done += CHECK(write(fd, bytes + done, size - done));
}

static bool receive_all(int fd, char *bytes, long size) {
  for (long done = 0, count; done < size; done += count)
    if ((count = read(fd, bytes + done, size - done)) <= 0) return false;
  return true;
}

static int without_delay(int fd) {
  CHECK(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
  return fd;
}

// Servers.

static int next_client(void) { return without_delay(CHECK(accept4(listener, NULL, NULL, SOCK_CLOEXEC))); }

static void echo_server(void) {
  for (int fd = next_client(); receive_all(fd, buffer, first); send_all(fd, buffer, first)) compute(second);
}

static void worker_server(void) {
  for (int fd = next_client(); receive_all(fd, buffer, first);) compute(second);
}

static void sink_server(void) {
  for (int fd = next_client(); read(fd, buffer, second) > 0;) {}
}

static void splice_server(void) {
  int fd = next_client(), nowhere = CHECK(open("/dev/null", O_WRONLY));
  CHECK(pipe(pipe_ends));
  for (long count; (count = splice(fd, NULL, pipe_ends[1], NULL, second, 0)) > 0;)
    CHECK(splice(pipe_ends[0], NULL, nowhere, NULL, count, 0));
}

static void *echo_messages(void *fd) {
  for (char message[MESSAGE]; receive_all((long)fd, message, MESSAGE); send_all((long)fd, message, MESSAGE))
    compute(second);
  close((long)fd);
  return NULL;
}

static void serial_server(void) {
  for (;;) echo_messages((void *)(long)next_client());
}

static void threaded_server(void) {
  for (;;) start_thread(echo_messages, next_client());
}

static void changing_server(void) {
  for (int fd = next_client(); receive_all(fd, buffer, first); send_all(fd, buffer, first))
    CHECK(syscall(SYS_setresuid, -1, getuid(), -1));
}

static void send_download(int fd, long size) {
  for (; size > 0; size -= CHUNK) send_all(fd, buffer, MIN(size, CHUNK));
}

static void download_server(void) {
  for (int fd;; close(fd))
    if (receive_all(fd = next_client(), buffer, MESSAGE)) send_download(fd, first);
}

static void answer(int fd) {
  char message[MESSAGE];
  send_all(fd, message, CHECK(read(fd, message, MESSAGE)));
}

static void poll_server(void) {
  static struct pollfd entries[MOST_SOCKETS];
  for (long i = 0; i < first; i++) entries[i] = (struct pollfd){.fd = next_client(), .events = POLLIN};
  while (CHECK(poll(entries, first, -1)))
    for (long i = 0; i < first; i++)
      if (entries[i].revents) answer(entries[i].fd);
}

static void select_server(void) {
  fd_set all;
  FD_ZERO(&all);
  for (long i = 0; i < first; i++) sockets[i] = next_client(), FD_SET(sockets[i], &all);
  for (fd_set ready = all; CHECK(select(FD_SETSIZE, &ready, NULL, NULL, NULL)); ready = all)
    for (long i = 0; i < first; i++)
      if (FD_ISSET(sockets[i], &ready)) answer(sockets[i]);
}

static void watch(int set, int operation, int fd, int flags) {
  CHECK(epoll_ctl(set, operation, fd, &(struct epoll_event){.events = EPOLLIN | flags, .data.fd = fd}));
}

static int set_of_clients(int flags) {
  int set = CHECK(epoll_create1(EPOLL_CLOEXEC));
  for (long i = 0; i < first; i++) watch(set, EPOLL_CTL_ADD, next_client(), flags);
  return set;
}

static void serve_events(int set, int milliseconds, void (*serve)(int set, int fd)) {
  struct epoll_event events[BATCH];
  for (int count = CHECK(epoll_wait(set, events, BATCH, milliseconds)); count--;) serve(set, events[count].data.fd);
}

static void answer_member(int set, int fd) { (void)set, answer(fd); }

static void epoll_server(void) {
  for (int set = set_of_clients(0);;) serve_events(set, -1, answer_member);
}

static void nested_server(void) {
  for (int set = set_of_clients(0); CHECK(poll(&(struct pollfd){.fd = set, .events = POLLIN}, 1, -1));)
    serve_events(set, 0, answer_member);
}

static void answer_outside(int set, int fd) {
  watch(set, EPOLL_CTL_DEL, fd, 0);
  answer(fd);
  watch(set, EPOLL_CTL_ADD, fd, 0);
}

static void adding_server(void) {
  for (int set = set_of_clients(0);;) serve_events(set, -1, answer_outside);
}

static void *take_one_shots(void *set) {
  for (struct epoll_event event; CHECK(epoll_wait((long)set, &event, 1, -1));) {
    answer(event.data.fd);
    watch((long)set, EPOLL_CTL_MOD, event.data.fd, EPOLLONESHOT);
  }
  return NULL;
}

static void one_shot_server(void) {
  long set = set_of_clients(EPOLLONESHOT);
  for (long i = 1; i < second; i++) start_thread(take_one_shots, set);
  take_one_shots((void *)set);
}

// Each request holds the size of its answer.
static void answer_crowd(int set, int fd) {
  long size;
  if (fd == listener) watch(set, EPOLL_CTL_ADD, next_client(), 0);
  else if (receive_all(fd, (char *)&size, sizeof size)) send_download(fd, size);
  else close(fd);
}

static void crowd_server(void) {
  int set = CHECK(epoll_create1(EPOLL_CLOEXEC));
  for (watch(set, EPOLL_CTL_ADD, listener, 0);;) serve_events(set, -1, answer_crowd);
}

// Clients. A step gives the number of operations that it has made.

static int dial(void) {
  int fd = CHECK(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  CHECK(connect(fd, (struct sockaddr *)&address, sizeof address));
  connections++;
  return without_delay(fd);
}

static void await_answer(int fd, char *bytes, long size) {
  if (!receive_all(fd, bytes, size)) errx(1, "the server has hung up");
  payload += size;
}

static void exchange(int fd, char *bytes, long size) {
  send_all(fd, bytes, size);
  await_answer(fd, bytes, size);
}

static void dial_none(void) {}

static void dial_one(void) { sockets[0] = dial(); }

static void dial_idle(void) {
  for (long i = 0; i < first; i++) sockets[i] = dial();
}

static void dial_many(void) {
  dial_idle();
  for (long i = 0; i < first * WARMING_ROUNDS; i++) exchange(sockets[i % first], buffer, MESSAGE);
  CHECK(pipe(pipe_ends));
}

static void dial_with_file(void) {
  dial_one();
  send_all(file = CHECK(memfd_create("file", 0)), buffer, first);
}

static void *hog(void *unused) {
  for (;;) compute(1000000);
  return unused;
}

static void dial_beside_hogs(void) {
  for (long i = 0; i < sysconf(_SC_NPROCESSORS_ONLN); i++) start_thread(hog, 0);
  dial_one();
}

static atomic_long exchanges;

static void *keep_asking(void *fd) {
  for (char message[MESSAGE] = {0};; exchanges++) exchange((long)fd, message, MESSAGE);
  return NULL;
}

static void dial_in_threads(void) {
  for (long i = 0; i < first; i++) start_thread(keep_asking, dial());
}

static long count_exchanges(void) { return usleep(5000), atomic_exchange(&exchanges, 0); }

static long ask(void) { return exchange(sockets[0], buffer, first), 1; }

static long ask_any(void) { return exchange(sockets[random() % first], buffer, MESSAGE), 1; }

static long ask_after_pause(void) { return usleep(second), ask_any(); }

static long ask_all(void) {
  for (long i = 0; i < first; i++) send_all(sockets[i], buffer, MESSAGE);
  for (long i = 0; i < first; i++) await_answer(sockets[i], buffer, MESSAGE);
  return first;
}

static long stream(void) {
  send_all(sockets[0], buffer, first);
  payload += first;
  return 1;
}

static long stream_pieces(void) {
  struct iovec pieces[UIO_MAXIOV];
  for (long i = 0; i < first; i++) pieces[i] = (struct iovec){buffer + i * MESSAGE, MESSAGE / 4};
  payload += CHECK(writev(sockets[0], pieces, first));
  return 1;
}

static long stream_file(void) {
  for (off_t offset = 0; offset < first;) payload += CHECK(sendfile(sockets[0], file, &offset, first - offset));
  return 1;
}

static long visit(void) {
  int fd = dial();
  for (long i = 0; i < first; i++) exchange(fd, buffer, MESSAGE);
  return close(fd), 1;
}

static long download(void) {
  int fd = dial();
  send_all(fd, buffer, MESSAGE);
  for (long count; (count = CHECK(read(fd, buffer, CHUNK)));) payload += count;
  return close(fd), 1;
}

// One connection of the crowd fetches a burst, and sometimes leaves and returns.
static long burst(void) {
  int *fd = &sockets[random() % first];
  long size = random() % 4 ? MESSAGE : 1 + random() % second;
  send_all(*fd, (char *)&size, sizeof size);
  await_answer(*fd, buffer, size);
  if (random() % 4 == 0) close(*fd), *fd = dial();
  return 1;
}

static long open_file(void) { return close(CHECK(open("/dev/null", O_RDONLY))), 1; }

static long fork_child(void) {
  if (CHECK(fork()) == 0) _exit(0);
  return CHECK(wait(NULL)), 1;
}

static long run_shell(void) { return CHECK(system(":")), 1; }

static void ignore(int number) { (void)number; }

static long take_signal(void) { return signal(SIGUSR1, ignore), raise(SIGUSR1), 1; }

static long poll_pipe(void) {
  send_all(pipe_ends[1], buffer, 1);
  CHECK(poll(&(struct pollfd){.fd = pipe_ends[0], .events = POLLIN}, 1, -1));
  return receive_all(pipe_ends[0], buffer, 1);
}

static const struct pattern {
  const char *name;
  void (*server)(void), (*prepare)(void);
  long (*step)(void);
} PATTERNS[] = {
    {"echo", echo_server, dial_one, ask},                           // bytes, the server's µs for each
    {"hogs", echo_server, dial_beside_hogs, ask},                   // the same, with a busy thread on each core
    {"user", changing_server, dial_one, ask},                       // bytes, with a change of user for each
    {"worker", worker_server, dial_one, stream},                    // bytes, the server's µs for each
    {"stream", sink_server, dial_one, stream},                      // bytes in a write, and in a read
    {"hogs-stream", sink_server, dial_beside_hogs, stream},         // the same
    {"splice", splice_server, dial_one, stream},                    // the same
    {"sendfile", sink_server, dial_with_file, stream_file},         // the same
    {"writev", sink_server, dial_one, stream_pieces},               // pieces in a write, bytes in a read
    {"requests", serial_server, dial_none, visit},                  // requests on each connection
    {"download", download_server, dial_none, download},             // bytes on each connection
    {"poll", poll_server, dial_many, ask_any},                      // connections, here and below
    {"select", select_server, dial_many, ask_any},
    {"epoll", epoll_server, dial_many, ask_any},
    {"epoll-all", epoll_server, dial_many, ask_all},
    {"nested", nested_server, dial_many, ask_any},
    {"re-add", adding_server, dial_many, ask_any},
    {"oneshot", one_shot_server, dial_many, ask_all},               // and the server's threads
    {"paced", epoll_server, dial_many, ask_after_pause},            // and µs between requests
    {"threads", threaded_server, dial_in_threads, count_exchanges}, // and the server's µs for each request
    {"crowd", crowd_server, dial_idle, burst},                      // and the bytes in the largest burst
    {"open", epoll_server, dial_many, open_file},
    {"fork", epoll_server, dial_many, fork_child},
    {"system", epoll_server, dial_many, run_shell},
    {"signal", epoll_server, dial_many, take_signal},
    {"pipe", epoll_server, dial_many, poll_pipe},
};

static long run_for(const struct pattern *pattern, double seconds) {
  long count = 0;
  for (double end = seconds_on(CLOCK_MONOTONIC) + seconds; seconds_on(CLOCK_MONOTONIC) < end;) count += pattern->step();
  return count;
}

static void measure(const struct pattern *pattern, pid_t server) {
  clockid_t servers_clock;
  if ((errno = clock_getcpuclockid(server, &servers_clock))) err(1, "clock_getcpuclockid");
  pattern->prepare();
  run_for(pattern, WARM_UP_SECONDS);
  double start = seconds_on(CLOCK_MONOTONIC), used = seconds_on(servers_clock) + seconds_on(CLOCK_PROCESS_CPUTIME_ID);
  long count = run_for(pattern, MEASURED_SECONDS);
  used = seconds_on(servers_clock) + seconds_on(CLOCK_PROCESS_CPUTIME_ID) - used;
  double seconds = seconds_on(CLOCK_MONOTONIC) - start;
  // Behind a slow reader, the end of a stream has not been sent yet.
  int queued = 0;
  if (sockets[0]) CHECK(ioctl(sockets[0], TIOCOUTQ, &queued));
  printf("{\"count\": %ld, \"seconds\": %f, \"processor_seconds\": %f, \"payload\": %ld, "
         "\"connections\": %ld}\n",
         count, seconds, used, payload - queued, (long)connections);
  fflush(stdout);
}

int main(int argc, char **argv) {
  const struct pattern *pattern = PATTERNS, *end = PATTERNS + sizeof PATTERNS / sizeof *PATTERNS;
  while (argc > 3 && pattern < end && strcmp(pattern->name, argv[3])) pattern++;
  if (argc < 4 || pattern == end || !inet_aton(argv[1], &address.sin_addr))
    errx(2, "usage: patterns ADDRESS PORT NAME [FIRST [SECOND]]");
  address.sin_port = htons(atoi(argv[2]));
  first = argc > 4 ? atol(argv[4]) : 0;
  second = argc > 5 ? atol(argv[5]) : 0;
  size_t size = MAX(first, second) + 2 * CHUNK;
  buffer = memset(malloc(size), 1, size);
  struct rlimit limit;
  CHECK(getrlimit(RLIMIT_NOFILE, &limit));
  CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}));
  listener = CHECK(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  CHECK(bind(listener, (struct sockaddr *)&address, sizeof address));
  CHECK(listen(listener, MOST_SOCKETS));
  pid_t server = CHECK(fork());
  if (server == 0) prctl(PR_SET_PDEATHSIG, SIGKILL), pattern->server(), _exit(0);
  close(listener);
  measure(pattern, server);
  // Neither end may see the other go, so the server stands still until the client's exit kills it.
  kill(server, SIGSTOP);
  _exit(0);
}
