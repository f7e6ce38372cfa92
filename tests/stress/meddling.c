// What a referee does to its holders from outside.
#include <libgen.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "stress.h"

// A process without the library gets the mark too, and passes it on to its children.
static void set_drain_mark(pid_t pid, bool is_drained) {
  struct rlimit limit;
  if (prlimit(pid, RLIMIT_LOCKS, NULL, &limit) < 0) return;
  limit.rlim_cur = limit.rlim_max - is_drained;
  prlimit(pid, RLIMIT_LOCKS, &limit, NULL);
}

// The mark alone takes up to a second, so this runs the command that lies beside the library, if there is one.
// Its verdict does not count: the holder may lack the library, exec or end meanwhile.
static void run_sidelane(char *order, pid_t pid) {
  if (!getenv(SAVED_PRELOAD)) return;
  char *command, number[16];
  CHECK(asprintf(&command, "%s/sidelane", dirname(strdupa(getenv(SAVED_PRELOAD)))));
  snprintf(number, sizeof number, "%d", pid);
  posix_spawn_file_actions_t silence;
  posix_spawn_file_actions_init(&silence);
  posix_spawn_file_actions_addopen(&silence, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawn_file_actions_adddup2(&silence, STDOUT_FILENO, STDERR_FILENO);
  CHECK(unsetenv("LD_PRELOAD"));
  pid_t child;
  if (!posix_spawn(&child, command, &silence, NULL, (char *[]){command, order, number, NULL}, environ))
    CHECK(waitpid(child, NULL, 0));
  posix_spawn_file_actions_destroy(&silence);
  free(command);
}

static void set_drained(pid_t pid, bool is_drained) {
  set_drain_mark(pid, is_drained);
  run_sidelane(is_drained ? "drain" : "resume", pid);
}

void meddle(const struct step *step) {
  if (step->action != STOP && step->action != DRAIN) return;
  pid_t pid = board->holders[step->holder].pid;
  if (pid <= 0 || has_ended(pid, 0)) return;
  if (step->action == STOP) CHECK(kill(pid, SIGSTOP));
  else set_drained(pid, true);
  pause_for(step->pause_us);
  if (step->action == STOP) CHECK(kill(pid, SIGCONT));
  else set_drained(pid, false);
}
