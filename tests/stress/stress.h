// Seeded conversations whose sockets move from process to process, amid kills, stops and drains.
//
// Each end of a conversation has a referee, which runs without the library and never has the socket. The processes that
// have it are holders. They take turns at their end's steps of a plan, and keep their place on a board in shared memory.
// The two referees talk over a TCP connection of their own.
#pragma once
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define CHECK(call) ({ __auto_type result_ = (call); if (result_ < 0) fail("%s: %m", #call); result_; })
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define SELF "/proc/self/exe"
// Where LD_PRELOAD is kept for the holders that are to have the library.
#define SAVED_PRELOAD "STRESS_PRELOAD"

enum { MOST_STEPS = 512, MOST_HOLDERS = 8, NOBODY = -1, LARGEST_PIECE = 1 << 20 };
// Every holder inherits the board's memory file, and the two ends of the unix socket for SCM_RIGHTS.
enum { BOARD_FD = 20, COURIER_IN, COURIER_OUT };

enum end { SERVER, CLIENT };

static inline enum end other(enum end end) { return end == SERVER ? CLIENT : SERVER; }

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

// plan.c

enum action {
  OPEN,
  // These move `size` bytes in pieces, with a pause before each. ASK and ANSWER do so in both directions, in turn.
  SEND,
  RECEIVE,
  ASK,
  ANSWER,
  // Cancels a thread that waits for bytes, when none can come.
  CANCEL,
  SHUT_DOWN,
  READ_END,
  PAUSE,
  // Waits until the other end has taken all its steps.
  AWAIT_PEER,
  // Lets `holder` have the socket too.
  GIVE,
  EXEC,
  // These two give the turn to `holder`. The last to leave gives it to NOBODY.
  YIELD,
  LEAVE,
  KILL,
  OUTLIVE,
  // The referee does these to `holder` for the length of a pause, while the steps go on.
  STOP,
  DRAIN,
};

// The ways to send, receive or wait. A send cannot peek, and a receive cannot use sendfile.
enum call { BY_BLOCKING, BY_VECTOR, BY_POLL, BY_EPOLL, BY_SPLICE, BY_SENDFILE, BY_PEEK };
enum route { BY_FORK, BY_FORK_EXEC, BY_VFORK, BY_SPAWN, BY_RIGHTS, ROUTES };
enum departure { BY_CLOSE, BY_EXIT, BY_BARE_EXIT, BY_SIGKILL, BY_SIGTERM };
// The resets that a kill may cause.
enum excuse { NO_RESET, PEERS_RESET, ANY_RESET };

struct step {
  enum end end;
  enum action action;
  // The holder that takes the step, and the one that it concerns.
  int actor, holder;
  union {
    enum call call;
    enum route route;
    enum departure departure;
  };
  // Whether a new program gets the library.
  bool has_library;
  enum excuse excuse;
  size_t size, piece, pause_us;
};

// All that decides a plan.
struct recipe {
  uint64_t seed, number;
  // Stretches every pause, for a bed on which a lane takes longer to come.
  size_t slowness;
  bool is_rdma;
};

// The steps of both ends, in an order in which they could be taken.
struct plan {
  struct recipe recipe;
  size_t length;
  struct step steps[MOST_STEPS];
  // Whether an end's first holder lives on with the library, and so can open the next conversation.
  bool keeps_first_holder[2];
};

void make_plan(struct plan *plan, struct recipe recipe);

// board.c

enum outcome { GOING, DONE, RESET, FAILED };

// How far one end has come.
struct standing {
  _Atomic enum outcome outcome;
  atomic_size_t step, sent, received;
  bool has_left_tcp;
  char complaint[200];
};

union address {
  struct sockaddr any;
  struct sockaddr_in v4;
  struct sockaddr_in6 v6;
};

extern struct board {
  enum end end;
  struct plan plan;
  struct standing standing;
  // The server's address. Its first holder picks the port.
  union address address;
  _Atomic in_port_t port;
  atomic_bool is_peer_done;
  struct holder {
    // Nobody reaps a holder during a conversation, so this cannot come to name another process.
    _Atomic pid_t pid;
    sem_t turn;
  } holders[MOST_HOLDERS];
} *board;

void create_board(void);
void map_board(void);
// Records how this end's conversation has ended, unless something else has ended it already.
__attribute__((format(printf, 2, 3))) void conclude(enum outcome outcome, const char *format, ...);
// Ends the conversation. A holder then keeps its socket, so that the peer sees no effect of the failure.
__attribute__((format(printf, 1, 2))) _Noreturn void fail(const char *format, ...);
// As `fail`, for a call on the socket. A reset is left for the referee to judge.
_Noreturn void fail_call(const char *name);
// Reaps one child that has ended, and gives what waitpid does. A crash fails the conversation.
pid_t reap_child(void);
bool has_ended(pid_t pid, int timeout_ms);
int64_t now_us(void);
void pause_for(size_t microseconds);

// holder.c

// This process's number among the holders, or NOBODY.
extern int self;

_Noreturn void hold(int holder, int fd);
// Starts a program that is this holder. It has inherited the socket as `fd`, unless that is negative.
void start_holder(int holder, int fd, enum route route, bool has_library);

// transfers.c

void transfer(int fd, const struct step *step);
void read_end(int fd, enum call call);
void cancel_a_wait(int fd, const struct step *step);

// referee.c

struct result {
  struct standing ends[2];
  bool is_right;
};

// Has a conversation with the referee at the other end of `control`. Gives false if that has gone.
bool referee_as_server(int control);
struct result referee_as_client(int control, struct recipe recipe);
// Kills whatever holders there are.
void clear_holders(void);

// meddling.c

void meddle(const struct step *step);

// report.c

void report_failure(const struct result *result);
