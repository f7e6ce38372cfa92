// Passes connection requests, replies and disconnections between event channels, as InfiniBand's manager does.
#include "exchange.h"

#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>

enum { NO_LISTENER = 8, STALE_CONNECTION = 10, BY_CONSUMER = 28, REQUEST_GREETING = 56 };

struct end {
  int socket;
  uint32_t name, pair;
  // It has hung up. Until the other end has too, that one's manager still knows this queue pair.
  bool is_gone;
};

static struct call {
  struct end ends[2];  // The caller, and the callee.
  bool is_established;
} * calls;
static size_t count;

static void tell_end(struct end end, struct note note, int event, int status) {
  note.kind = EVENT;
  note.name = end.name;
  note.event = event;
  note.status = status;
  if (event == RDMA_CM_EVENT_REJECTED) fabric->contexts[0].counts[COUNT_rejections]++;
  if (!end.is_gone) tell(end.socket, &note);
}

static bool is_stale(uint32_t pair) {
  for (struct call *call = calls; call < calls + count; call++)
    for (int side = 0; side < 2; side++)
      if (call->ends[side].pair == pair && !call->ends[!side].is_gone) return true;
  return false;
}

static void place_call(int socket, struct note note) {
  struct end caller = {socket, note.name, note.pair, false};
  uint32_t port = note.space * PORTS + ntohs(note.to.v4.sin_port);
  note.listener = fabric->ports[port].listener;
  struct end callee = {socket_of_channel(fabric->ports[port].owner), ++fabric->last_name, 0, false};
  if (fabric->is_cut) return tell_end(caller, (struct note){0}, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
  if (is_stale(note.pair)) return tell_end(caller, (struct note){0}, RDMA_CM_EVENT_REJECTED, STALE_CONNECTION);
  if (!note.listener || callee.socket < 0)
    return tell_end(caller, (struct note){0}, RDMA_CM_EVENT_REJECTED, NO_LISTENER);
  calls = realloc(calls, ++count * sizeof *calls);
  calls[count - 1] = (struct call){{caller, callee}, false};
  note.greeting_size = REQUEST_GREETING;
  tell_end(callee, note, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
}

static void hang_up(struct call *call, int side) {
  struct end other = call->ends[!side];
  call->ends[side].is_gone = true;
  if (call->is_established)
    tell_end(other, (struct note){0}, RDMA_CM_EVENT_DISCONNECTED, 0);
  else
    tell_end(other, (struct note){0}, RDMA_CM_EVENT_REJECTED, BY_CONSUMER);
  if (other.is_gone || !call->is_established) *call = calls[--count];
}

static void accept_call(struct call *call, struct note note) {
  if (is_stale(note.pair)) {
    for (int side = 0; side < 2; side++)
      tell_end(call->ends[side], (struct note){0}, RDMA_CM_EVENT_REJECTED, STALE_CONNECTION);
    *call = calls[--count];
    return;
  }
  call->ends[1].pair = note.pair;
  note.greeting_size = LONGEST_GREETING;
  tell_end(call->ends[0], note, RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
}

void handle_call(int socket, const struct note *note) {
  if (note->kind == CONNECT) return place_call(socket, *note);
  for (struct call *call = calls; call < calls + count; call++)
    for (int side = 0; side < 2; side++) {
      if (call->ends[side].name != note->name || call->ends[side].is_gone) continue;
      if (note->kind == ACCEPT) return accept_call(call, *note);
      if (note->kind == HANG_UP) return hang_up(call, side);
      call->is_established = true;
      return tell_end(call->ends[1], (struct note){0}, RDMA_CM_EVENT_ESTABLISHED, 0);
    }
}

void end_calls_of(int socket) {
  // A call that ends is replaced by the last, which has been seen already.
  for (int side = 0; side < 2; side++)
    for (size_t i = count; i-- > 0;)
      if (calls[i].ends[side].socket == socket && !calls[i].ends[side].is_gone) hang_up(&calls[i], side);
}
