// One thread holds all conversations, and waits in one of these ways:
//   select, poll     as their names say
//   level, oneshot   epoll, with a change of the registration whenever the wishes change
//   edge             epoll, with one edge-triggered registration for a socket's whole life
//   nested, polled   as `edge` and `level`, with the set inside another set or inside poll
#include <sys/epoll.h>
#include <sys/select.h>

#include "chatter.h"

enum { LONGEST_WAIT_MS = 1000, UNTOUCHED = 0xa5 };

struct member {
  struct conversation talk;
  // What the last look at its wishes found, what epoll has been told, and what the last wait has reported.
  unsigned wanted, registered, reported;
  bool is_registered;
  // For edge triggers: what has been reported and not refused since, and whether the kernel could have a new edge.
  unsigned ready;
  bool may_have_edge;
};

// The listener is the last member.
static struct member *members, *listener;
static size_t member_count;
static int epoll = -1, outer_epoll = -1;

static const struct way {
  const char *name;
  void (*wait)(int milliseconds);
  unsigned trigger;
} *way;

#define EACH_OPEN(member) \
  for (struct member *member = members; member < members + member_count; member++) \
    if (member->talk.fd >= 0)

// A wait that a signal has ended gives no events.
static bool was_interrupted;
#define WAIT(call) ({ int count_ = (call); count_ < 0 && errno == EINTR ? (was_interrupted = true, 0) : CHECK(count_); })

static void wait_in_select(int milliseconds) {
  fd_set readable, writable;
  FD_ZERO(&readable);
  FD_ZERO(&writable);
  EACH_OPEN(member) {
    if (member->wanted & POLLIN) FD_SET(member->talk.fd, &readable);
    if (member->wanted & POLLOUT) FD_SET(member->talk.fd, &writable);
  }
  struct timeval limit = {milliseconds / 1000, milliseconds % 1000 * 1000};
  int count = WAIT(select(FD_SETSIZE, &readable, &writable, NULL, &limit));
  if (was_interrupted) return;
  EACH_OPEN(member) {
    int fd = member->talk.fd;
    member->reported = (FD_ISSET(fd, &readable) ? POLLIN : 0) | (FD_ISSET(fd, &writable) ? POLLOUT : 0);
    count -= __builtin_popcount(member->reported);
  }
  if (count) errx(1, "select's count is off by %d", count);
}

static void wait_in_poll(int milliseconds) {
  struct pollfd entries[member_count];
  for (size_t i = 0; i < member_count; i++) entries[i] = (struct pollfd){members[i].talk.fd, members[i].wanted, 0};
  int count = WAIT(poll(entries, member_count, milliseconds));
  if (was_interrupted) return;
  for (size_t i = 0; i < member_count; i++) count -= (members[i].reported = entries[i].revents) != 0;
  if (count) errx(1, "poll's count is off by %d", count);
}

static void update_registrations(void) {
  if (epoll < 0) return;
  EACH_OPEN(member) {
    unsigned trigger = member == listener ? 0 : way->trigger;
    unsigned events = (trigger == EPOLLET ? EPOLLIN | EPOLLOUT : member->wanted) | trigger;
    if (member->is_registered && member->registered == events) continue;
    // Event loops differ on how they silence a descriptor.
    bool deletes = events == 0 && member->is_registered && member->talk.fd % 2;
    int operation = deletes ? EPOLL_CTL_DEL : member->is_registered ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (events == 0 && !member->is_registered) continue;
    CHECK(epoll_ctl(epoll, operation, member->talk.fd, &(struct epoll_event){events, {.ptr = member}}));
    member->is_registered = !deletes;
    member->registered = events;
  }
}

static int take_epoll_events(int milliseconds) {
  struct epoll_event events[16];
  memset(events, UNTOUCHED, sizeof events);
  int count = WAIT(epoll_wait(epoll, events, COUNT(events), milliseconds));
  for (unsigned char *byte = (void *)&events[count]; byte < (unsigned char *)&events[COUNT(events)]; byte++)
    if (*byte != UNTOUCHED) errx(1, "epoll_wait wrote past the %d events that it gave", count);
  for (int i = 0; i < count; i++) {
    struct member *member = events[i].data.ptr;
    if (member < members || member > listener || member->talk.fd < 0) errx(1, "epoll_wait gave foreign data");
    if (member->reported) fail(&member->talk, "one epoll_wait names a connection twice");
    if (member->registered == UINT32_MAX) fail(&member->talk, "a spent one-shot registration fired");
    member->reported = events[i].events;
    if (member->registered & EPOLLONESHOT) member->registered = UINT32_MAX;
  }
  return count;
}

static void wait_in_epoll(int milliseconds) { take_epoll_events(milliseconds); }

static void wait_in_outer_epoll(int milliseconds) {
  if (WAIT(epoll_wait(outer_epoll, &(struct epoll_event){0}, 1, milliseconds)) && !take_epoll_events(0) && !was_interrupted)
    errx(1, "an outer set fired, and the inner one had nothing");
}

static void wait_in_outer_poll(int milliseconds) {
  if (WAIT(poll(&(struct pollfd){epoll, POLLIN, 0}, 1, milliseconds)) && !take_epoll_events(0) && !was_interrupted)
    errx(1, "poll found a set readable that had nothing");
}

static const struct way ways[] = {
    {"select", wait_in_select, 0},    {"poll", wait_in_poll, 0},
    {"level", wait_in_epoll, 0},      {"oneshot", wait_in_epoll, EPOLLONESHOT},
    {"edge", wait_in_epoll, EPOLLET}, {"nested", wait_in_outer_epoll, EPOLLET},
    {"polled", wait_in_outer_poll, 0},
};

// Nobody else uses the socket, so what a wait has reported still holds for the next call.
static void serve_level(struct member *member) {
  struct conversation *talk = &member->talk;
  if (member->reported & ~(member->wanted | POLLHUP)) fail(talk, "a wait reports what nobody asked for");
  if (member->reported & POLLOUT && send_some(talk, MSG_DONTWAIT) == REFUSED)
    fail(talk, "a send is refused after a wait has said writable");
  if (member->reported & POLLIN && receive_some(talk, MSG_DONTWAIT) == REFUSED)
    fail(talk, "a read finds nothing after a wait has said readable");
}

// An event needs a cause since the last: new bytes, their end, room after a refusal, or a shutdown.
static void serve_edge(struct member *member) {
  struct conversation *talk = &member->talk;
  if (member->reported) {
    bool is_news = member->reported & (POLLIN | (POLLOUT & ~member->ready));
    if (!is_news && !member->may_have_edge && !talk->has_shut_down) fail(talk, "an edge has no cause");
    member->may_have_edge = !(member->reported & POLLOUT);
    member->ready = member->reported & (POLLIN | POLLOUT);
  }
  unsigned promised = member->reported, usable = member->ready & wishes(talk);
  if (usable & POLLOUT) {
    enum outcome outcome = send_some(talk, MSG_DONTWAIT);
    if (outcome == REFUSED && promised & POLLOUT) fail(talk, "a send is refused after an edge has said writable");
    if (outcome != MOVED) member->ready &= ~POLLOUT;
    // The kernel may have found the socket full by itself.
    member->may_have_edge = true;
  }
  if (usable & POLLIN) {
    enum outcome outcome = receive_some(talk, MSG_DONTWAIT);
    if (outcome == REFUSED && promised & POLLIN) fail(talk, "a read finds nothing after an edge has said readable");
    if (outcome == REFUSED) member->ready &= ~POLLIN;
    member->may_have_edge |= outcome != REFUSED;
  }
}

static struct member *free_place(void) {
  for (struct member *member = members; member < listener; member++)
    if (member->talk.fd < 0) return member;
  return NULL;
}

// Looks at every member's wishes. Gives how long a wait may last, or -1 if nothing is left to wait for.
static int prepare_wait(void) {
  int64_t limit = -1, now = now_us();
  EACH_OPEN(member) {
    int64_t span = LONGEST_WAIT_MS;
    if (member == listener) {
      member->wanted = free_place() ? POLLIN : 0;
    } else {
      check_progress(&member->talk);
      member->wanted = wishes(&member->talk);
      if (member->talk.thinks_until > now) span = (member->talk.thinks_until - now) / 1000 + 1;
      if (member->ready & member->wanted) span = 0;
    }
    member->reported = 0;
    if (limit < 0 || span < limit) limit = span;
  }
  update_registrations();
  return limit;
}

static void start_conversation(struct member *place) { *place = (struct member){.talk = begin(next_connection())}; }

int member_socket(size_t place) { return members[place].talk.fd; }

static void end_conversation(struct member *member) {
  // While another thread's child holds the socket, closing it would leave its entry in the set.
  if (settings.is_meddled_with && member->is_registered) CHECK(epoll_ctl(epoll, EPOLL_CTL_DEL, member->talk.fd, NULL));
  finish(&member->talk);
}

bool run_loop(const char *name) {
  for (way = ways; strcmp(way->name, name);)
    if (++way == ways + COUNT(ways)) return false;
  member_count = settings.width + 1;
  members = calloc(member_count, sizeof *members);
  listener = &members[settings.width];
  for (size_t i = 0; i < member_count; i++) members[i].talk.fd = i == settings.width ? settings.listener : -1;
  if (way->wait != wait_in_select && way->wait != wait_in_poll) epoll = CHECK(epoll_create1(0));
  if (way->wait == wait_in_outer_epoll) {
    outer_epoll = CHECK(epoll_create1(0));
    CHECK(epoll_ctl(outer_epoll, EPOLL_CTL_ADD, epoll, &(struct epoll_event){.events = EPOLLIN}));
  }
  lock_members();
  start_meddling();
  for (;;) {
    for (struct member *place; !settings.is_server && !is_time_up() && (place = free_place());) start_conversation(place);
    int limit = prepare_wait();
    if (limit < 0) return true;
    int64_t due = now_us() + limit * 1000;
    was_interrupted = false;
    unlock_members();
    way->wait(limit);
    lock_members();
    bool has_event = was_interrupted || now_us() >= due;
    EACH_OPEN(member) {
      has_event |= member->reported != 0;
      check_events(&member->talk, member->reported);
      if (member == listener) {
        if (member->reported) start_conversation(free_place());
        continue;
      }
      (way->trigger == EPOLLET ? serve_edge : serve_level)(member);
      if (is_over(&member->talk)) end_conversation(member);
    }
    if (!has_event) errx(1, "a wait ended early with nothing to give");
  }
}
