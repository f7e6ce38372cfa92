// Descriptors, addresses and the making of connections.
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "../../programs/raw.h"
#include "../suite.h"

CASE(every_kind_of_dup_shares_the_stream) {
  struct pair p = warm_pair();
  int copies[] = {dup(p.b), dup2(p.b, 500), dup3(p.b, 501, O_CLOEXEC), fcntl(p.b, F_DUPFD, 600),
                  fcntl64(p.b, F_DUPFD_CLOEXEC, 700)};
  deliver(p.a, p.b, "abcde");
  for (size_t i = 0; i < COUNT(copies); i++) {
    SHOW(fcntl(copies[i], F_GETFD));
    show_recv(copies[i], 1, 0);
    SHOW(close(copies[i]));
  }
  SHOW(dup2(p.b, p.b) == p.b);
  show_exchange(p);
}

CASE(only_the_last_close_ends_the_stream) {
  struct pair p = warm_pair();
  int copy = MUST(dup(p.a));
  MUST(hang_up(p.a));
  show_exchange((struct pair){copy, p.b});
  MUST(close(copy));
  show_recv(p.b, 64, 0);
}

CASE(dup2_and_close_range_close_the_socket_they_hit) {
  struct pair p = warm_pair(), q = warm_pair();
  MUST(dup2(p.a, 500));
  MUST(dup2(q.a, 501));
  MUST(hang_up(p.a));
  MUST(hang_up(q.a));
  SHOW(dup2(MUST(open("/dev/null", O_RDONLY)), 500));
  SHOW(close_range(501, 501, 0));
  show_recv(p.b, 64, 0);
  show_recv(q.b, 64, 0);
  show_recv(500, 64, 0);
  show_recv(501, 64, 0);
}

CASE(nonblocking_mode_is_shared_by_dups) {
  struct pair p = warm_pair();
  int copy = MUST(dup(p.b));
  SHOW(fcntl(p.b, F_GETFL) & O_NONBLOCK);
  SHOW(fcntl64(copy, F_SETFL, O_NONBLOCK));
  show_recv(p.b, 64, 0);
  SHOW(ioctl(p.b, FIONBIO, &(int){0}));
  SHOW(fcntl(copy, F_GETFL) & O_NONBLOCK);
  struct task *reader = start_blocked(task_recv, copy);
  put(p.a, "blocked");
  show_join(reader);
}

CASE(the_descriptor_is_still_a_connected_tcp_socket) {
  struct pair p = warm_pair();
  struct stat status;
  struct address local = {.size = sizeof local.storage}, peer = {.size = sizeof peer.storage};
  MUST(fstat(p.a, &status));
  SHOW(S_ISSOCK(status.st_mode));
  SHOW(get_option(p.a, SOL_SOCKET, SO_TYPE));
  SHOW(get_option(p.a, SOL_SOCKET, SO_PROTOCOL));
  SHOW(getsockname(p.a, (struct sockaddr *)&local.storage, &local.size));
  SHOW(getpeername(p.b, (struct sockaddr *)&peer.storage, &peer.size));
  SHOW(memcmp(&local.storage, &peer.storage, local.size) == 0);
  SHOW(connect_to(p.a, &peer));
  SHOW(listen(p.a, 1));
  SHOW(lseek(p.a, 0, SEEK_SET));
  show_exchange(p);
}

CASE(accept_honours_its_flags_and_a_short_address) {
  struct address address;
  unsigned char name[8] = {[2 ... 7] = 0xee};
  socklen_t size = 2;
  int listener = new_listener(&address), a = new_socket(0);
  MUST(connect_to(a, &address));
  SHOW(accept4(listener, NULL, NULL, -1));
  int b = MUST(accept4(listener, (struct sockaddr *)name, &size, SOCK_NONBLOCK | SOCK_CLOEXEC));
  SHOW(size);
  show_bytes(name, sizeof name);
  SHOW(fcntl(b, F_GETFD));
  show_recv(b, 64, 0);
  MUST(fcntl(b, F_SETFL, 0));
  warm_up((struct pair){a, b});
  show_exchange((struct pair){a, b});
}

CASE(transfers_ignore_addresses_and_clear_their_lengths) {
  struct pair p = warm_pair();
  struct sockaddr_in elsewhere = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  char byte, name[4] = "same", control[64];
  socklen_t size = sizeof name;
  SHOW(sendto(p.a, "abc", 3, 0, (struct sockaddr *)&elsewhere, sizeof elsewhere));
  await_unread(p.b, 3);
  SHOW(recvfrom(p.b, &byte, 1, 0, (struct sockaddr *)name, &size));
  SHOW(size);
  size = 7;
  SHOW(recvfrom(p.b, &byte, 1, 0, NULL, &size));
  SHOW(size);
  struct msghdr message = {name, sizeof name, &(struct iovec){&byte, 1}, 1, control, sizeof control, MSG_EOR};
  SHOW(recvmsg(p.b, &message, 0));
  printf("name %u, control %zu, flags %#x\n", message.msg_namelen, message.msg_controllen, message.msg_flags);
  show_bytes(name, sizeof name);
}

CASE(null_pointers_give_efault_and_lose_nothing) {
  struct pair p = warm_pair();
  void *volatile null = NULL;
  deliver(p.a, p.b, "kept");
  SHOW(read(p.b, null, 4));
  SHOW(write(p.b, null, 4));
  SHOW(recvmsg(p.b, null, 0));
  SHOW(sendmsg(p.b, null, 0));
  SHOW(readv(p.b, null, 1));
  SHOW(ioctl(p.b, FIONREAD, null));
  SHOW(getsockopt(p.b, SOL_SOCKET, SO_ERROR, null, null));
  SHOW(setsockopt(p.b, SOL_SOCKET, SO_RCVLOWAT, null, sizeof(int)));
  SHOW(getpeername(p.b, null, null));
  show_recv(p.b, 64, 0);
}

CASE(nonblocking_connect_reaches_the_lane) {
  struct address address;
  int listener = new_listener(&address), a = new_socket(SOCK_NONBLOCK);
  SHOW(connect_to(a, &address));
  await_events(a, POLLOUT);
  show_pending_error(a);
  SHOW(connect_to(a, &address));
  SHOW(connect_to(a, &address));
  struct pair p = {a, MUST(accept(listener, NULL, NULL))};
  MUST(fcntl(a, F_SETFL, 0));
  warm_up(p);
  show_exchange(p);
}

CASE(a_refused_connect_reports_its_error_and_can_be_retried) {
  struct address dead, live;
  MUST(close(new_listener(&dead)));
  int listener = new_listener(&live), a = new_socket(0), impatient = new_socket(SOCK_NONBLOCK);
  SHOW(connect_to(impatient, &dead));
  await_events(impatient, POLLERR);
  show_ready(impatient);
  show_pending_error(impatient);
  show_recv(a, 64, 0);
  SHOW(connect_to(a, &dead));
  SHOW(connect_to(a, &live));
  struct pair p = {a, MUST(accept(listener, NULL, NULL))};
  warm_up(p);
  show_exchange(p);
}

static size_t environment_hash(void) {
  size_t hash = 0;
  for (char **entry = environ; *entry; entry++)
    for (const char *c = *entry; *c; c++) hash = hash * 31 + *c;
  return hash;
}

CASE(using_a_lane_leaves_the_environment_and_signal_mask_alone) {
  size_t before = environment_hash();
  sigset_t mask;
  show_exchange(warm_pair());
  SHOW(environment_hash() == before);
  sigemptyset(&mask);
  MUST(sigprocmask(SIG_BLOCK, NULL, &mask));
  SHOW(sigisemptyset(&mask));
}

static int open_file(void) { return open(".", O_TMPFILE | O_RDWR, 0600); }

static int open_stream(void) { return fileno(tmpfile()); }

static int open_temporary(void) { return mkstemp((char[]){"fileXXXXXX"}); }

static int open_memory(void) { return memfd_create("file", 0); }

// The number is taken while the file is opened, and free when it arrives.
static int passing[2];

static int receive_file(void) {
  char control[CMSG_SPACE(sizeof(int))];
  struct msghdr message = {NULL, 0, &(struct iovec){&(char){0}, 1}, 1, control, sizeof control, 0};
  MUST(recvmsg(passing[1], &message, 0));
  return *(int *)CMSG_DATA(CMSG_FIRSTHDR(&message));
}

static void send_file(void) {
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
  struct msghdr message = {NULL, 0, &(struct iovec){"x", 1}, 1, control, sizeof control, 0};
  *CMSG_FIRSTHDR(&message) = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  *(int *)CMSG_DATA(CMSG_FIRSTHDR(&message)) = MUST(open_file());
  MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, passing));
  MUST(sendmsg(passing[0], &message, 0));
}

CASE(a_number_that_was_closed_unseen_serves_the_file_that_gets_it) {
  int (*openers[])(void) = {open_file, open_stream, open_temporary, open_memory, receive_file};
  send_file();
  for (size_t i = 0; i < COUNT(openers); i++) {
    struct pair p = warm_pair();
    allow_hand_back();
    int lowest = MUST(open_file());
    MUST(dup3(p.b, lowest, 0) | close(p.b));
    MUST(raw_call(SYS_close, lowest, 0, 0, 0, 0));
    int file = MUST(openers[i]());
    SHOW(write(file, "file bytes", 10));
    SHOW(lseek(file, 0, SEEK_END));
    printf("the peer got %s\n", read(p.a, (char[16]){0}, 16) > 0 ? "bytes" : "nothing");
  }
}
