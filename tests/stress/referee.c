// Starts one end of a conversation, watches it, and judges it together with the other end's referee.
//
// The client's referee sends a recipe, the server's answers with a port, and each then sends its end's last standing.
#include "stress.h"

// An end that stands still for this long has hung.
enum { STALL_SECONDS = 20, LOOK_EVERY_MS = 1 };

// Whether the last conversation has left no holder but a kept one, and no socket.
static bool is_tidy;

static bool tell(int control, const void *message, size_t size) {
  return send(control, message, size, MSG_NOSIGNAL) == (ssize_t)size;
}

static bool hear(int control, void *message, size_t size) {
  return recv(control, message, size, MSG_WAITALL) == (ssize_t)size;
}

static bool is_kept(int holder) { return holder == 0 && board->plan.keeps_first_holder[board->end]; }

static void forget(pid_t pid) {
  for (int holder = 0; holder < MOST_HOLDERS; holder++)
    if (board->holders[holder].pid == pid) board->holders[holder].pid = 0;
}

void clear_holders(void) {
  for (pid_t reaped = 0; reaped >= 0;) {
    for (int holder = 0; holder < MOST_HOLDERS; holder++)
      if (board->holders[holder].pid > 0) kill(board->holders[holder].pid, SIGKILL);
    usleep(1000);
    while ((reaped = reap_child()) > 0) forget(reaped);
  }
  memset(board->holders, 0, sizeof board->holders);
  // A read with no room for descriptors closes a socket that is still on its way.
  while (recv(COURIER_IN, &(char){0}, 1, MSG_DONTWAIT) > 0) continue;
}

static void start(struct recipe recipe, in_port_t port) {
  if (!is_tidy) clear_holders();
  is_tidy = false;
  for (int holder = 0; holder < MOST_HOLDERS; holder++) {
    if (is_kept(holder) && board->holders[holder].pid) continue;
    board->holders[holder].pid = 0;
    CHECK(sem_init(&board->holders[holder].turn, true, 0));
  }
  make_plan(&board->plan, recipe);
  board->standing = (struct standing){.outcome = GOING};
  board->is_peer_done = false;
  board->port = port;
  if (!board->holders[0].pid) start_holder(0, -1, BY_SPAWN, true);
  CHECK(sem_post(&board->holders[0].turn));
}

// Tells the holders that have only closed their socket to exit, and gives whether all have gone.
static bool have_holders_gone(void) {
  bool have_gone = true;
  for (int holder = 0; holder < MOST_HOLDERS; holder++) {
    pid_t pid = board->holders[holder].pid;
    if (!pid || is_kept(holder) || has_ended(pid, 0)) continue;
    CHECK(sem_post(&board->holders[holder].turn));
    have_gone = false;
  }
  return have_gone;
}

static bool is_over(void) {
  if (board->standing.outcome != DONE) return board->standing.outcome != GOING;
  if (!have_holders_gone()) return false;
  for (pid_t reaped; (reaped = reap_child()) > 0;) forget(reaped);
  is_tidy = board->standing.outcome == DONE;
  return true;
}

static void check_progress(void) {
  static uint64_t last_sum;
  static int64_t last_change;
  const struct standing *standing = &board->standing;
  uint64_t sum = (board->plan.recipe.number << 32) + standing->step + standing->sent + standing->received;
  if (sum != last_sum || !last_change) last_change = now_us();
  last_sum = sum;
  if (now_us() - last_change < STALL_SECONDS * 1000000L) return;
  conclude(FAILED, standing->outcome == DONE ? "a holder hangs as it exits" : "it hangs");
  last_change = 0;
}

// Gives false if the other referee has gone.
static bool watch(int control, struct standing *peer) {
  for (size_t seen = 0; !is_over() && peer->outcome != FAILED; check_progress()) {
    if (CHECK(poll(&(struct pollfd){board->is_peer_done ? -1 : control, POLLIN, 0}, 1, LOOK_EVERY_MS))) {
      if (!hear(control, peer, sizeof *peer)) return false;
      board->is_peer_done = true;
    }
    for (; seen < board->standing.step; seen++)
      if (board->plan.steps[seen].end == board->end) meddle(&board->plan.steps[seen]);
  }
  return true;
}

static bool finish(int control, struct result *result) {
  struct standing *own = &result->ends[board->end], *peer = &result->ends[other(board->end)];
  if (!watch(control, peer)) return false;
  *own = board->standing;
  return tell(control, own, sizeof *own) && (board->is_peer_done || hear(control, peer, sizeof *peer));
}

bool referee_as_server(int control) {
  struct recipe recipe;
  if (!hear(control, &recipe, sizeof recipe)) return false;
  start(recipe, 0);
  for (; !board->port && !is_over(); check_progress()) usleep(200);
  in_port_t port = board->port;
  return tell(control, &port, sizeof port) && finish(control, &(struct result){0});
}

// An owner's kill may cost a reset if a relative goes on. On rdma it also may if its card has not confirmed every byte.
// If a seal or a resend is on its way to the killed process, its peer gets a reset after the last byte.
static bool is_reset_excused(const struct result *result, enum end end, bool is_rdma) {
  for (size_t i = 0; i < board->plan.length; i++) {
    const struct step *step = &board->plan.steps[i];
    if (i > result->ends[step->end].step) continue;
    if (step->excuse == ANY_RESET) return true;
    bool has_all = result->ends[end].received == result->ends[step->end].sent;
    if (step->excuse == PEERS_RESET && step->end != end && (is_rdma || has_all)) return true;
  }
  return false;
}

struct result referee_as_client(int control, struct recipe recipe) {
  struct result result = {.is_right = true};
  in_port_t port;
  bool has_server = tell(control, &recipe, sizeof recipe) && hear(control, &port, sizeof port);
  if (has_server) start(recipe, port);
  if (!has_server || !finish(control, &result)) {
    clear_holders();
    fail("the server's referee has gone");
  }
  for (enum end end = SERVER; end <= CLIENT; end++) {
    enum outcome outcome = result.ends[end].outcome;
    result.is_right &= outcome == DONE || (outcome == RESET && is_reset_excused(&result, end, recipe.is_rdma));
  }
  return result;
}
