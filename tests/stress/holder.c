// A process that has the socket. It sleeps until its turn, and then takes steps until it gives the turn away.
#include <netinet/tcp.h>
#include <spawn.h>

#include "../programs/rights.h"
#include "stress.h"

int self = NOBODY;
static int fd = -1, listener = -1;

static void listen_on_any_port(void) {
  union address address = board->address;
  address.v4.sin_port = 0;  // The port is at the same place in both families.
  listener = CHECK(socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  CHECK(bind(listener, &address.any, sizeof address));
  CHECK(listen(listener, 1));
}

static int accept_client(void) {
  union address address;
  if (listener < 0) listen_on_any_port();
  CHECK(getsockname(listener, &address.any, &(socklen_t){sizeof address}));
  board->port = address.v4.sin_port;
  return CHECK(accept(listener, NULL, NULL));
}

static int dial_server(void) {
  union address address = board->address;
  address.v4.sin_port = board->port;
  int client = CHECK(socket(address.any.sa_family, SOCK_STREAM, 0));
  CHECK(connect(client, &address.any, sizeof address));
  return client;
}

static void open_socket(void) {
  // The children from the conversation before.
  while (reap_child() > 0) continue;
  fd = board->end == SERVER ? accept_client() : dial_server();
  CHECK(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
}

// Sets the environment for a program that is this holder, and gives its arguments.
static char **prepare_program(int holder, int inherited, bool has_library) {
  static char words[2][16], *argv[] = {"stress", "hold", words[0], words[1], NULL};
  snprintf(words[0], sizeof words[0], "%d", holder);
  snprintf(words[1], sizeof words[1], "%d", inherited);
  const char *library = getenv(SAVED_PRELOAD);
  CHECK(has_library && library ? setenv("LD_PRELOAD", library, true) : unsetenv("LD_PRELOAD"));
  // With one seed for all, churn would make the same choices in every holder.
  if (getenv("SIDELANE_CHURN")) {
    char seed[24];
    struct recipe recipe = board->plan.recipe;
    snprintf(seed, sizeof seed, "%lu", recipe.seed + (2 * recipe.number + board->end) * MOST_HOLDERS + holder);
    CHECK(setenv("SIDELANE_CHURN", seed, true));
  }
  return argv;
}

static pid_t start_program(char **argv, enum route route) {
  pid_t child;
  if (route == BY_FORK_EXEC) child = fork();
  else if (route == BY_VFORK) child = vfork();
  else if ((errno = posix_spawn(&child, SELF, NULL, NULL, argv, environ))) child = -1;
  if (child == 0) _exit(execv(SELF, argv));
  return CHECK(child);
}

void start_holder(int holder, int inherited, enum route route, bool has_library) {
  board->holders[holder].pid = start_program(prepare_program(holder, inherited, has_library), route);
}

static void give(const struct step *step) {
  struct holder *heir = &board->holders[step->holder];
  if (step->route == BY_FORK) {
    pid_t child = CHECK(fork());
    if (child == 0) hold(step->holder, fd);
    heir->pid = child;
  } else if (step->route == BY_RIGHTS) {
    if (!heir->pid) {
      CHECK(fcntl(fd, F_SETFD, FD_CLOEXEC));
      start_holder(step->holder, -1, BY_SPAWN, step->has_library);
      CHECK(fcntl(fd, F_SETFD, 0));
    }
    CHECK(carry(COURIER_OUT, fd));
  } else {
    start_holder(step->holder, fd, step->route, step->has_library);
  }
}

static void give_turn(int holder) {
  board->standing.step++;
  if (holder == NOBODY) conclude(DONE, "done");
  else CHECK(sem_post(&board->holders[holder].turn));
}

// The successor runs beside the departure, unless its next step is to wait for that.
static void leave(const struct step *step) {
  bool is_last_close = step->departure == BY_CLOSE && step->holder == NOBODY;
  if (!is_last_close) give_turn(step->holder);
  switch (step->departure) {
    case BY_CLOSE: CHECK(close(fd)); break;
    case BY_EXIT: exit(0);
    case BY_BARE_EXIT: _exit(0);
    case BY_SIGKILL: raise(SIGKILL); break;
    case BY_SIGTERM: raise(SIGTERM); break;
  }
  fd = -1;
  if (is_last_close) give_turn(NOBODY);
}

// Gives whether this holder still has the turn. The step is a copy, since the next plan may come before a close returns.
static bool take(struct step step) {
  if (fd < 0 && step.action != OPEN) fd = CHECK(carry(COURIER_IN, -1));
  switch (step.action) {
    case OPEN: open_socket(); break;
    case SEND:
    case RECEIVE:
    case ASK:
    case ANSWER: transfer(fd, &step); break;
    case CANCEL: cancel_a_wait(fd, &step); break;
    case SHUT_DOWN:
      if (shutdown(fd, SHUT_WR) < 0) fail_call("shutdown");
      break;
    case READ_END: read_end(fd, step.call); break;
    case PAUSE: pause_for(step.pause_us); break;
    case AWAIT_PEER:
      while (!board->is_peer_done) usleep(500);
      break;
    case GIVE: give(&step); break;
    case EXEC:
      give_turn(self);
      CHECK(execv(SELF, prepare_program(self, fd, step.has_library)));
      break;
    case YIELD: give_turn(step.holder); return false;
    case LEAVE: leave(&step); return false;
    case KILL: CHECK(kill(board->holders[step.holder].pid, SIGKILL)); break;
    case OUTLIVE: has_ended(board->holders[step.holder].pid, -1); break;
    case STOP:
    case DRAIN: break;
  }
  board->standing.step++;
  return true;
}

static struct step next_step(void) {
  while (board->plan.steps[board->standing.step].end != board->end) board->standing.step++;
  return board->plan.steps[board->standing.step];
}

void hold(int holder, int inherited) {
  self = holder;
  fd = inherited;
  // The giver notes this too, but a referee that clears up may kill it first.
  board->holders[self].pid = getpid();
  for (;;) {
    CHECK(TEMP_FAILURE_RETRY(sem_wait(&board->holders[self].turn)));
    if (board->standing.outcome == DONE) exit(0);
    while (take(next_step())) continue;
  }
}
