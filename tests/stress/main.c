// The two commands. The server's has no options, since the client tells it each conversation's recipe.
#include <getopt.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "stress.h"

static const char usage[] =
    "usage: stress serve ADDRESS PORT\n"
    "       stress ask ADDRESS PORT [OPTION...]\n"
    "  --seed N      decides every conversation (1)\n"
    "  --seconds N   how long new conversations begin (10)\n"
    "  --width N     how many go on at once (4)\n"
    "  --slowness N  stretches every pause (1)\n"
    "  --rdma        allows the resets that a kill on an rdma lane may cause\n"
    "  --replay N    holds only this conversation, again and again\n"
    "  --keep-going  does not stop at the first failure\n"
    "  --freeze      leaves the processes of a failed conversation as they are, for a debugger\n"
    "The client prints its counts as JSON, and exits with 1 if a conversation has failed.";

static struct {
  union address address;
  uint64_t seed, replayed;
  size_t seconds, width, slowness;
  bool is_rdma, keeps_going, freezes;
} settings = {.seed = 1, .seconds = 10, .width = 4, .slowness = 1};

// All of a client's referees count here.
static struct counts {
  atomic_size_t conversations, bytes, left_tcp, excused_resets, failures;
} *counts;

static void read_options(int argc, char **argv) {
  static const struct option options[] = {
      {"seed", required_argument, NULL, 's'},   {"seconds", required_argument, NULL, 't'},
      {"width", required_argument, NULL, 'w'},  {"slowness", required_argument, NULL, 'l'},
      {"replay", required_argument, NULL, 'p'}, {"rdma", no_argument, NULL, 'r'},
      {"keep-going", no_argument, NULL, 'k'},   {"freeze", no_argument, NULL, 'f'},
      {0},
  };
  for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
    uint64_t number = optarg ? strtoull(optarg, NULL, 10) : 0;
    switch (option) {
      case 's': settings.seed = number; break;
      case 't': settings.seconds = number; break;
      case 'w': settings.width = number; break;
      case 'l': settings.slowness = number; break;
      case 'p': settings.replayed = number; break;
      case 'r': settings.is_rdma = true; break;
      case 'k': settings.keeps_going = true; break;
      case 'f': settings.freezes = true; break;
      default: errx(2, "%s", usage);
    }
  }
}

static void read_address(const char *host, const char *port) {
  struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
  if (getaddrinfo(host, port, &hints, &found)) errx(2, "bad address %s %s", host, port);
  memcpy(&settings.address, found->ai_addr, found->ai_addrlen);
}

// A referee must not depend on what it tests.
static void shed_library(char **argv) {
  const char *library = getenv("LD_PRELOAD");
  if (!library) return;
  CHECK(setenv(SAVED_PRELOAD, library, true));
  CHECK(unsetenv("LD_PRELOAD"));
  CHECK(execv(SELF, argv));
}

static int control_socket(void) {
  int fd = CHECK(socket(settings.address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  CHECK(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
  return fd;
}

static void become_referee(enum end end) {
  // Holders outlive their parents.
  CHECK(prctl(PR_SET_CHILD_SUBREAPER, 1));
  signal(SIGCHLD, SIG_DFL);
  create_board();
  board->end = end;
  board->address = settings.address;
}

static _Noreturn void serve(void) {
  int listener = control_socket();
  CHECK(setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
  CHECK(bind(listener, &settings.address.any, sizeof settings.address));
  CHECK(listen(listener, SOMAXCONN));
  signal(SIGCHLD, SIG_IGN);
  for (;;) {
    int control = CHECK(accept4(listener, NULL, NULL, SOCK_CLOEXEC));
    if (CHECK(fork()) == 0) {
      CHECK(close(listener));
      become_referee(SERVER);
      while (referee_as_server(control)) continue;
      clear_holders();
      exit(0);
    }
    CHECK(close(control));
  }
}

static void count(const struct result *result) {
  const struct standing *server = &result->ends[SERVER], *client = &result->ends[CLIENT];
  counts->bytes += server->received + client->received;
  counts->left_tcp += server->has_left_tcp || client->has_left_tcp;
  counts->excused_resets += result->is_right && (server->outcome == RESET || client->outcome == RESET);
  counts->failures += !result->is_right;
}

static _Noreturn void referee_conversations(int64_t last_start) {
  int control = control_socket();
  CHECK(connect(control, &settings.address.any, sizeof settings.address));
  become_referee(CLIENT);
  while (now_us() < last_start && (!counts->failures || settings.keeps_going)) {
    uint64_t number = ++counts->conversations;
    struct recipe recipe = {settings.seed, settings.replayed ?: number, settings.slowness, settings.is_rdma};
    struct result result = referee_as_client(control, recipe);
    count(&result);
    if (result.is_right) continue;
    report_failure(&result);
    if (settings.freezes) pause();
  }
  clear_holders();
  exit(0);
}

static int ask(void) {
  counts = mmap(NULL, sizeof *counts, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  for (size_t i = 0; i < settings.width; i++)
    if (CHECK(fork()) == 0) referee_conversations(now_us() + settings.seconds * 1000000);
  for (int status; wait(&status) > 0;) counts->failures += status != 0;
  printf("{\"conversations\": %zu, \"bytes\": %zu, \"left_tcp\": %zu, \"excused_resets\": %zu, \"failures\": %zu}\n",
         counts->conversations, counts->bytes, counts->left_tcp, counts->excused_resets, counts->failures);
  return counts->failures > 0;
}

int main(int argc, char **argv) {
  signal(SIGPIPE, SIG_IGN);
  // The program starts itself so: stress hold HOLDER FD
  if (argc == 4 && strcmp(argv[1], "hold") == 0) {
    map_board();
    hold(atoi(argv[2]), atoi(argv[3]));
  }
  shed_library(argv);
  read_options(argc, argv);
  if (argc - optind != 3) errx(2, "%s", usage);
  read_address(argv[optind + 1], argv[optind + 2]);
  if (strcmp(argv[optind], "serve") == 0) serve();
  if (strcmp(argv[optind], "ask") == 0) return ask();
  errx(2, "%s", usage);
}
