// Steps for connections that follow each other, and for what a process keeps between them.
#include <dirent.h>
#include <netinet/in.h>

#include "talk.h"

// COUNT STEP... done: takes those steps so many times, and goes on. It can be nested.
STEP(times) {
  size_t count = next_number();
  char *steps;
  FILE *words = open_memstream(&steps, &(size_t){0});
  for (int depth = 1;;) {
    const char *word = next_word();
    if ((depth += !strcmp(word, "times") - !strcmp(word, "done")) == 0) break;
    fprintf(words, "%s ", word);
  }
  CHECK(fclose(words));
  while (count--) run_steps(steps);
  free(steps);
}

// Starts both streams at an offset that follows from the ports. No other connection then has the same bytes.
STEP(distinct) {
  struct sockaddr_in own, peer;
  CHECK(getsockname(current.fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}));
  // getpeername fails after a reset.
  CHECK(getsockopt(current.fd, SOL_SOCKET, SO_PEERNAME, &peer, &(socklen_t){sizeof peer}));
  current.sent = current.received = (size_t)(own.sin_port ^ peer.sin_port) << 32;
}

// Closes with a reset.
STEP(reset) {
  CHECK(setsockopt(current.fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
  CHECK(close(current.fd));
}

// Adds the inode of each shm lane that is mapped to the file `memories`.
STEP(note_memories) {
  FILE *maps = fopen("/proc/self/maps", "r"), *file = fopen("memories", "a");
  if (!maps || !file) err(1, "memories");
  unsigned long inode;
  for (char line[512]; fgets(line, sizeof line, maps);)
    if (strstr(line, "/memfd:sidelane ") && sscanf(line, "%*s %*s %*s %*s %lu", &inode) == 1)
      fprintf(file, "%lu\n", inode);
  CHECK(fclose(maps) | fclose(file));
}

// Adds the id of each other thread to the file `threads`.
STEP(note_threads) {
  DIR *folder = opendir("/proc/self/task");
  FILE *file = fopen("threads", "a");
  if (!folder || !file) err(1, "threads");
  for (struct dirent *entry; (entry = readdir(folder));)
    if (atoi(entry->d_name) && atoi(entry->d_name) != gettid()) fprintf(file, "%s\n", entry->d_name);
  CHECK(closedir(folder) | fclose(file));
}
