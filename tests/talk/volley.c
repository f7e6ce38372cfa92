// Two threads exchange a counter over the last two connections made, while a third watches for a lost wake-up.
#include <dirent.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <time.h>

#include "talk.h"

// The waits take turns in runs of this length. It is prime, so that the two threads meet in every pairing.
enum { RUN = 997, SAMPLE_MS = 10, LEAST_SAMPLES = 4 };

struct player {
  int fd;
  bool serves;
};

static size_t exchanges;
static atomic_size_t progress;

static void take(const struct player *player, int epoll, size_t expected) {
  size_t turn = expected / RUN, number;
  switch ((player->serves ? turn : turn / 3) % 3) {
    case 1: CHECK(poll(&(struct pollfd){player->fd, POLLIN, 0}, 1, -1)); break;
    case 2: CHECK(epoll_wait(epoll, &(struct epoll_event){0}, 1, -1)); break;
  }
  if (CHECK(recv(player->fd, &number, sizeof number, MSG_WAITALL)) != sizeof number || number != expected)
    errx(1, "exchange %zu went wrong", expected);
}

static void *play(void *argument) {
  const struct player *player = argument;
  int epoll = CHECK(epoll_create1(0));
  CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, player->fd, &(struct epoll_event){.events = EPOLLIN}));
  for (size_t number = 0; number < exchanges; number++) {
    if (!player->serves) take(player, epoll, number);
    CHECK(write(player->fd, &number, sizeof number));
    if (player->serves) take(player, epoll, number);
    progress++;
  }
  return NULL;
}

static bool others_are_asleep(void) {
  bool asleep = true;
  DIR *threads = opendir("/proc/self/task");
  for (struct dirent *entry; asleep && (entry = readdir(threads));) {
    char path[64], state = 0;
    int thread = atoi(entry->d_name);
    if (thread == 0 || thread == gettid()) continue;
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread);
    FILE *file = fopen(path, "r");
    asleep = file && fscanf(file, "%*d (%*[^)]) %c", &state) == 1 && state == 'S';
    if (file) fclose(file);
  }
  closedir(threads);
  return asleep;
}

// Soft-RoCE moves the bytes on kernel threads.
static bool kernel_threads_are_asleep(void) {
  int running = 0;
  FILE *file = fopen("/proc/loadavg", "r");
  if (!file || fscanf(file, "%*f %*f %*f %d", &running) != 1) err(1, "/proc/loadavg");
  fclose(file);
  return running == 1;
}

static long now_ms(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

// COUNT MILLISECONDS process|machine: a stall is every thread of the process, or of the machine, asleep for that long.
// A thread that only waits for a core is not asleep, so a busy machine causes none. Keep the time well below the
// library's 250 ms tick, which covers for a lost wake-up.
STEP(volley) {
  exchanges = next_number();
  long stall_ms = next_number(), still_since = 0;
  bool watches_machine = strcmp(next_word(), "machine") == 0;
  struct player players[] = {{current.fd, true}, {previous.fd, false}};
  pthread_t threads[2];
  for (int i = 0; i < 2; i++)
    if ((errno = pthread_create(&threads[i], NULL, play, &players[i]))) err(1, "pthread_create");
  for (size_t seen = 0, still = 0; seen < 2 * exchanges; usleep(SAMPLE_MS * 1000)) {
    bool is_still = progress == seen && others_are_asleep() && (!watches_machine || kernel_threads_are_asleep());
    still = is_still && progress == seen ? still + 1 : 0;
    seen = progress;
    if (still == 1) still_since = now_ms();
    if (still >= LEAST_SAMPLES && now_ms() - still_since >= stall_ms) errx(1, "both threads sleep in exchange %zu", seen / 2);
  }
  for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
}
