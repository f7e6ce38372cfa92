// One end of a scripted TCP conversation: talk STEP...
// Each byte is a function of its offset in the stream, so `recv` notices any that is lost, doubled or foreign.
// It exits with 0 only if every step did exactly what it says. `steps`, at the bottom, lists them.
#include <err.h>
#include <errno.h>
#include <netdb.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(call) ({ __auto_type result_ = (call); if (result_ < 0) err(1, "%s", #call); result_; })

struct stream {
  int fd;
  size_t sent, received;
};

static struct stream current, previous;
static int listener, epoll_fd = -1;
static FILE *input, *output;
static char **script;

static char *next_word(void) {
  if (!*script) errx(2, "the script ends in the middle of a step");
  return *script++;
}

static size_t next_number(void) { return strtoul(next_word(), NULL, 10); }

static unsigned char byte_at(size_t offset) { return (offset + 1) * UINT64_C(0x9e3779b97f4a7c15) >> 56; }

static struct addrinfo *next_address(void) {
  struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
  char *host = next_word(), *port = next_word();
  if (getaddrinfo(host, port, &hints, &found)) errx(2, "bad address %s %s", host, port);
  return found;
}

static void use(int fd) {
  previous = current;
  current = (struct stream){.fd = fd};
}

static void await_edge(void) {
  struct epoll_event event;
  CHECK(epoll_wait(epoll_fd, &event, 1, -1));
}

static size_t send_some(const unsigned char *bytes, size_t size) {
  if (output) {
    if (fwrite(bytes, 1, size, output) != size || fflush(output)) err(1, "fwrite");
    return size;
  }
  if (epoll_fd < 0) return CHECK(write(current.fd, bytes, size));
  ssize_t count;
  while ((count = send(current.fd, bytes, size, MSG_DONTWAIT)) < 0 && errno == EAGAIN) await_edge();
  return CHECK(count);
}

static size_t receive_some(unsigned char *bytes, size_t size) {
  if (input) {
    size_t count = fread(bytes, 1, size, input);
    if (ferror(input)) err(1, "fread");
    return count;
  }
  if (epoll_fd < 0) return CHECK(read(current.fd, bytes, size));
  ssize_t count;
  while ((count = recv(current.fd, bytes, size, MSG_DONTWAIT)) < 0 && errno == EAGAIN) await_edge();
  return CHECK(count);
}

static void step_listen(void) {
  struct addrinfo *address = next_address();
  listener = CHECK(socket(address->ai_family, SOCK_STREAM, 0));
  CHECK(bind(listener, address->ai_addr, address->ai_addrlen));
  CHECK(listen(listener, 8));
}

static void step_accept(void) { use(CHECK(accept(listener, NULL, NULL))); }

static void step_connect(void) {
  struct addrinfo *address = next_address();
  use(CHECK(socket(address->ai_family, SOCK_STREAM, 0)));
  CHECK(connect(current.fd, address->ai_addr, address->ai_addrlen));
}

static void step_swap(void) {
  struct stream other = previous;
  previous = current;
  current = other;
}

static void step_send(void) {
  size_t size = next_number();
  unsigned char *bytes = malloc(size);
  for (size_t i = 0; i < size; i++) bytes[i] = byte_at(current.sent + i);
  for (size_t done = 0; done < size;) done += send_some(bytes + done, size - done);
  current.sent += size;
  free(bytes);
}

static void step_recv(void) {
  size_t size = next_number();
  unsigned char *bytes = malloc(size);
  for (size_t done = 0, count; done < size; done += count) {
    count = receive_some(bytes + done, size - done);
    if (count == 0) errx(1, "the stream ends early, at offset %zu", current.received + done);
  }
  for (size_t i = 0; i < size; i++)
    if (bytes[i] != byte_at(current.received + i)) errx(1, "wrong byte at offset %zu", current.received + i);
  current.received += size;
  free(bytes);
}

static void step_eof(void) {
  unsigned char byte;
  if (receive_some(&byte, 1)) errx(1, "the stream goes on after offset %zu", current.received);
}

static void step_shutdown(void) { CHECK(shutdown(current.fd, SHUT_WR)); }

static void step_await(void) {
  for (char *path = next_word(); access(path, F_OK);) usleep(20000);
}

static void step_epoll(void) {
  epoll_fd = CHECK(epoll_create1(0));
  CHECK(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, current.fd, &(struct epoll_event){.events = EPOLLIN | EPOLLOUT | EPOLLET}));
}

static void step_stdio(void) {
  if (!(input = fdopen(current.fd, "r")) || !(output = fdopen(CHECK(dup(current.fd)), "w"))) err(1, "fdopen");
}

static int child_status(void) {
  int status;
  CHECK(wait(&status));
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static void step_fork(void) {
  if (CHECK(fork()) == 0) return;
  CHECK(close(current.fd));
  exit(child_status());
}

static void step_fork_idle(void) {
  if (CHECK(fork()) == 0) exit(close(current.fd));
  if (child_status()) errx(1, "the idle child failed");
}

static void step_exec(void) {
  char state[3][24], *argv[128] = {"talk", "resume", state[0], state[1], state[2]};
  sprintf(state[0], "%d", current.fd);
  sprintf(state[1], "%zu", current.sent);
  sprintf(state[2], "%zu", current.received);
  for (size_t i = 5; *script && i < 127; i++) argv[i] = next_word();
  CHECK(execv("/proc/self/exe", argv));
}

static void step_unload(void) { CHECK(unsetenv("LD_PRELOAD")); }

static void step_resume(void) {
  current.fd = next_number();
  current.sent = next_number();
  current.received = next_number();
}

static const struct step {
  const char *name;
  void (*run)(void);
} steps[] = {
    {"listen", step_listen},        // ADDRESS PORT
    {"accept", step_accept},        //
    {"connect", step_connect},      // ADDRESS PORT
    {"swap", step_swap},            // Goes back to the connection before this one.
    {"send", step_send},            // SIZE, in one call if the socket takes it.
    {"recv", step_recv},            // SIZE
    {"eof", step_eof},              // Expects the end of the stream.
    {"shutdown", step_shutdown},    // Ends the outgoing stream.
    {"await", step_await},          // FILE: waits until it exists.
    {"epoll", step_epoll},          // From here on, waits by edge-triggered epoll.
    {"stdio", step_stdio},          // From here on, uses fread and fwrite.
    {"fork", step_fork},            // A child goes on, and the parent closes its copy.
    {"fork-idle", step_fork_idle},  // A child closes its copy, and the parent goes on.
    {"unload", step_unload},        // Keeps the preload from any later exec.
    {"exec", step_exec},            // A new image goes on.
    {"resume", step_resume},        // FD SENT RECEIVED: the first step after an exec.
    {NULL, NULL},
};

int main(int argc __attribute__((unused)), char **argv) {
  for (script = argv + 1; *script;) {
    const char *name = next_word();
    const struct step *step = steps;
    while (step->name && strcmp(step->name, name)) step++;
    if (!step->name) errx(2, "no step '%s'", name);
    step->run();
  }
}
