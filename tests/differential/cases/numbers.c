// The library's descriptors cost the program no number, and never stand for one of its files.
#include <pwd.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "../suite.h"

enum { LIMIT = 256 };

static void set_limits(rlim_t soft, rlim_t hard) { MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){soft, hard})); }

static atomic_bool is_done;

static long wait_in_epoll(struct task *task) {
  while (!is_done) epoll_wait(task->fd, &(struct epoll_event){0}, 1, -1);
  return 0;
}

static long wait_in_poll(struct task *task) {
  while (!is_done) poll(&(struct pollfd){task->fd, POLLIN, 0}, 1, -1);
  return 0;
}

// `take` gives the program new files until it has every number. Then threads that slept all along get a signal.
static void show_files_beside_sleepers(int (*take)(int files[LIMIT])) {
  set_limits(LIMIT, LIMIT);
  catch_signal(SIGUSR1, 0);
  struct pair p = warm_pair();
  allow_hand_back();
  struct task *sleepers[] = {start_blocked(wait_in_epoll, epoll_watching(p.b, EPOLLIN, 1)),
                             start_blocked(wait_in_poll, p.b)};
  int files[LIMIT], count = take(files), bytes = 0;
  for (size_t i = 0; i < COUNT(sleepers); i++) {
    pthread_kill(sleepers[i]->thread, SIGUSR1);
    await_signals(i + 1);
  }
  is_done = true;
  put(p.a, "wake");
  for (size_t i = 0; i < COUNT(sleepers); i++) join(sleepers[i]);
  for (int i = 0; i < count; i++) bytes += MUST(lseek(files[i], 0, SEEK_END)) + MUST(close(files[i]));
  SHOW(count);
  SHOW(bytes);
  show_recv(p.b, 64, 0);
}

static int take_lowest(int files[LIMIT]) {
  int count = 0;
  while ((files[count] = memfd_create("file", 0)) >= 0) count++;
  return count;
}

static int take_from_the_top(int files[LIMIT]) {
  int count = 0;
  for (int number = LIMIT - 1; number >= LIMIT / 2; number--) {
    int file = MUST(memfd_create("file", 0));
    files[count++] = MUST(dup2(file, number));
    MUST(close(file));
  }
  return count;
}

CASE(files_stay_empty_when_they_get_the_last_numbers) { show_files_beside_sleepers(take_lowest); }

CASE(files_stay_empty_when_dup2_puts_them_at_high_numbers) { show_files_beside_sleepers(take_from_the_top); }

CASE(calls_with_no_hook_find_a_number_as_long_as_the_program_has_one_free) {
  set_limits(LIMIT, LIMIT);
  struct pair p = warm_pair();
  allow_hand_back();
  int failures = 0;
  for (int file = 0; file < LIMIT - 2;) {
    file = MUST(memfd_create("file", 0));
    failures += getpwnam("root") == NULL;
  }
  SHOW(failures);
  show_exchange(p);
}

// Sends `count` copies of a descriptor in one message, and shows how many arrive.
static void show_arrivals(int count) {
  int line[2];
  MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, line));
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(LIMIT * sizeof(int))] = {0};
  struct msghdr message = {NULL, 0, &(struct iovec){&(char){0}, 1}, 1, control, CMSG_SPACE(count * sizeof(int)), 0};
  struct cmsghdr *header = CMSG_FIRSTHDR(&message);
  *header = (struct cmsghdr){CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  for (int i = 0; i < count; i++) ((int *)CMSG_DATA(header))[i] = line[0];
  MUST(sendmsg(line[0], &message, 0));
  MUST(recvmsg(line[1], &message, 0));
  SHOW(message.msg_flags & MSG_CTRUNC);
  SHOW((header->cmsg_len - CMSG_LEN(0)) / sizeof(int));
}

CASE(one_message_can_bring_every_descriptor_that_the_program_has_room_for) {
  set_limits(LIMIT, LIMIT);
  struct pair p = warm_pair();
  allow_hand_back();
  int vacant = 0;
  for (int fd = 0; fd < LIMIT; fd++) vacant += fcntl(fd, F_GETFD) == -1;
  // The message's own sockets take two.
  show_arrivals(vacant - 2);
  MUST(close(LIMIT - 1));
  show_exchange(p);
}

CASE(calls_on_numbers_that_the_program_has_not_opened_give_ebadf) {
  set_limits(LIMIT, LIMIT);
  struct pair p = warm_pair();
  int epoll = epoll_watching(p.b, EPOLLIN, 1), others = 0;
  for (int fd = LIMIT / 2; fd < LIMIT; fd++) {
    others += recv(fd, &(char){0}, 1, MSG_DONTWAIT) != -1 || errno != EBADF;
    others += shutdown(fd, SHUT_RDWR) != -1 || errno != EBADF;
    others += listen(fd, 1) != -1 || errno != EBADF;
    others += getsockopt(fd, SOL_SOCKET, SO_TYPE, &(int){0}, &(socklen_t){sizeof(int)}) != -1 || errno != EBADF;
    others += epoll_set(epoll, EPOLL_CTL_ADD, fd, EPOLLIN, 2) != -1 || errno != EBADF;
    others += epoll_wait(fd, &(struct epoll_event){0}, 1, 0) != -1 || errno != EBADF;
  }
  SHOW(others);
  show_exchange(p);
}

static pid_t by_spawn(void) {
  pid_t child;
  return posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, (char *[]){NULL}) ? -1 : child;
}

static pid_t by_vfork(void) {
  pid_t child = vfork();
  if (child == 0) _exit(0);
  return child;
}

static long count_wrong_limits(struct task *task) {
  long wrong = 0;
  for (int round = 0; !is_done; round++) {
    struct rlimit limit;
    pid_t child = MUST(round % 2 ? by_spawn() : by_vfork());
    MUST(prlimit(child, RLIMIT_NOFILE, NULL, &limit));
    MUST(waitpid(child, NULL, 0));
    wrong += limit.rlim_cur != (rlim_t)task->fd;
  }
  return wrong;
}

CASE(children_inherit_the_programs_own_limit_while_lanes_are_made) {
  set_limits(LIMIT, 4 * LIMIT);
  struct address address;
  int listener = new_listener(&address);
  struct task *spawner = start(count_wrong_limits, LIMIT);
  for (int i = 0; i < 4; i++) {
    int a = new_socket(SOCK_CLOEXEC);
    MUST(connect_to(a, &address));
    warm_up((struct pair){a, MUST(accept4(listener, NULL, NULL, SOCK_CLOEXEC))});
  }
  is_done = true;
  SHOW(join(spawner));
}

CASE(asking_for_a_high_number_costs_no_lane) {
  set_limits(LIMIT, LIMIT);
  struct pair p = warm_pair();
  SHOW(fcntl(STDERR_FILENO, F_DUPFD, LIMIT - 1));
  show_exchange(p);
}

// Its numbers lie among the library's, so that it gets some which the library has only just closed.
CASE(a_number_that_the_library_has_just_closed_serves_the_program) {
  set_limits(LIMIT, LIMIT);
  show_exchange(warm_pair());
  while (MUST(open("/dev/null", O_RDONLY)) < LIMIT * 5 / 8) {}
  int failures = 0;
  for (int round = 0; round < 20; round++) {
    struct pair p = cold_pair();
    for (int step = 0; step < 300; step++) {
      int file = MUST(open("/dev/zero", O_RDONLY));
      failures += read(file, &(char){0}, 1) != 1;
      failures += close(file) != 0;
      if (step < 100) put(p.a, "x"), drain(p.b, 1);
    }
    MUST(close(p.a) | close(p.b));
  }
  SHOW(failures);
}
