// Receives and completions. Payload lands in a process's memory when that process next polls, or ends the peer's
// access.
#include <string.h>
#include <sys/param.h>
#include <sys/uio.h>
#include <unistd.h>

#include "card.h"

// Gives the request of this number, if it is on the wire.
static struct arrival *arrival_at(struct pair *pair, uint64_t number) {
  struct wire *wire = pair->life.incoming;
  if (!wire) return NULL;
  struct arrival *arrival = &wire->arrivals[number % DEEPEST_QUEUE];
  bool is_there = pair->verbs.state == IBV_QPS_ERR
                      ? number < wire->gate
                      : atomic_load_explicit(&arrival->number, memory_order_acquire) == number + 1;
  return is_there ? arrival : NULL;
}

// Pinned pages outlive their mapping, so a large buffer that has gone is no crash.
static void store(uint64_t to, const char *from, size_t size) {
  if (size <= LARGE_PAYLOAD) return (void)memcpy((void *)to, from, size);
  process_vm_writev(getpid(), &(struct iovec){(void *)from, size}, 1, &(struct iovec){(void *)to, size}, 1, 0);
}

static void land(struct pair *pair, struct arrival *arrival) {
  struct wire *wire = pair->life.incoming;
  struct ibv_sge to = {arrival->address, arrival->size, arrival->key};
  if (arrival->is_send) to = pair->receives[arrival->receive % pair->grant.max_recv_wr].piece;
  uint32_t access = arrival->is_send ? IBV_ACCESS_LOCAL_WRITE : IBV_ACCESS_REMOTE_WRITE;
  if (!arrival->status && arrival->size && !key_allows(to.lkey, wire->domain, to.addr, arrival->size, access))
    arrival->status = IBV_WC_LOC_PROT_ERR;
  if (!arrival->status && arrival->is_moved)
    store(to.addr, arrival->size > SHORT_PAYLOAD ? wire->bytes + arrival->offset : arrival->bytes, arrival->size);
  atomic_store_explicit(&wire->landed, wire->landed + 1, memory_order_release);
}

void land_all(struct pair *pair) {
  for (struct arrival *next; pair->life.incoming && (next = arrival_at(pair, pair->life.incoming->landed));)
    land(pair, next);
}

void fail_pair(struct pair *pair) {
  struct life *life = &pair->life;
  if (pair->verbs.state == IBV_QPS_ERR) return;
  pair->verbs.state = IBV_QPS_ERR;
  life->is_doomed = true;
  if (life->incoming) life->incoming->gate &= ~GATE_OPEN;
  land_all(pair);
  uint64_t time = life->last_completion = now();
  for (uint64_t number = life->scanned; number < life->posted; number++) {
    struct request *request = &pair->requests[number % pair->grant.max_send_wr];
    if (request->time > time) {
      request->time = time;
      request->status = IBV_WC_WR_FLUSH_ERR;
    }
  }
  ring(pair->verbs.context, ((struct queue *)pair->verbs.send_cq)->bell, time);
  ring(pair->verbs.context, ((struct queue *)pair->verbs.recv_cq)->bell, time);
}

uint64_t next_completion_time(struct pair *pair) {
  uint64_t time = now(), next = ARMED;
  for (uint64_t number = pair->life.scanned; number < pair->life.posted && next == ARMED; number++) {
    const struct request *request = &pair->requests[number % pair->grant.max_send_wr];
    if ((request->is_signalled || request->status) && request->time > time) next = request->time;
  }
  const struct arrival *arrival;
  for (uint64_t number = pair->life.incoming ? pair->life.incoming->taken : 0; (arrival = arrival_at(pair, number));
       number++)
    if ((arrival->takes_receive || arrival->status) && arrival->time > time) return MIN(next, arrival->time);
  return next;
}

int post_receive(struct ibv_qp *verbs, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
  struct pair *pair = (struct pair *)verbs;
  int error = 0, posted = 0;
  pthread_mutex_lock(&verbs->mutex);
  for (struct wire *wire = pair->life.incoming; request; request = request->next) {
    if ((error = !wire || request->num_sge > 1 ? EINVAL : 0)) break;
    uint32_t number = atomic_load_explicit(&wire->receives, memory_order_relaxed);
    if ((error = number - pair->life.receives_taken == pair->grant.max_recv_wr ? ENOMEM : 0)) break;
    struct ibv_sge piece = request->num_sge ? *request->sg_list : (struct ibv_sge){0};
    pair->receives[number % pair->grant.max_recv_wr] = (__typeof__(*pair->receives)){request->wr_id, piece};
    // An unchanged size leaves the line in the peer's cache.
    if (wire->receive_sizes[number % DEEPEST_QUEUE] != piece.length)
      wire->receive_sizes[number % DEEPEST_QUEUE] = piece.length;
    atomic_store_explicit(&wire->receives, number + 1, memory_order_release);
    posted++;
  }
  count(verbs->context, COUNT_receives, posted);
  pthread_mutex_unlock(&verbs->mutex);
  if (error == ENOMEM) count(verbs->context, COUNT_overruns, 1);
  *refused = request;
  return error;
}

// Reads the clock only when it must, and then once.
static bool has_come(uint64_t time, uint64_t *clock) { return time <= (*clock = *clock ?: now()); }

static bool take_send(struct pair *pair, struct ibv_wc *completion, uint64_t *clock) {
  struct life *life = &pair->life;
  for (; life->scanned < life->posted; life->scanned++) {
    const struct request *request = &pair->requests[life->scanned % pair->grant.max_send_wr];
    if (!request->is_signalled && !request->status) continue;
    if (pair->verbs.state != IBV_QPS_ERR && !has_come(request->time, clock)) return false;
    *completion = (struct ibv_wc){.wr_id = request->id, .status = request->status, .opcode = request->opcode};
    life->reaped = ++life->scanned;
    if (completion->status) fail_pair(pair);
    return true;
  }
  return false;
}

static enum ibv_wc_opcode opcode_of(const struct arrival *arrival) {
  if (arrival->has_immediate && fabric->profile.opcode_with_immediate) return fabric->profile.opcode_with_immediate;
  return arrival->is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM;
}

static bool take_receive(struct pair *pair, struct ibv_wc *completion, uint64_t *clock) {
  struct life *life = &pair->life;
  struct wire *wire = life->incoming;
  if (!wire) return false;
  *completion = (struct ibv_wc){.status = IBV_WC_WR_FLUSH_ERR};
  bool is_taken = false;
  for (struct arrival *arrival; !is_taken && (arrival = arrival_at(pair, wire->taken));) {
    // A card puts the bytes in place before their completion, and the entry after it is the poller's own.
    __builtin_prefetch(arrival->bytes);
    __builtin_prefetch(&wire->arrivals[(wire->taken + 1) % DEEPEST_QUEUE]);
    if (pair->verbs.state != IBV_QPS_ERR && !has_come(arrival->time, clock)) return false;
    if (wire->landed == wire->taken) land(pair, arrival);
    enum ibv_wc_status status = arrival->status;
    if ((is_taken = arrival->takes_receive))
      *completion = (struct ibv_wc){.status = status,
                                    .opcode = opcode_of(arrival),
                                    .byte_len = arrival->size,
                                    .imm_data = arrival->immediate,
                                    .wc_flags = arrival->has_immediate ? IBV_WC_WITH_IMM : 0};
    atomic_store_explicit(&wire->taken, wire->taken + 1, memory_order_release);
    if (status) fail_pair(pair);
  }
  if (!is_taken && (pair->verbs.state != IBV_QPS_ERR || life->receives_taken == wire->receives)) return false;
  completion->wr_id = pair->receives[life->receives_taken++ % pair->grant.max_recv_wr].id;
  return true;
}

// Whether more completions can be waiting than the queue holds. The count is exact only where the bound is passed.
static bool has_overrun(struct queue *queue, struct pair *pair, uint64_t *clock) {
  struct life *life = &pair->life;
  bool has_sends = pair->verbs.send_cq == &queue->verbs,
       has_receives = pair->verbs.recv_cq == &queue->verbs && life->incoming;
  int waiting = 0;
  if (has_sends * pair->grant.max_send_wr + has_receives * pair->grant.max_recv_wr <= (uint32_t)queue->verbs.cqe)
    return false;
  for (uint64_t number = life->scanned; has_sends && number < life->posted; number++) {
    const struct request *request = &pair->requests[number % pair->grant.max_send_wr];
    waiting += (request->is_signalled || request->status) && has_come(request->time, clock);
  }
  const struct arrival *arrival;
  for (uint64_t number = has_receives ? life->incoming->taken : 0; has_receives && (arrival = arrival_at(pair, number));
       number++)
    waiting += arrival->takes_receive && has_come(arrival->time, clock);
  return waiting > queue->verbs.cqe;
}

_Thread_local uint64_t waiting_since;

// A longer gap between two polls is a sleep, and takes no processor time.
enum { LONGEST_SPIN = 3000 };

static void count_waiting(struct ibv_context *context, uint64_t time, bool goes_on) {
  if (time - waiting_since < LONGEST_SPIN) count(context, COUNT_waiting_nanoseconds, time - waiting_since);
  waiting_since = goes_on ? time : 0;
}

int poll_queue(struct ibv_cq *verbs, int most, struct ibv_wc *completions) {
  struct queue *queue = (struct queue *)verbs;
  uint64_t clock = 0;
  int found = 0;
  pthread_mutex_lock(&verbs->mutex);
  for (size_t i = 0; i < queue->pair_count && found >= 0; i++) {
    struct pair *pair = queue->pairs[i];
    pthread_mutex_lock(&pair->verbs.mutex);
    if (has_overrun(queue, pair, &clock)) {
      fault(verbs->context, "a completion queue has overrun");
      found = -1;
    }
    while (found >= 0 && found < most &&
           ((pair->verbs.send_cq == verbs && take_send(pair, &completions[found], &clock)) ||
            (pair->verbs.recv_cq == verbs && take_receive(pair, &completions[found], &clock))))
      completions[found++].qp_num = pair->verbs.qp_num;
    pthread_mutex_unlock(&pair->verbs.mutex);
  }
  pthread_mutex_unlock(&verbs->mutex);
  if (!fabric->moves_large_payloads) count_waiting(verbs->context, clock ?: now(), found == 0);
  return found;
}
