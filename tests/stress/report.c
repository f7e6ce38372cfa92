// Prints a conversation that has failed.
#include "stress.h"

static const char *const ends[] = {"server", "client"};
static const char *const calls[] = {"blocking calls", "vectors", "poll", "epoll", "splice", "sendfile", "peeking"};
static const char *const routes[] = {"fork", "fork and exec", "vfork", "posix_spawn", "SCM_RIGHTS"};
static const char *const departures[] = {"closes", "exits", "calls _exit", "dies by SIGKILL", "dies by SIGTERM"};
static const char *const transfers[] = {[SEND] = "sends", [RECEIVE] = "receives", [ASK] = "asks", [ANSWER] = "answers"};

static void describe(FILE *out, const struct step *step) {
  const char *library = step->has_library ? "with the library" : "without the library";
  switch (step->action) {
    case OPEN: fputs(step->end == SERVER ? "accepts" : "connects", out); break;
    case SEND:
    case RECEIVE:
    case ASK:
    case ANSWER:
      fprintf(out, "%s %zu in pieces of %zu by %s", transfers[step->action], step->size, step->piece, calls[step->call]);
      break;
    case CANCEL: fprintf(out, "cancels a read by %s", calls[step->call]); break;
    case SHUT_DOWN: fputs("shuts down", out); break;
    case READ_END: fprintf(out, "reads the end by %s", calls[step->call]); break;
    case PAUSE: fputs("pauses", out); break;
    case AWAIT_PEER: fprintf(out, "waits until the %s is done", ends[other(step->end)]); break;
    case GIVE: fprintf(out, "gives the socket by %s to %d, %s", routes[step->route], step->holder, library); break;
    case EXEC: fprintf(out, "execs, %s", library); break;
    case YIELD: fprintf(out, "keeps its copy, and %d goes on", step->holder); break;
    case LEAVE:
      fputs(departures[step->departure], out);
      if (step->holder != NOBODY) fprintf(out, ", and %d goes on", step->holder);
      break;
    case KILL: fprintf(out, "kills %d", step->holder); break;
    case OUTLIVE: fprintf(out, "waits until %d has ended", step->holder); break;
    case STOP: fprintf(out, "has %d stopped", step->holder); break;
    case DRAIN: fprintf(out, "has %d drained", step->holder); break;
  }
  if (step->pause_us) fprintf(out, " (%zu us)", step->pause_us);
}

// It is one write, since other referees may fail at the same time.
void report_failure(const struct result *result) {
  const struct plan *plan = &board->plan;
  char *text;
  FILE *out = open_memstream(&text, &(size_t){0});
  fprintf(out, "Conversation %lu has failed. Its steps, by end and holder:\n", plan->recipe.number);
  for (size_t i = 0; i < plan->length; i++) {
    const struct step *step = &plan->steps[i];
    fprintf(out, "%s %3zu %s %d ", i == result->ends[step->end].step ? "->" : "  ", i, ends[step->end], step->actor);
    describe(out, step);
    fputc('\n', out);
  }
  for (enum end end = SERVER; end <= CLIENT; end++) {
    const struct standing *standing = &result->ends[end];
    fprintf(out, "The %s has sent %zu and received %zu: %s\n", ends[end], standing->sent, standing->received,
            standing->outcome == GOING ? "cut short" : standing->complaint);
  }
  fprintf(out, "To replay it: --seed %lu --slowness %zu --replay %lu\n\n", plan->recipe.seed, plan->recipe.slowness,
          plan->recipe.number);
  fclose(out);
  fputs(text, stderr);
  free(text);
}
