// Random conversations, held by a program that takes every call at its word. It ends with status 1 at the first result
// that kernel TCP would not give.
#pragma once
#include <err.h>
#include <errno.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define CHECK(call) ({ __auto_type result_ = (call); if (result_ < 0) err(1, "%s", #call); result_; })
#define COUNT(array) (sizeof(array) / sizeof *(array))

// A conversation that stands still for this long has hung.
enum { STALL_SECONDS = 20 };

// main.c

extern struct settings {
  bool is_server, is_meddled_with;
  // How many conversations go on at once.
  size_t width;
  uint64_t seed;
  // Stretches every pause, for a bed on which a lane takes longer to come.
  size_t slowness;
  int listener;
  struct addrinfo *address;
} settings;

int64_t now_us(void);
// Whether a client has made its last connection.
bool is_time_up(void);
// Gives a blocking socket. A server must know that a connection waits.
int next_connection(void);
// Adds to the counts that the program prints at its end.
void count_conversation(size_t bytes, bool has_left_tcp);

// conversation.c

// The client sends `total` bytes in requests, and the server answers each byte with one.
struct conversation {
  int fd;
  uint64_t chance;
  enum { CLIENT_CLOSES, CLIENT_SHUTS_DOWN, SERVER_CLOSES } ending;
  size_t total, requested, sent, received;
  // It neither sends nor receives before this.
  int64_t thinks_until, last_progress;
  bool has_shut_down, has_seen_end;
};

enum outcome { MOVED, SHORT, REFUSED };

struct conversation begin(int fd);
size_t below(struct conversation *talk, size_t limit);
// POLLIN and POLLOUT, as far as it has a use for them now.
short wishes(struct conversation *talk);
enum outcome send_some(struct conversation *talk, int flags);
enum outcome receive_some(struct conversation *talk, int flags);
bool is_over(const struct conversation *talk);
void finish(struct conversation *talk);
// Fails for events that the conversation's state cannot explain.
void check_events(const struct conversation *talk, unsigned events);
void check_progress(const struct conversation *talk);
_Noreturn void fail(const struct conversation *talk, const char *what);

// loops.c and workers.c. Each gives false if it has no way of that name.

bool run_loop(const char *way);
bool run_workers(const char *way);
// The socket at this place of the loop, or -1.
int member_socket(size_t place);

// meddling.c

void start_meddling(void);
// A loop holds this lock except while it waits.
void lock_members(void);
void unlock_members(void);
