// What other threads of a program may do at any moment: fork, send signals, make and close epoll sets, and run out of
// descriptors. CHATTER_MEDDLES turns it on, beside a loop.
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "chatter.h"

// The shortage comes once, since it ends all lanes for a while.
enum { SHORTAGE_AFTER_US = 2000000, MOST_FILES = 1024 };

static pthread_mutex_t members_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_t loop_thread;

void lock_members(void) { pthread_mutex_lock(&members_lock); }

void unlock_members(void) { pthread_mutex_unlock(&members_lock); }

static void take_signal(int signal) { (void)signal; }

static pthread_t start_thread(void *(*work)(void *), void *argument) {
  pthread_t thread;
  if ((errno = pthread_create(&thread, NULL, work, argument))) err(1, "pthread_create");
  return thread;
}

static void *keep_forking(void *unused) {
  for (;; usleep(random() % 2000)) {
    pid_t child = CHECK(fork());
    if (child == 0) _exit(0);
    int status;
    for (int64_t start = now_us(); CHECK(waitpid(child, &status, WNOHANG)) == 0; usleep(100))
      if (now_us() - start > STALL_SECONDS * 1000000 / 2) kill(child, SIGKILL), errx(1, "a child hangs inside fork");
    if (status) errx(1, "a child ended with status %#x", status);
  }
  return unused;
}

// No conversation has urgent data, so only an end makes it ready.
static int set_of_members(void) {
  int set = CHECK(epoll_create1(0));
  for (size_t i = 0; i < settings.width; i++)
    if (member_socket(i) >= 0)
      CHECK(epoll_ctl(set, EPOLL_CTL_ADD, member_socket(i), &(struct epoll_event){EPOLLPRI | EPOLLET, {.u64 = i}}));
  return set;
}

static void *sleep_until_signal(void *set) {
  while (epoll_wait(*(int *)set, &(struct epoll_event){0}, 1, -1) >= 0) {}
  return NULL;
}

static void run_out_of_descriptors(void) {
  int set = set_of_members(), files[MOST_FILES], count = 0;
  pthread_t sleeper = start_thread(sleep_until_signal, &set);
  usleep(50000);
  while (count < MOST_FILES && (files[count] = memfd_create("file", 0)) >= 0) count++;
  if (errno != EMFILE) errx(2, "meddling needs a limit of at most %d descriptors", MOST_FILES);
  while (pthread_kill(sleeper, SIGUSR1) == 0 && pthread_tryjoin_np(sleeper, NULL)) usleep(1000);
  while (count--) {
    if (CHECK(lseek(files[count], 0, SEEK_END))) errx(1, "somebody has written to a file");
    CHECK(close(files[count]));
  }
  CHECK(close(set));
}

static void *meddle(void *unused) {
  for (int64_t shortage = now_us() + SHORTAGE_AFTER_US;; usleep(random() % 1000)) {
    pthread_kill(loop_thread, SIGUSR1);
    lock_members();
    if (now_us() > shortage) {
      run_out_of_descriptors();
      shortage = INT64_MAX;
    }
    int set = set_of_members();
    unlock_members();
    CHECK(close(set));
  }
  return unused;
}

void start_meddling(void) {
  if (!(settings.is_meddled_with = getenv("CHATTER_MEDDLES"))) return;
  loop_thread = pthread_self();
  CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = take_signal, .sa_flags = SA_RESTART}, NULL));
  start_thread(keep_forking, NULL);
  start_thread(meddle, NULL);
}
