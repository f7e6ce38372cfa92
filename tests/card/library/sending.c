// A request is judged and put on the wire when it is posted. Its arrival and its completion carry the time at which
// they show. So the peer's process has no part in an acknowledgement, and may be stopped.
#include <string.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "card.h"

enum { PACKET = 4096 };
static const uint64_t NO_ANSWER_TIME = 3600 * 1000000000ull;

// Each process has a link of its own.
static _Atomic uint64_t link_busy_until;

// Gives the time at which the last byte has left.
static uint64_t occupy_link(struct pair *pair, uint64_t posted, uint64_t size) {
  uint64_t before = atomic_load_explicit(&link_busy_until, memory_order_relaxed), end;
  do end = MAX(MAX(posted, before), pair->life.busy_until) + MAX(SHORTEST_REQUEST, size * 8 / fabric->gigabits);
  while (!atomic_compare_exchange_weak(&link_busy_until, &before, end));
  return pair->life.busy_until = end;
}

static bool is_reachable(const struct pair *pair) {
  const struct wire *wire = pair->life.outgoing;
  // An old kernel gives the parent fresh pages at a fork, and the card goes on reading the others.
  bool has_lost_queues = fabric->has_old_kernel && pair->life.forks != forks;
  return wire && wire->gate & GATE_OPEN && wire->peer == pair->verbs.qp_num && wire->sequence == pair->life.sequence &&
         !has_lost_queues && !fabric->is_cut;
}

// Finds room for a payload behind those that have yet to land.
static bool make_room(struct life *life, uint32_t size) {
  uint64_t landed = life->outgoing->landed;
  uint32_t oldest = life->outgoing->arrivals[landed % DEEPEST_QUEUE].offset;
  bool is_empty = landed == life->sent;
  if (!is_empty && life->offset < oldest) return size < oldest - life->offset;
  if (!is_empty && size <= WIRE_BYTES - life->offset) return true;
  life->offset = 0;
  return size < (is_empty ? WIRE_BYTES : oldest);
}

// Pinned pages outlive their mapping, so a large buffer that has gone is no crash.
static void load(char *to, const struct ibv_sge *from) {
  if (from->length <= LARGE_PAYLOAD) return (void)memcpy(to, (void *)from->addr, from->length);
  process_vm_readv(getpid(), &(struct iovec){to, from->length}, 1, &(struct iovec){(void *)from->addr, from->length}, 1,
                   0);
}

// What the peer's card makes of a request. It fills in what the peer's receive will show.
static enum ibv_wc_status judge(struct pair *pair, const struct ibv_send_wr *request, struct arrival *arrival) {
  struct life *life = &pair->life;
  struct wire *wire = life->outgoing;
  uint32_t access = request->opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
  if (life->peer_receives == life->peer_receives_used) life->peer_receives = wire->receives;
  if (arrival->takes_receive && life->peer_receives == life->peer_receives_used)
    return count(pair->verbs.context, COUNT_overruns, 1), IBV_WC_RNR_RETRY_EXC_ERR;
  arrival->receive = life->peer_receives_used;
  if (arrival->is_send && arrival->size > wire->receive_sizes[arrival->receive % DEEPEST_QUEUE])
    return arrival->status = IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR;
  if (arrival->is_send) return IBV_WC_SUCCESS;
  arrival->status = IBV_WC_WR_FLUSH_ERR;
  if (!(wire->access & access)) return IBV_WC_REM_INV_REQ_ERR;
  if (arrival->size && !key_allows(arrival->key, wire->domain, arrival->address, arrival->size, access))
    return IBV_WC_REM_ACCESS_ERR;
  if (access == IBV_ACCESS_REMOTE_READ && arrival->size != 1)
    return fault(pair->verbs.context, "only RDMA reads of one byte are modelled, and that is not moved"), IBV_WC_GENERAL_ERR;
  return arrival->status = IBV_WC_SUCCESS;
}

static bool is_garbled(const struct ibv_send_wr *request, const struct arrival *arrival) {
  const uint64_t garbled_one_in = 64;
  static _Atomic uint64_t inline_requests;
  bool is_inline = request->send_flags & IBV_SEND_INLINE;
  if (is_inline && fabric->profile.garbles_inline) return ++inline_requests % garbled_one_in == 0;
  return (fabric->fault == FAULT_inline && is_inline) || (fabric->fault == FAULT_sends && arrival->is_send && !is_inline) ||
         (fabric->fault == FAULT_writes && !arrival->takes_receive);
}

static enum ibv_wc_status transmit(struct pair *pair, const struct ibv_send_wr *request, struct ibv_sge piece,
                                   uint64_t time) {
  struct life *life = &pair->life;
  struct wire *wire = life->outgoing;
  if (!is_reachable(pair) || (fabric->fault == FAULT_narrow && piece.length >= PACKET)) return IBV_WC_RETRY_EXC_ERR;
  if (life->sent - life->peer_taken == DEEPEST_QUEUE) life->peer_taken = wire->taken;
  if (life->sent - life->peer_taken == DEEPEST_QUEUE)
    return fault(pair->verbs.context, "too many requests wait for the peer to poll"), IBV_WC_GENERAL_ERR;
  struct arrival *arrival = &wire->arrivals[life->sent % DEEPEST_QUEUE];
  arrival->time = time;
  arrival->address = request->wr.rdma.remote_addr;
  arrival->key = request->wr.rdma.rkey;
  arrival->size = piece.length;
  arrival->immediate = fabric->fault == FAULT_immediate ? 0 : request->imm_data;
  arrival->status = IBV_WC_SUCCESS;
  arrival->is_send = request->opcode == IBV_WR_SEND || request->opcode == IBV_WR_SEND_WITH_IMM;
  arrival->has_immediate = request->opcode == IBV_WR_SEND_WITH_IMM || request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  arrival->takes_receive = arrival->is_send || arrival->has_immediate;
  enum ibv_wc_status status = judge(pair, request, arrival);
  if (request->opcode == IBV_WR_RDMA_READ && !status) return status;
  arrival->is_moved = !status && piece.length && (piece.length <= LARGE_PAYLOAD || fabric->moves_large_payloads);
  if (!status) count(pair->verbs.context, COUNT_bytes, piece.length);
  if (!arrival->status && (status || !(arrival->is_moved || arrival->takes_receive))) return status;

  bool is_long = arrival->is_moved && piece.length > SHORT_PAYLOAD;
  if (is_long && !make_room(life, piece.length))
    return fault(pair->verbs.context, "too many bytes wait for the peer to poll"), IBV_WC_GENERAL_ERR;
  arrival->offset = life->offset;
  char *bytes = is_long ? wire->bytes + life->offset : arrival->bytes;
  if (arrival->is_moved) load(bytes, &piece);
  if (arrival->is_moved && is_garbled(request, arrival)) bytes[piece.length - 1] ^= 1;
  if (is_long) life->offset += piece.length;
  // This is the acknowledgement: a peer that closes its gate gets exactly the requests that the gate has counted.
  if (!atomic_compare_exchange_strong(&wire->gate, &(uint64_t){GATE_OPEN | life->sent},
                                      (status ? 0 : GATE_OPEN) | (life->sent + 1)))
    return IBV_WC_RETRY_EXC_ERR;
  life->peer_receives_used += arrival->takes_receive;
  atomic_store_explicit(&arrival->number, ++life->sent, memory_order_release);
  if (status || arrival->takes_receive) ring(pair->verbs.context, wire->bell, time);
  return status;
}

// A card goes on with a chain when the posting thread loses its core, often to the very peer that it has woken. So a
// read is judged before the request ahead of it can reach that peer's program.
static bool is_answered_read(struct pair *pair, const struct ibv_send_wr *request) {
  if (!request || request->opcode != IBV_WR_RDMA_READ || request->num_sge != 1 || !is_reachable(pair)) return false;
  struct arrival arrival = {
      .address = request->wr.rdma.remote_addr, .key = request->wr.rdma.rkey, .size = request->sg_list->length};
  return judge(pair, request, &arrival) == IBV_WC_SUCCESS;
}

static void carry_out(struct pair *pair, const struct ibv_send_wr *request, struct ibv_sge piece, struct request *done,
                      uint64_t time, bool is_answered) {
  struct life *life = &pair->life;
  bool is_inline = request->send_flags & IBV_SEND_INLINE && !fabric->profile.ignores_inline;
  done->time = time;
  if (life->is_doomed) {
    done->status = IBV_WC_WR_FLUSH_ERR;
  } else if (request->opcode == IBV_WR_BIND_MW || request->opcode == IBV_WR_LOCAL_INV) {
    bool binds = request->opcode == IBV_WR_BIND_MW;
    done->opcode = binds ? IBV_WC_BIND_MW : IBV_WC_LOCAL_INV;
    done->status = binds ? bind_window(pair, request) : invalidate_window(pair, request->invalidate_rkey);
    if (fabric->fault == FAULT_windows) done->status = IBV_WC_MW_BIND_ERR;
    done->time = life->busy_until = MAX(time, life->busy_until) + WINDOW_TIME;
  } else if (piece.length && !is_inline &&
             !key_allows(piece.lkey, pair->verbs.pd->handle, piece.addr, piece.length, 0)) {
    done->status = IBV_WC_LOC_PROT_ERR;
  } else if (life->has_accepted && !(life->incoming->gate & ~GATE_OPEN) && life->incoming->gate) {
    fault(pair->verbs.context, "the end that has accepted sends first");
    done->status = IBV_WC_GENERAL_ERR;
  } else if (fabric->profile.is_iwarp && (life->is_silenced |= fabric->is_cut)) {
    if (request->opcode == IBV_WR_RDMA_READ) done->time += NO_ANSWER_TIME;
  } else {
    uint64_t arrival = occupy_link(pair, time, piece.length) + ONE_WAY;
    done->opcode =
        request->opcode == IBV_WR_SEND || request->opcode == IBV_WR_SEND_WITH_IMM ? IBV_WC_SEND : IBV_WC_RDMA_WRITE;
    done->status = is_answered ? IBV_WC_SUCCESS : transmit(pair, request, piece, arrival);
    done->time = arrival + (done->status == IBV_WC_RETRY_EXC_ERR ? life->give_up_time : ONE_WAY);
  }
  life->is_doomed |= done->status != IBV_WC_SUCCESS;
  done->time = life->last_completion = MAX(done->time, life->last_completion);
}

static int check(const struct pair *pair, const struct ibv_send_wr *request) {
  if (pair->verbs.state < IBV_QPS_RTS || request->num_sge > 1) return EINVAL;
  if (request->opcode > IBV_WR_RDMA_READ && request->opcode != IBV_WR_BIND_MW && request->opcode != IBV_WR_LOCAL_INV)
    return EINVAL;
  if (fabric->profile.is_iwarp && request->opcode != IBV_WR_RDMA_WRITE && request->opcode != IBV_WR_SEND &&
      request->opcode != IBV_WR_RDMA_READ)
    return fault(pair->verbs.context, "an operation that not every iWARP device has"), EINVAL;
  bool is_inline = request->num_sge && request->send_flags & IBV_SEND_INLINE && !fabric->profile.ignores_inline;
  if (is_inline && request->sg_list->length > pair->grant.max_inline_data) return EINVAL;
  if (pair->life.posted - pair->life.reaped == pair->grant.max_send_wr)
    return count(pair->verbs.context, COUNT_overruns, 1), ENOMEM;
  return 0;
}

int post_send(struct ibv_qp *verbs, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
  struct pair *pair = (struct pair *)verbs;
  if (fabric->profile.enters_kernel_to_post) syscall(SYS_getppid);
  uint64_t time = now(), first_completion = ARMED, requests = 0;
  struct ibv_sge piece = {0};
  int error = 0;
  bool is_answered = false, has_chain_bug = fabric->fault == FAULT_chain || fabric->profile.has_chain_bug;
  pthread_mutex_lock(&verbs->mutex);
  for (; request && !(error = check(pair, request)); request = request->next, requests++) {
    struct request *done = &pair->requests[pair->life.posted++ % pair->grant.max_send_wr];
    *done = (struct request){.id = request->wr_id,
                             .is_signalled = pair->signals_all || request->send_flags & IBV_SEND_SIGNALED};
    piece = request->num_sge ? *request->sg_list : has_chain_bug ? piece : (struct ibv_sge){0};
    bool is_next_answered = is_answered_read(pair, request->next);
    carry_out(pair, request, piece, done, time, is_answered);
    is_answered = is_next_answered;
    if (done->is_signalled || done->status) first_completion = MIN(first_completion, done->time);
  }
  pthread_mutex_unlock(&verbs->mutex);
  waiting_since = 0;
  count(verbs->context, COUNT_doorbells, 1);
  count(verbs->context, COUNT_requests, requests);
  if (first_completion != ARMED) ring(verbs->context, ((struct queue *)verbs->send_cq)->bell, first_completion);
  *refused = request;
  return error;
}
