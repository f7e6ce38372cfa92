// Makes up a conversation from its recipe. Both ends get the same plan.
//
// It cannot deadlock on TCP, since a sender never depends on more than SLACK bytes of buffering. Nor can it draw a reset,
// since each end reads everything before its last holder leaves.
#include "stress.h"

enum { SLACK = 16 * 1024, MOST_PIECES = 200 };
// At about this age a quiet connection seeks a lane.
enum { SEARCH_AGE_US = 20000 };

// A holder that EXPECTS has been sent the socket by SCM_RIGHTS, and collects it at its next turn.
enum state { UNBORN, HOLDS, EXPECTS, CLOSED, GONE };

static struct side {
  struct member {
    enum state state;
    bool has_library, may_have_lane;
  } holders[MOST_HOLDERS];
  int turn;
  size_t unread;
} sides[2];

static struct plan *plan;
static uint64_t chance;
// Most conversations do without holders that lack the library, since one of those keeps the socket on TCP.
static bool has_plain_holders;

// If the owners at both ends of an shm lane die at once, their relatives can miss its bytes. So either one end's owners
// are mortal, or those who are the last holder at their end.
static enum { SERVERS_OWNERS = SERVER, CLIENTS_OWNERS = CLIENT, LAST_HOLDERS } mortals;

static size_t below(size_t limit) {
  chance = chance * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
  return (chance >> 33) % limit;
}

static bool one_in(size_t count) { return below(count) == 0; }

// From 1 up, with every order of magnitude as likely as the next.
static size_t some_size(size_t bits) { return 1 + below((size_t)2 << below(bits)); }

static size_t some_pause(size_t bits) { return plan->recipe.slowness * some_size(bits); }

static struct member *active(enum end end) { return &sides[end].holders[sides[end].turn]; }

static struct step *add(enum end end, enum action action) {
  if (plan->length == MOST_STEPS) fail("the plan is too long");
  struct step *step = &plan->steps[plan->length++];
  *step = (struct step){.end = end, .action = action, .actor = sides[end].turn, .holder = NOBODY};
  return step;
}

static struct step *add_use(enum end end, enum action action) {
  active(end)->may_have_lane |= active(end)->has_library;
  return add(end, action);
}

// Picks any holder in one of two states but the active one, or NOBODY.
static int pick(enum end end, enum state one, enum state another) {
  size_t start = below(MOST_HOLDERS);
  for (size_t i = 0; i < MOST_HOLDERS; i++) {
    int holder = (start + i) % MOST_HOLDERS;
    enum state state = sides[end].holders[holder].state;
    if (holder != sides[end].turn && (state == one || state == another)) return holder;
  }
  return NOBODY;
}

static int pick_relative(enum end end) { return pick(end, HOLDS, EXPECTS); }

// Holders

static bool gets_library(void) { return !has_plain_holders || one_in(2); }

// Gives the heir, or NOBODY if there are too many.
static int give(enum end end) {
  enum route route = below(ROUTES);
  int heir = route == BY_RIGHTS ? pick(end, CLOSED, CLOSED) : NOBODY;
  if (heir == NOBODY) heir = pick(end, UNBORN, UNBORN);
  if (heir == NOBODY) return NOBODY;
  struct member *member = &sides[end].holders[heir];
  if (member->state == UNBORN) member->has_library = route == BY_FORK ? active(end)->has_library : gets_library();
  member->state = route == BY_RIGHTS ? EXPECTS : HOLDS;
  struct step *step = add(end, GIVE);
  step->holder = heir;
  step->route = route;
  step->has_library = member->has_library;
  return heir;
}

static void pass_turn(enum end end, int holder) {
  if (holder == NOBODY) return;
  sides[end].turn = holder;
  active(end)->state = HOLDS;
}

static void yield(enum end end, int holder) {
  add(end, YIELD)->holder = holder;
  pass_turn(end, holder);
}

static void perhaps_outlive(enum end end, int holder) {
  if (!one_in(3)) add(end, OUTLIVE)->holder = holder;
}

static bool may_be_killed(enum end end, const struct member *member, bool is_last) {
  return !member->may_have_lane || (mortals == LAST_HOLDERS ? is_last : (int)mortals == (int)end);
}

static void leave(enum end end, int successor) {
  static const enum departure departures[] = {BY_CLOSE, BY_CLOSE, BY_CLOSE, BY_EXIT, BY_BARE_EXIT, BY_SIGKILL, BY_SIGTERM};
  struct step *step = add(end, LEAVE);
  step->holder = successor;
  step->departure = departures[below(COUNT(departures))];
  if (step->departure >= BY_SIGKILL && !may_be_killed(end, active(end), successor == NOBODY)) step->departure = BY_BARE_EXIT;
  if (step->departure >= BY_SIGKILL && active(end)->may_have_lane)
    step->excuse = successor == NOBODY ? PEERS_RESET : ANY_RESET;
  active(end)->state = step->departure == BY_CLOSE ? CLOSED : GONE;
  pass_turn(end, successor);
  if (successor != NOBODY && step->departure != BY_CLOSE) perhaps_outlive(end, step->actor);
}

static void dismiss(enum end end, int holder) {
  struct member *member = &sides[end].holders[holder];
  // A socket that nobody collects would stay open in the courier.
  if (member->state == EXPECTS || !may_be_killed(end, member, false) || !one_in(3)) {
    int stayer = sides[end].turn;
    yield(end, holder);
    leave(end, stayer);
    return;
  }
  struct step *step = add(end, KILL);
  step->holder = holder;
  step->excuse = member->may_have_lane ? ANY_RESET : NO_RESET;
  member->state = GONE;
  perhaps_outlive(end, holder);
}

static void move_to(enum end end, int holder) {
  if (holder == NOBODY) return;
  if (one_in(2)) yield(end, holder);
  else leave(end, holder);
}

// Events

static void move_to_heir(enum end end) { move_to(end, give(end)); }

static void move_back(enum end end) { move_to(end, pick_relative(end)); }

static void exec(enum end end) { add(end, EXEC)->has_library = active(end)->has_library = gets_library(); }

static void start_bystander(enum end end) {
  int child = give(end);
  if (child != NOBODY && !one_in(3)) dismiss(end, child);
}

static void dismiss_relative(enum end end) {
  int relative = pick_relative(end);
  if (relative != NOBODY) dismiss(end, relative);
}

static void think(enum end end) { add(end, PAUSE)->pause_us = some_pause(14); }

static void disturb(enum end end) {
  int relative = one_in(3) ? pick_relative(end) : NOBODY;
  struct step *step = add(end, one_in(2) ? STOP : DRAIN);
  step->holder = relative == NOBODY ? sides[end].turn : relative;
  step->pause_us = 16 * some_pause(13);
}

static void add_events(enum end end, size_t most) {
  static void (*const events[])(enum end) = {
      move_to_heir,    move_to_heir,    move_to_heir,     move_back, move_back, exec,
      start_bystander, start_bystander, dismiss_relative, think,     think,     disturb,
  };
  for (size_t count = below(most + 1); count > 0; count--) events[below(COUNT(events))](end);
}

// Bytes

static enum call some_call(enum call special) {
  enum call call = one_in(2) ? BY_BLOCKING : below(BY_SENDFILE + 1);
  return call == BY_SENDFILE ? special : call;
}

static struct step *add_transfer(enum end end, enum action action, size_t size) {
  struct step *step = add_use(end, action);
  step->size = size;
  step->piece = least(least(size, LARGEST_PIECE), size / MOST_PIECES + some_size(21));
  step->call = some_call(action == SEND ? BY_SENDFILE : BY_PEEK);
  return step;
}

static void send_some(enum end end) {
  size_t size = one_in(2) ? 1 + below(SLACK) : some_size(22);
  struct step *step = add_transfer(end, SEND, size);
  if (one_in(2)) step->pause_us = some_pause(7);
  sides[other(end)].unread += size;
}

static void receive_all_but(enum end end, size_t rest) {
  if (sides[end].unread <= rest) return;
  add_transfer(end, RECEIVE, sides[end].unread - rest);
  sides[end].unread = rest;
}

static void receive_amid_events(enum end end, size_t rest, size_t most_events) {
  add_events(end, most_events);
  if (sides[end].unread > rest && one_in(2)) {
    receive_all_but(end, rest + below(sides[end].unread - rest));
    add_events(end, most_events);
  }
  receive_all_but(end, rest);
}

static void deliver(enum end sender, size_t most_events) {
  send_some(sender);
  add_events(sender, most_events);
  receive_amid_events(other(sender), one_in(2) ? 0 : some_size(14), most_events);
}

static void exchange(enum end asker, size_t rounds, size_t piece, size_t pause_us) {
  receive_all_but(asker, 0);
  receive_all_but(other(asker), 0);
  if (one_in(4)) {
    struct step *step = add_use(asker, CANCEL);
    step->call = some_call(BY_PEEK);
    step->pause_us = some_pause(12);
  }
  for (enum action action = ASK; action <= ANSWER; action++) {
    struct step *step = add_transfer(action == ASK ? asker : other(asker), action, rounds * piece);
    step->piece = piece;
    step->pause_us = action == ASK ? pause_us : 0;
  }
}

// The phases

// The switch falls somewhere in here, or just after.
static void open_conversation(void) {
  add_use(SERVER, OPEN);
  add_use(CLIENT, OPEN);
  if (one_in(2)) add_events(below(2), 2);
  if (one_in(2)) deliver(below(2), 1);
  if (one_in(4)) {
    enum end end = below(2);
    add(end, PAUSE)->pause_us = SEARCH_AGE_US - 1000 + below(SEARCH_AGE_US / 2) * plan->recipe.slowness;
    add_events(end, 2);
  }
}

// The first exchange mostly lasts until there is a lane.
static void converse(void) {
  size_t rounds = 20 + below(100), piece = some_size(11);
  exchange(below(2), rounds, piece, plan->recipe.slowness * 250);
  if (one_in(2)) {
    rounds = some_size(8);
    piece = some_size(16);
    exchange(below(2), rounds, piece, 0);
  }
  for (size_t count = below(3); count > 0; count--) deliver(below(2), one_in(2));
}

static void read_to_the_end(enum end end) {
  receive_amid_events(end, 0, 2);
  add_events(end, 1);
  add_use(end, READ_END)->call = some_call(BY_PEEK);
}

static void leave_one_by_one(enum end end) {
  for (int successor = 0; successor != NOBODY;) leave(end, successor = pick_relative(end));
}

// Gives the end that may still send.
static enum end half_close(enum end end) {
  if (one_in(2)) send_some(end);
  add_use(end, SHUT_DOWN);
  add_events(end, 1);
  read_to_the_end(other(end));
  return other(end);
}

// When an rdma lane's owner is killed, the peer gets its reset only once a relative uses the socket.
static bool may_owe_reset(enum end end) {
  for (const struct step *step = plan->steps; plan->recipe.is_rdma && step < plan->steps + plan->length; step++)
    if (step->end == end && (step->action == SHUT_DOWN || step->excuse == ANY_RESET)) return step->action != SHUT_DOWN;
  return false;
}

static void close_conversation(enum end closer) {
  if (one_in(3)) closer = half_close(closer);
  enum end reader = other(closer);
  receive_all_but(closer, 0);
  if (one_in(2))
    while (pick_relative(closer) != NOBODY) dismiss_relative(closer);
  if (!one_in(5)) send_some(closer);
  if (one_in(3)) add_events(closer, 2);
  leave_one_by_one(closer);

  if (sides[reader].unread <= SLACK && one_in(2) && !may_owe_reset(reader)) add(reader, AWAIT_PEER);
  if (one_in(5)) receive_amid_events(reader, 0, 2);
  else read_to_the_end(reader);
  leave_one_by_one(reader);
}

void make_plan(struct plan *blank, struct recipe recipe) {
  plan = blank;
  plan->recipe = recipe;
  plan->length = 0;
  chance = (recipe.seed << 32 ^ recipe.seed >> 32 ^ recipe.number) * UINT64_C(0x9e3779b97f4a7c15);
  chance ^= chance >> 29;
  sides[SERVER] = sides[CLIENT] = (struct side){.holders = {{HOLDS, .has_library = true}}};
  has_plain_holders = one_in(3);
  mortals = below(LAST_HOLDERS + 1);

  open_conversation();
  for (size_t count = one_in(3) ? 0 : some_size(2); count > 0; count--) {
    converse();
    if (count > 1) add_events(below(2), 2);
  }
  close_conversation(below(2));

  for (enum end end = SERVER; end <= CLIENT; end++)
    plan->keeps_first_holder[end] = sides[end].holders[0].state == CLOSED && sides[end].holders[0].has_library;
}
