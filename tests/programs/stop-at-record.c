// stop-at-record COMMAND...: stops the command just as it is about to write its first record of Sidelane's on TCP.
// It then writes the command's pid to the file `stopped`. Any 32 bytes in one call count as a record.
#include <err.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(call) ({ __auto_type result_ = (call); if (result_ < 0) err(1, "%s", #call); result_; })

enum { RECORD_SIZE = 32 };

// Gives the descriptor that hears of each such call, by this process or its children.
static int trap_records(void) {
  struct sock_filter filter[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_sendto, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, RECORD_SIZE, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
  CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  return CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program));
}

static bool is_tcp(int process, int fd) {
  int copy = CHECK(syscall(SYS_pidfd_getfd, process, fd, 0)), protocol;
  CHECK(getsockopt(copy, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol}));
  CHECK(close(copy));
  return protocol == IPPROTO_TCP;
}

// The stop interrupts the call, which starts again when the command is continued.
static void stop(pid_t child) {
  CHECK(kill(child, SIGSTOP));
  CHECK(waitpid(child, NULL, WUNTRACED));
  FILE *file = fopen("stopped", "w");
  if (!file) err(1, "stopped");
  fprintf(file, "%d\n", child);
  CHECK(fclose(file));
}

int main(int argc, char **argv) {
  if (argc < 2) errx(2, "usage: stop-at-record COMMAND...");
  int calls = trap_records(), status;
  pid_t child = CHECK(fork());
  if (child == 0) CHECK(execvp(argv[1], argv + 1));
  int process = CHECK(syscall(SYS_pidfd_open, child, 0));
  struct pollfd watched[] = {{process, POLLIN, 0}, {calls, POLLIN, 0}};
  for (bool has_stopped = false; CHECK(poll(watched, 2, -1)) && !watched[0].revents;) {
    struct seccomp_notif call = {0};
    if (ioctl(calls, SECCOMP_IOCTL_NOTIF_RECV, &call) < 0) continue;
    if (!has_stopped && is_tcp(process, call.data.args[0])) {
      stop(child);
      has_stopped = true;
    } else {
      struct seccomp_notif_resp answer = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
      ioctl(calls, SECCOMP_IOCTL_NOTIF_SEND, &answer);
    }
  }
  CHECK(waitpid(child, &status, 0));
  return status != 0;
}
