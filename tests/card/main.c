// The fabric's own process: it runs a command, and does for that what a kernel would.
//   card-fabric run PROFILE FOLDER COMMAND...   in an empty FOLDER, which ought to be in memory
//   card-fabric release PROFILE                 prints the profile's release of rdma-core
//   card-fabric counts FOLDER                   prints the counts so far as JSON
//   card-fabric cut|stall|heal FOLDER           loses every request, holds up new queue pairs, or ends both
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "exchange.h"

#define CHECK(call)                       \
  ({                                      \
    __auto_type result_ = (call);         \
    if (result_ < 0) err(1, "%s", #call); \
    result_;                              \
  })

enum { SOCKETS = 1 << 16, RETRY_TIME = 1000000 };

struct fabric *fabric;
static const char *folder;
// What each socket stands for. It lives as long as any process has its other end.
static struct { uint32_t context, channel; } owners[SOCKETS];
static int highest_socket;
static struct late_chime {
  struct chime chime;
  uint64_t send_at;
} * chimes;
static size_t chime_count;

int socket_of_channel(uint32_t channel) {
  for (int socket = 0; channel && socket <= highest_socket; socket++)
    if (owners[socket].channel == channel) return socket;
  return -1;
}

void tell(int socket, const struct note *note) { send(socket, note, sizeof *note, MSG_NOSIGNAL | MSG_DONTWAIT); }

static void free_context(uint32_t context) {
  for (size_t i = 0; i < PAIRS; i++) {
    if (fabric->pairs[i].owner != context) continue;
    char name[16];
    sprintf(name, "%zu", i);
    _Atomic uint64_t *gate = map_file(folder, name, sizeof *gate, 0);
    if (gate) {
      *gate &= ~GATE_OPEN;
      munmap(gate, sizeof *gate);
    }
    unlink(name);
    fabric->pairs[i].owner = 0;
    fabric->live_pairs--;
  }
  for (size_t i = 0; i < MIN(KEYS, fabric->key_cursor + 1); i++)
    if (fabric->keys[i].owner == context) fabric->keys[i].owner = fabric->keys[i].value = 0;
  for (size_t i = 0; i < MIN(BELLS, fabric->bell_cursor + 1); i++)
    if (fabric->bells[i].owner == context) fabric->bells[i].owner = 0;
  for (size_t i = 0; i < KINDS_OF_COUNT; i++)
    fabric->contexts[0].counts[i] += atomic_exchange(&fabric->contexts[context].counts[i], 0);
  fabric->contexts[context].owner = 0;
}

static void free_socket(int socket) {
  if (owners[socket].context) free_context(owners[socket].context);
  end_calls_of(socket);
  for (size_t i = 0; owners[socket].channel && i < SPACES * PORTS; i++)
    if (fabric->ports[i].owner == owners[socket].channel) fabric->ports[i].owner = fabric->ports[i].listener = 0;
  owners[socket].context = owners[socket].channel = 0;
  close(socket);
}

static void read_notes(int socket) {
  struct note note;
  ssize_t size;
  // A process that leaves events unread resets its socket, and that is reported ahead of its last notes.
  while ((size = recv(socket, &note, sizeof note, MSG_DONTWAIT)) > 0 || (size < 0 && errno == ECONNRESET)) {
    if (size < 0) continue;
    if (note.kind == OWN_CONTEXT) {
      owners[socket].context = note.name;
    } else if (note.kind == OWN_CHANNEL) {
      owners[socket].channel = note.name;
      tell(socket, &note);
    } else if (note.kind == RING_LATER) {
      chimes = realloc(chimes, ++chime_count * sizeof *chimes);
      chimes[chime_count - 1] = (struct late_chime){{note.name, note.time}, note.time};
    } else if (note.kind == EVENT) {
      tell(socket, &note);
    } else {
      handle_call(socket, &note);
    }
  }
  if (size == 0) free_socket(socket);
}

// Gives the time of the next.
static uint64_t send_chimes(int sender) {
  uint64_t time = now(), next = UINT64_MAX;
  for (size_t i = chime_count; i-- > 0;) {
    struct late_chime *late = &chimes[i];
    if (late->send_at <= time && !send_chime(sender, fabric, late->chime) && errno == EAGAIN)
      late->send_at = time + RETRY_TIME;
    if (late->send_at <= time || fabric->bells[late->chime.bell].due != late->chime.time)
      *late = chimes[--chime_count];
    else
      next = MIN(next, late->send_at);
  }
  return next;
}

static void watch(int set, int fd) {
  CHECK(epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}));
}

// Gives the command's exit status. Signals for this process go to the command.
static int serve(int listener, int signals, pid_t command) {
  int set = CHECK(epoll_create1(0)), sender = CHECK(socket(AF_UNIX, SOCK_DGRAM, 0)), status;
  watch(set, listener);
  watch(set, signals);
  for (;;) {
    uint64_t next = send_chimes(sender), time = now(), pause = MIN(MAX(next, time) - time, 999999999);
    struct epoll_event event;
    if (epoll_pwait2(set, &event, 1, next == UINT64_MAX ? NULL : &(struct timespec){0, pause}, NULL) != 1) continue;
    if (event.data.fd == listener) {
      int socket = CHECK(accept(listener, NULL, NULL));
      highest_socket = MAX(highest_socket, socket);
      watch(set, socket);
    } else if (event.data.fd == signals) {
      struct signalfd_siginfo signal;
      CHECK(read(signals, &signal, sizeof signal));
      if (signal.ssi_signo != SIGCHLD) kill(command, signal.ssi_signo);
      if (waitpid(command, &status, WNOHANG) > 0)
        return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    } else {
      read_notes(event.data.fd);
    }
  }
}

static int option(const char *name) { return atoi(getenv(name) ?: "0"); }

#define AS_TEXT(name) #name,

static enum fault find_fault(const char *name) {
  static const char *names[] = {"", FAULTS(AS_TEXT)};
  for (size_t i = 0; i < sizeof names / sizeof *names; i++)
    if (strcmp(names[i], name) == 0) return i;
  errx(2, "no fault '%s'", name);
}

static int run(const struct profile *profile, char **command) {
  if (!(fabric = map_file(folder, "fabric", sizeof *fabric, O_CREAT | O_EXCL))) err(1, "%s", folder);
  fabric->profile = *profile;
  fabric->fault = find_fault(getenv("CARD_FAULT") ?: "");
  fabric->moves_large_payloads = !option("CARD_SKIP_LARGE");
  fabric->has_old_kernel = option("CARD_OLD_KERNEL");
  fabric->lacks_localhost = option("CARD_NO_LOCALHOST");
  fabric->gigabits = option("CARD_GIGABITS") ?: 100;
  fabric->route_failures = option("CARD_ROUTE_FAILURES");
  CHECK(getrandom(&fabric->id, sizeof fabric->id, 0));

  struct sockaddr_un address;
  int listener = CHECK(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  CHECK(bind(listener, &address, name_socket(&address, fabric, 0)));
  CHECK(listen(listener, SOMAXCONN));
  sigset_t caught, before;
  sigemptyset(&caught);
  for (const int *signal = (int[]){SIGCHLD, SIGINT, SIGTERM, SIGHUP, 0}; *signal; signal++) sigaddset(&caught, *signal);
  sigprocmask(SIG_BLOCK, &caught, &before);
  pid_t child = CHECK(fork());
  if (child == 0) {
    sigprocmask(SIG_SETMASK, &before, NULL);
    execvp(command[0], command);
    err(127, "%s", command[0]);
  }
  struct rlimit limit;
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = MIN(limit.rlim_max, SOCKETS);
  CHECK(setrlimit(RLIMIT_NOFILE, &limit));
  CHECK(chdir(folder));
  return serve(listener, CHECK(signalfd(-1, &caught, 0)), child);
}

static int print_counts(void) {
  static const char *names[] = {COUNTS(AS_TEXT)};
  for (size_t kind = 0; kind < KINDS_OF_COUNT; kind++) {
    uint64_t sum = 0;
    // Counts move to the first entry, so it comes last.
    for (size_t i = MIN(CONTEXTS, fabric->context_cursor + 1); i-- > 0;) sum += fabric->contexts[i].counts[kind];
    printf("%s\"%s\": %" PRIu64, kind ? ", " : "{", names[kind], sum);
  }
  printf(", \"live_queue_pairs\": %u}\n", fabric->live_pairs);
  return 0;
}

int main(int argc, char **argv) {
  if (argc == 3 && strcmp(argv[1], "release") != 0) {
    if (!(fabric = map_file(argv[2], "fabric", sizeof *fabric, 0))) err(1, "%s", argv[2]);
    if (strcmp(argv[1], "counts") == 0) return print_counts();
    fabric->is_cut = strcmp(argv[1], "cut") == 0;
    fabric->is_stalled = strcmp(argv[1], "stall") == 0;
    return 0;
  }
  const struct profile *profile = argc > 2 ? find_profile(argv[2]) : NULL;
  if (!profile) errx(2, "no profile '%s'; there are: %s", argc > 2 ? argv[2] : "", profile_names());
  if (strcmp(argv[1], "release") == 0) return printf("%d\n", profile->release) < 0;
  if (argc < 5) errx(2, "usage: card-fabric run PROFILE FOLDER COMMAND...");
  folder = argv[3];
  return run(profile, argv + 4);
}
