// One end of a scripted TCP conversation: talk STEP...
// It exits with 0 only if every step did exactly what it says. Each STEP in this folder is one.
#include "talk.h"

struct findings findings = {.ending = "open"};
static struct step *steps;
static char *script;

void register_step(struct step *step) {
  step->next = steps;
  steps = step;
}

static bool has_word(void) {
  if (script) script += strspn(script, " ");
  return script && *script;
}

char *next_word(void) {
  if (!has_word()) errx(2, "the script ends in the middle of a step");
  return strsep(&script, " ");
}

size_t next_number(void) { return strtoul(next_word(), NULL, 10); }

char *rest_of_script(void) { return has_word() ? script : ""; }

void run_script(void) {
  while (has_word()) {
    char *name = next_word();
    for (char *hyphen; (hyphen = strchr(name, '-'));) *hyphen = '_';
    const struct step *step = steps;
    while (step && strcmp(step->name, name)) step = step->next;
    if (!step) errx(2, "no step '%s'", name);
    step->run();
  }
}

void run_steps(const char *words) {
  char *rest = script, *copy = script = strdup(words);
  run_script();
  free(copy);
  script = rest;
}

// FILE: waits until it exists.
STEP(await) {
  for (char *path = next_word(); access(path, F_OK);) usleep(20000);
}

static void write_findings(const char *mode) {
  FILE *file = fopen(next_word(), mode);
  if (!file) err(1, "post");
  fprintf(file, "{\"pid\": %d, \"sent\": %zu, \"received\": %zu, \"ending\": \"%s\", \"count\": %zu}\n", getpid(),
          current.sent, current.received, findings.ending, findings.count);
  CHECK(fclose(file));
}

// FILE: tells the test how far this end has come, as one line of JSON.
STEP(post) { write_findings("w"); }

// FILE: as `post`, and adds the line to those that the file has.
STEP(note) { write_findings("a"); }

int main(int argc, char **argv) {
  FILE *words = open_memstream(&script, &(size_t){0});
  for (int i = 1; i < argc; i++) fprintf(words, "%s ", argv[i]);
  fclose(words);
  run_script();
}
