// Steps that take the socket where the hooks cannot follow. After each, the script goes on by the new route.
#include <spawn.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "../programs/rights.h"
#include "talk.h"

#define SELF "/proc/self/exe"

// A number that no script uses otherwise.
enum { SPARE_FD = 50 };

static FILE *input, *output;
static int pipe_ends[2];

// The arguments with which another `talk` goes on from here. `step` gets the socket by way of `fd`.
static char **successor(const char *step, int fd) {
  static char *argv[3] = {"talk"};
  CHECK(asprintf(&argv[1], "%s %d %zu %zu %s", step, fd, current.sent, current.received, rest_of_script()));
  return argv;
}

// FD SENT RECEIVED: the first step of a program that inherited the socket.
STEP(resume) {
  current.fd = next_number();
  current.sent = next_number();
  current.received = next_number();
}

// Keeps the preload from any later program.
STEP(unload) { CHECK(unsetenv("LD_PRELOAD")); }

#define EXEC_STEP(name, call)                      \
  STEP(name) {                                     \
    char **argv = successor("resume", current.fd); \
    CHECK(call);                                   \
  }

EXEC_STEP(exec, execv(SELF, argv))
EXEC_STEP(execve, execve(SELF, argv, environ))
EXEC_STEP(execvp, execvp("talk", argv))
EXEC_STEP(execvpe, execvpe("talk", argv, environ))
EXEC_STEP(execl, execl(SELF, argv[0], argv[1], NULL))
EXEC_STEP(execle, execle(SELF, argv[0], argv[1], NULL, environ))
EXEC_STEP(execlp, execlp("talk", argv[0], argv[1], NULL))
EXEC_STEP(fexecve, fexecve(open(SELF, O_RDONLY | O_CLOEXEC), argv, environ))
EXEC_STEP(execveat, execveat(AT_FDCWD, SELF, argv, environ, 0))
EXEC_STEP(syscall_execve, syscall(SYS_execve, SELF, argv, environ))

// PROGRAM: runs it with the socket for its input and output, as inetd does.
STEP(become) {
  char *program = next_word();
  CHECK(dup2(current.fd, STDIN_FILENO));
  CHECK(dup2(current.fd, STDOUT_FILENO));
  CHECK(execlp(program, program, NULL));
}

STEP(exec_fails) {
  if (execl("./missing", "missing", NULL) != -1 || errno != ENOENT) err(1, "execl");
}

static void leave_it_to_the_child(void) {
  CHECK(close(current.fd));
  exit(child_status());
}

static void vfork_onto(int fd) {
  char **argv = successor("resume", fd);
  pid_t child = vfork();
  if (child == 0) _exit(dup2(current.fd, fd) < 0 ? 126 : execv(SELF, argv));
  CHECK(child);
  leave_it_to_the_child();
}

STEP(vfork) { vfork_onto(current.fd); }

// With `cloexec` first, only the child's copy is inherited.
STEP(vfork_dup2) { vfork_onto(SPARE_FD); }

// As Python's subprocess does for `pass_fds`. The child closes all else first.
STEP(vfork_setfd) {
  char **argv = successor("resume", current.fd);
  pid_t child = vfork();
  if (child == 0) _exit(close_range(current.fd + 1, ~0U, 0) || fcntl(current.fd, F_SETFD, 0) ? 126 : execv(SELF, argv));
  CHECK(child);
  leave_it_to_the_child();
}

// The child shares this memory, and has descriptors of its own: it gives the socket's number to a pipe.
STEP(vfork_idle) {
  static volatile bool has_run;
  char told = 0;
  CHECK(pipe2(pipe_ends, O_NONBLOCK));
  pid_t child = vfork();
  if (child == 0) {
    has_run = true;
    _exit(dup2(pipe_ends[1], current.fd) < 0 || write(current.fd, "!", 1) != 1 || socket(AF_INET, SOCK_STREAM, 0) < 0);
  }
  CHECK(child);
  if (!has_run) errx(1, "the child of vfork has memory of its own");
  if (child_status() || read(pipe_ends[0], &told, 1) != 1 || told != '!') errx(1, "the child's byte missed its pipe");
}

STEP(posix_spawn) {
  if ((errno = posix_spawn(NULL, SELF, NULL, NULL, successor("resume", current.fd), environ))) err(1, "posix_spawn");
  leave_it_to_the_child();
}

STEP(posix_spawnp_dup2) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, current.fd, SPARE_FD);
  if ((errno = posix_spawnp(NULL, "talk", &actions, NULL, successor("resume", SPARE_FD), environ)))
    err(1, "posix_spawnp");
  leave_it_to_the_child();
}

static char *shell_command(void) {
  char *command;
  CHECK(asprintf(&command, "talk %s", successor("resume", current.fd)[1]));
  return command;
}

STEP(system) { exit(system(shell_command()) != 0); }

STEP(popen) {
  FILE *child = popen(shell_command(), "r");
  exit(!child || pclose(child) != 0);
}

// Runs a program that has no use for the socket.
STEP(system_idle) {
  if (system("true")) errx(1, "system failed");
}

// STEPS: a child that inherits the socket takes these, with commas for spaces. The script goes on meanwhile.
STEP(spawn) {
  char *argv[3] = {"talk"};
  CHECK(asprintf(&argv[1], "resume %d %zu %zu %s", current.fd, current.sent, current.received, next_word()));
  for (char *comma; (comma = strchr(argv[1], ','));) *comma = ' ';
  if ((errno = posix_spawn(NULL, SELF, NULL, NULL, argv, environ))) err(1, "posix_spawn");
}

// STATUS: waits for that child.
STEP(reap) {
  int status = child_status();
  if ((size_t)status != next_number()) errx(1, "the child has ended with %d", status);
}

// SENT RECEIVED: what another process has moved meanwhile.
STEP(skip) {
  current.sent += next_number();
  current.received += next_number();
}

// As a service manager starts a program for one connection: by descriptor 3, and with a copy that it keeps.
STEP(activate) {
  char **argv = successor("resume", 3), pid[16];
  if (CHECK(fork())) exit(child_status());
  snprintf(pid, sizeof pid, "%d", getpid());
  CHECK(setenv("LISTEN_PID", pid, true) | setenv("LISTEN_FDS", "1", true));
  if (current.fd != 3) CHECK(dup2(current.fd, 3) | close(current.fd));
  CHECK(execv(SELF, argv));
}

// LIBRARY: preloads it into any later program.
STEP(load) { CHECK(setenv("LD_PRELOAD", next_word(), true)); }

// Sends the socket by SCM_RIGHTS to a program that did not inherit it.
STEP(pass) {
  int courier[2];
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, courier));
  CHECK(fcntl(current.fd, F_SETFD, FD_CLOEXEC));
  if ((errno = posix_spawn(NULL, SELF, NULL, NULL, successor("collect", courier[1]), environ))) err(1, "posix_spawn");
  CHECK(carry(courier[0], current.fd));
  leave_it_to_the_child();
}

// Sends the socket to this very process, and goes on by the new descriptor. The old one is closed.
STEP(pass_to_self) {
  int courier[2], old = current.fd;
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, courier));
  CHECK(carry(courier[0], old));
  current.fd = CHECK(carry(courier[1], -1));
  CHECK(close(old));
}

// COURIER SENT RECEIVED: the other half of `pass`.
STEP(collect) {
  step_resume();
  current.fd = CHECK(carry(current.fd, -1));
}

static ssize_t send_by_stdio(const void *bytes, size_t size) {
  return fwrite(bytes, 1, size, output) == size && fflush(output) == 0 ? (ssize_t)size : -1;
}

// The kernel reports an error once, so one that follows some bytes is kept for the next call.
static ssize_t receive_by_stdio(void *bytes, size_t size) {
  static int error;
  size_t count = error ? 0 : fread(bytes, 1, size, input);
  if (!error && ferror(input)) error = errno;
  errno = error;
  return count == 0 && error ? -1 : (ssize_t)count;
}

STEP(stdio) {
  if (!(input = fdopen(current.fd, "r")) || !(output = fdopen(CHECK(dup(current.fd)), "w"))) err(1, "fdopen");
  send_some = send_by_stdio;
  receive_some = receive_by_stdio;
}

STEP(stdin) {
  CHECK(dup2(current.fd, STDIN_FILENO));
  input = stdin;
  receive_some = receive_by_stdio;
}

static void send_through(FILE *standard) {
  CHECK(dup2(current.fd, fileno(standard)));
  output = standard;
  send_some = send_by_stdio;
}

STEP(stdout) { send_through(stdout); }

STEP(stderr) { send_through(stderr); }

static ssize_t send_by_dprintf(const void *bytes, size_t size) {
  return dprintf(current.fd, "%.*s", (int)size, (const char *)bytes);
}

STEP(dprintf) {
  send_some = send_by_dprintf;
  CHECK(send_some("", 0));
}

static ssize_t send_by_splice(const void *bytes, size_t size) {
  ssize_t count = CHECK(write(pipe_ends[1], bytes, size < 16384 ? size : 16384));
  for (ssize_t left = count; left > 0;) left -= CHECK(splice(pipe_ends[0], NULL, current.fd, NULL, left, 0));
  return count;
}

static ssize_t receive_by_splice(void *bytes, size_t size) {
  ssize_t count = splice(current.fd, NULL, pipe_ends[1], NULL, size, 0);
  return count > 0 ? read(pipe_ends[0], bytes, count) : count;
}

STEP(splice) {
  CHECK(pipe(pipe_ends));
  send_some = send_by_splice;
  receive_some = receive_by_splice;
}

static ssize_t receive_by_sendfile(void *bytes, size_t size) {
  ssize_t count = sendfile(pipe_ends[1], current.fd, NULL, size);
  return count > 0 ? read(pipe_ends[0], bytes, count) : count;
}

STEP(sendfile_to_pipe) {
  CHECK(pipe(pipe_ends));
  receive_some = receive_by_sendfile;
  CHECK(sendfile(pipe_ends[1], current.fd, NULL, 0));
}
