// What the steps of a scripted conversation share. A step ends the program with status 1 unless it did what it says.
#pragma once
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define CHECK(call) ({ __auto_type result_ = (call); if (result_ < 0) err(1, "%s", #call); result_; })
#define COUNT(array) (sizeof(array) / sizeof *(array))

// main.c

struct step {
  const char *name;
  void (*run)(void);
  struct step *next;
};

// A script spells the name with hyphens.
#define STEP(name)                                                 \
  static void step_##name(void);                                   \
  __attribute__((constructor)) static void register_##name(void) { \
    static struct step step = {#name, step_##name, NULL};          \
    register_step(&step);                                          \
  }                                                                \
  static void step_##name(void)

void register_step(struct step *step);
void run_script(void);
// Takes these steps, and leaves the script where it was.
void run_steps(const char *words);
char *next_word(void);
size_t next_number(void);
// The steps that are left, as one argument for another `talk`.
char *rest_of_script(void);

// What `post` tells the test, besides the stream's offsets.
extern struct findings {
  const char *ending;
  size_t count;
} findings;

// connections.c

struct stream {
  int fd;
  size_t sent, received;
};

extern struct stream current, previous;
extern int listener;

struct addrinfo *next_address(void);
// Gives -1 when no descriptor is left.
int dial(const struct addrinfo *address);

// paths.c

void apply_path_option(int fd);

// transfers.c

// How `send` and `recv` reach the current socket. An escape may replace them.
extern ssize_t (*send_some)(const void *bytes, size_t size);
extern ssize_t (*receive_some)(void *bytes, size_t size);

void send_pattern(size_t size);
void receive_pattern(size_t size);

// bypasses.c

// Makes a system call that no hook sees. A failure is a negative errno.
extern long (*call_past_libc)(long number, long a, long b, long c, long d, long e);

// probes.c

// Exchanges bytes with an echoing peer until they avoid TCP, and gives whether they did in time.
bool reaches_lane(int fd, size_t seconds);
void record_probe(bool on_lane);
// Records it, and ends the peer's `answer`.
void end_probe(bool on_lane);

// processes.c

// Waits for a child, and gives its status as a shell would.
int child_status(void);
