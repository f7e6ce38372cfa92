// Features that only kernel TCP has. They work because the connection goes back to it.
#include <linux/tls.h>
#include <netinet/tcp.h>
#include <spawn.h>
#include <sys/wait.h>

#include "../suite.h"

// The unread bytes show that the way back loses and doubles nothing.
static struct pair pair_with_unread_bytes(void) {
  struct pair p = warm_pair();
  deliver(p.a, p.b, "unread");
  allow_hand_back();
  return p;
}

static void show_child_status(void) {
  int status;
  MUST(wait(&status));
  SHOW(status);
}

CASE(urgent_data_arrives_out_of_band) {
  struct pair p = pair_with_unread_bytes();
  show_recv(p.b, 1, MSG_OOB);
  SHOW(send(p.a, "ab!", 3, MSG_OOB));
  await_events(p.b, POLLPRI);
  SHOW(sockatmark(p.b));
  show_recv(p.b, 1, MSG_OOB);
  show_recv(p.b, 8, MSG_WAITALL);
  SHOW(sockatmark(p.b));
}

CASE(async_mode_raises_sigio) {
  struct pair p = warm_pair();
  allow_hand_back();
  catch_signal(SIGIO, SA_RESTART);
  SHOW(fcntl(p.b, F_SETOWN, getpid()));
  SHOW(fcntl(p.b, F_SETFL, O_ASYNC));
  put(p.a, "signal");
  await_signals(1);
  show_recv(p.b, 64, 0);
}

// On a kernel without TLS the options fail, and the exchange is in the clear.
CASE(kernel_tls_encrypts_and_decrypts) {
  struct pair p = warm_pair();
  struct tls12_crypto_info_aes_gcm_128 key = {.info = {TLS_1_2_VERSION, TLS_CIPHER_AES_GCM_128}};
  allow_hand_back();
  SHOW(setsockopt(p.a, IPPROTO_TCP, TCP_ULP, "tls", 3));
  SHOW(setsockopt(p.b, IPPROTO_TCP, TCP_ULP, "tls", 3));
  SHOW(setsockopt(p.a, SOL_TLS, TLS_TX, &key, sizeof key));
  SHOW(setsockopt(p.b, SOL_TLS, TLS_RX, &key, sizeof key));
  put(p.a, "secret");
  show_recv(p.b, 6, MSG_WAITALL);
}

CASE(splice_moves_bytes_out_and_in) {
  struct pair p = pair_with_unread_bytes();
  int pipe_ends[2];
  MUST(pipe(pipe_ends));
  SHOW(splice(p.b, NULL, pipe_ends[1], NULL, 64, 0));
  SHOW(splice(pipe_ends[0], NULL, p.b, NULL, 64, 0));
  show_recv(p.a, 6, MSG_WAITALL);
}

CASE(stdio_reads_and_writes_the_stream) {
  struct pair p = pair_with_unread_bytes();
  char line[64];
  MUST(dprintf(p.a, " and %s\n", "printed"));
  show_bytes(line, fgets(line, sizeof line, fdopen(p.b, "r")) ? strlen(line) - 1 : 0);
}

CASE(a_passed_descriptor_carries_the_stream) {
  struct pair p = pair_with_unread_bytes();
  int courier[2], passed;
  union {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
  } control = {{.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
  struct msghdr message = {NULL, 0, &(struct iovec){&(char){0}, 1}, 1, &control, sizeof control, 0};
  MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, courier));
  memcpy(CMSG_DATA(&control.header), &p.b, sizeof(int));
  SHOW(sendmsg(courier[0], &message, 0));
  MUST(close(p.b));
  SHOW(recvmsg(courier[1], &message, 0));
  memcpy(&passed, CMSG_DATA(&control.header), sizeof(int));
  show_recv(passed, 6, MSG_WAITALL);
  show_exchange((struct pair){p.a, passed});
}

CASE(parent_and_child_take_turns_on_one_stream) {
  struct pair p = pair_with_unread_bytes();
  if (MUST(fork()) == 0) {
    show_recv(p.b, 2, 0);
    put(p.b, "child ");
    _exit(0);
  }
  show_child_status();
  show_recv(p.b, 4, MSG_WAITALL);
  put(p.b, "parent");
  show_recv(p.a, 12, MSG_WAITALL);
}

CASE(a_spawned_program_inherits_the_stream) {
  struct pair p = pair_with_unread_bytes();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, p.b, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, p.b, STDOUT_FILENO);
  printf("spawn: %d\n", posix_spawnp(NULL, "head", &actions, NULL, (char *[]){"head", "-c6", NULL}, environ));
  show_child_status();
  show_recv(p.a, 6, MSG_WAITALL);
}

CASE(a_shell_run_by_system_inherits_the_stream) {
  struct pair p = pair_with_unread_bytes();
  MUST(dup2(p.b, STDIN_FILENO));
  printf("system: %d\n", system("head -c6 >&0"));
  show_recv(p.a, 6, MSG_WAITALL);
}
