// Runs one case: differential tcp|lane|churn ADDRESS CASE [SEED]
// With `lane`, the exit status also says whether the case's bytes left TCP. With `churn`, standard error says if some did.
#include <err.h>

#include "suite.h"

struct settings settings;
static struct test_case *cases;

void register_case(struct test_case *entry) {
  entry->next = cases;
  cases = entry;
}

int main(int argc, char **argv) {
  if (argc < 4) errx(2, "usage: differential tcp|lane|churn ADDRESS CASE [SEED]");
  settings.on_lane = strcmp(argv[1], "lane") == 0;
  settings.under_churn = strcmp(argv[1], "churn") == 0;
  settings.address = argv[2];
  settings.seed = argc > 4 ? strtoull(argv[4], NULL, 10) : 0;

  struct test_case *entry = cases;
  while (entry && strcmp(entry->name, argv[3])) entry = entry->next;
  if (!entry) errx(2, "no case '%s'", argv[3]);

  // A case that hangs leaves its trace so far, and a forked child repeats none of it.
  setvbuf(stdout, NULL, _IOLBF, 0);
  signal(SIGPIPE, SIG_IGN);
  entry->run();
  return every_proof_held() ? 0 : 3;
}
