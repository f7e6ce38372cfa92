// Steps that change or end the process around the socket.
#include <dirent.h>
#include <dlfcn.h>
#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stddef.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "talk.h"

enum { NOBODY = 65534, DAEMON_SECONDS = 150 };

int child_status(void) {
  int status;
  CHECK(wait(&status));
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

// A child goes on, and the parent closes its copy.
STEP(fork) {
  if (CHECK(fork()) == 0) return;
  if (current.fd >= 0) CHECK(close(current.fd));
  exit(child_status());
}

// The child goes on, and the parent keeps its copy until that has ended.
STEP(fork_and_wait) {
  if (CHECK(fork())) exit(child_status());
}

// A child closes its copy, and the parent goes on.
STEP(fork_idle) {
  if (CHECK(fork()) == 0) exit(close(current.fd));
  if (child_status()) errx(1, "the idle child failed");
}

// A daemon leaves the process group that the test cleans up, so it limits its own life.
STEP(daemon) {
  CHECK(daemon(true, true));
  alarm(DAEMON_SECONDS);
}

// Root becomes nobody. Anyone else sets the ids that they have, which closes verbs to them just the same.
STEP(setuid) {
  bool is_root = geteuid() == 0;
  if (is_root) CHECK(setgroups(0, NULL));
  CHECK(setgid(is_root ? NOBODY : getgid()));
  CHECK(setuid(is_root ? NOBODY : getuid()));
}

// FOLDER
STEP(chroot) { CHECK(chroot(next_word())); }

// FILE ADDRESS PORT: loads a plugin, and calls its `run`.
STEP(run_plugin) {
  void (*run)(const char *, int) = dlsym(dlopen(next_word(), RTLD_NOW), "run");
  if (!run) errx(1, "%s", dlerror());
  const char *host = next_word();
  run(host, next_number());
}

// The kernel refuses this to a process with a second thread.
STEP(unshare) { CHECK(unshare(CLONE_NEWUSER)); }

#define ON_CALL(name, action) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 1), BPF_STMT(BPF_RET | BPF_K, action)
#define ALLOW(name) ON_CALL(name, SECCOMP_RET_ALLOW)

// A filter in the manner of sshd's: a few calls pass, opening a file fails, and any other call kills.
static struct sock_filter filter[] = {
    BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
    ALLOW(read), ALLOW(write), ALLOW(shutdown), ALLOW(close), ALLOW(ppoll), ALLOW(exit), ALLOW(exit_group),
    ALLOW(brk), ALLOW(mmap), ALLOW(mremap), ALLOW(munmap), ALLOW(madvise), ALLOW(futex), ALLOW(getrandom),
    ALLOW(getpid), ALLOW(gettid), ALLOW(rt_sigprocmask), ALLOW(clock_gettime),
    ON_CALL(openat, SECCOMP_RET_ERRNO | EACCES),
#ifdef SYS_open
    ALLOW(poll), ON_CALL(open, SECCOMP_RET_ERRNO | EACCES),
#endif
    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
};
static const struct sock_fprog filter_program = {COUNT(filter), filter};

STEP(seccomp_by_prctl) {
  CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter_program));
}

// Only what `send`, `recv`, `close` and `exit` themselves need.
STEP(seccomp_strictly) {
  static struct sock_filter least[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      ALLOW(read), ALLOW(write), ALLOW(close), ALLOW(exit_group),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
  };
  CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(least), least}));
}

STEP(seccomp_on_all_threads) {
  CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter_program));
}

static void *go_on(void *unused) {
  run_script();
  return unused;
}

// Another thread goes on, and the main one ends. Nothing calls exit, so the process ends with its last thread.
STEP(new_thread) {
  if ((errno = pthread_create(&(pthread_t){0}, NULL, go_on, NULL))) err(1, "pthread_create");
  pthread_exit(NULL);
}

STEP(pthread_exit) { pthread_exit(NULL); }

STEP(exit) { exit(0); }

STEP(_exit) { _exit(0); }

STEP(kill) { raise(SIGKILL); }

STEP(stop) { raise(SIGSTOP); }

// Each of these closes every descriptor above the socket's.

STEP(close_range) { CHECK(close_range(current.fd + 1, ~0U, 0)); }

STEP(closefrom) { closefrom(current.fd + 1); }

STEP(close_loop) {
  for (int fd = current.fd + 1, limit = getdtablesize(); fd < limit; fd++)
    if (close(fd) != -1 || errno != EBADF) errx(1, "descriptor %d is not the program's, but close took it", fd);
}

static int decoy[2], taken[64];
static size_t taken_count;

// Puts a pipe at every number above the socket's that /proc shows in use.
STEP(dup2_over) {
  CHECK(pipe(decoy));
  DIR *folder = opendir("/proc/self/fd");
  for (struct dirent *entry; taken_count < COUNT(taken) && (entry = readdir(folder));) {
    int fd = atoi(entry->d_name);
    if (fd > current.fd && fd != decoy[0] && fd != decoy[1] && fd != dirfd(folder)) taken[taken_count++] = fd;
  }
  CHECK(closedir(folder));
  for (size_t i = 0; i < taken_count; i++) CHECK(dup2(decoy[1], taken[i]));
}

// The numbers that `dup2-over` took still lead to its pipe, and nobody else has written there.
STEP(dup2_held) {
  int unread;
  for (size_t i = 0; i < taken_count; i++) CHECK(write(taken[i], "x", 1));
  CHECK(ioctl(decoy[0], FIONREAD, &unread));
  if ((size_t)unread != taken_count) errx(1, "the pipe holds %d bytes, not %zu", unread, taken_count);
  findings.count = taken_count;
}
