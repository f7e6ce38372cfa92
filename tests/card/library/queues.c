// Makes, changes and destroys completion queues and queue pairs.
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "card.h"

struct pair *own_pairs[PAIRS];

static size_t power_of_two(size_t least) {
  size_t power = 1;
  while (power < least) power *= 2;
  return power;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *queue_context,
                             struct ibv_comp_channel *channel, int vector) {
  if ((errno = depth < 1 || vector < 0 || vector >= context->num_comp_vectors ? EINVAL : check_context(context)))
    return NULL;
  size_t entries = power_of_two(depth + 1), pinned = entries * fabric->profile.completion_bytes;
  if (!pin(pinned)) return NULL;
  struct queue *queue = calloc(1, sizeof *queue);
  if (!queue || !(queue->bell = CLAIM(bells, bell_cursor, index_of(context))))
    return unpin(pinned), free(queue), FAIL(ENOMEM, NULL);
  queue->verbs =
      (struct ibv_cq){.context = context, .channel = channel, .cq_context = queue_context, .cqe = entries - 1};
  queue->pinned = pinned;
  fabric->bells[queue->bell].due = UNARMED;
  if (channel) {
    fabric->bells[queue->bell].channel = ((struct channel *)channel)->name;
    channel->refcnt++;
  }
  count(context, COUNT_completion_queues, 1);
  return &queue->verbs;
}

int ibv_destroy_cq(struct ibv_cq *verbs) {
  struct queue *queue = (struct queue *)verbs;
  int error = queue->pair_count ? EBUSY : check_context(verbs->context);
  if (error) return error;
  if (verbs->channel) verbs->channel->refcnt--;
  fabric->bells[queue->bell].due = UNARMED;
  fabric->bells[queue->bell].owner = 0;
  unpin(queue->pinned);
  free(queue->pairs);
  free(queue);
  return 0;
}

static void join(struct ibv_cq *verbs, struct pair *pair) {
  struct queue *queue = (struct queue *)verbs;
  pthread_mutex_lock(&verbs->mutex);
  queue->pairs = realloc(queue->pairs, ++queue->pair_count * sizeof *queue->pairs);
  queue->pairs[queue->pair_count - 1] = pair;
  pthread_mutex_unlock(&verbs->mutex);
}

static void leave(struct ibv_cq *verbs, struct pair *pair) {
  struct queue *queue = (struct queue *)verbs;
  pthread_mutex_lock(&verbs->mutex);
  for (size_t i = queue->pair_count; i-- > 0;)
    if (queue->pairs[i] == pair) queue->pairs[i] = queue->pairs[--queue->pair_count];
  pthread_mutex_unlock(&verbs->mutex);
}

// Changes what is asked to what is granted, and gives the bytes that the card pins for it.
static int grant(struct ibv_qp_cap *cap, size_t *pinned) {
  const struct profile *profile = &fabric->profile;
  const size_t block = 64, receive_bytes = 16;
  if (profile->ignores_inline && !profile->claims_inline) cap->max_inline_data = 0;
  if ((cap->max_inline_data > profile->most_inline && !profile->ignores_inline) || cap->max_send_sge > 1 || cap->max_recv_sge > 1 ||
      !cap->max_send_wr || !cap->max_recv_wr || MAX(cap->max_send_wr, cap->max_recv_wr) > DEEPEST_QUEUE)
    return EINVAL;
  size_t request = roundup(profile->request_bytes + cap->max_inline_data, block);
  *pinned = request ? power_of_two(cap->max_send_wr * request) + power_of_two(cap->max_recv_wr) * receive_bytes : 0;
  return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *verbs, struct ibv_qp_init_attr *wanted) {
  uint64_t start = now();
  size_t pinned;
  struct domain *domain = (struct domain *)verbs;
  while (fabric->is_stalled) spend(now(), CREATE_TIME);
  if (wanted->qp_type != IBV_QPT_RC || wanted->srq) return FAIL(EOPNOTSUPP, NULL);
  if ((errno = check_context(verbs->context) ?: grant(&wanted->cap, &pinned)) || !pin(pinned)) return NULL;
  size_t requests = wanted->cap.max_send_wr * sizeof(struct request);
  struct pair *pair = calloc(1, sizeof *pair + requests + wanted->cap.max_recv_wr * sizeof *pair->receives);
  uint32_t number = pair ? CLAIM(pairs, pair_cursor, index_of(verbs->context)) : 0;
  if (!number) return unpin(pinned), free(pair), FAIL(ENOMEM, NULL);
  pair->verbs = (struct ibv_qp){.context = verbs->context,
                                .qp_context = wanted->qp_context,
                                .pd = verbs,
                                .qp_num = number,
                                .send_cq = wanted->send_cq,
                                .recv_cq = wanted->recv_cq,
                                .qp_type = IBV_QPT_RC};
  pair->grant = wanted->cap;
  pair->signals_all = wanted->sq_sig_all;
  pair->pinned = pinned;
  pair->requests = (void *)(pair + 1);
  pair->receives = (void *)((char *)(pair + 1) + requests);
  join(wanted->send_cq, pair);
  if (wanted->recv_cq != wanted->send_cq) join(wanted->recv_cq, pair);
  pthread_mutex_lock(&domain->lock);
  pair->next_in_domain = domain->pairs;
  domain->pairs = pair;
  pthread_mutex_unlock(&domain->lock);
  own_pairs[number] = pair;
  fabric->live_pairs++;
  count(verbs->context, COUNT_queue_pairs, 1);
  spend(start, CREATE_TIME);
  return &pair->verbs;
}

static struct wire *map_wire(uint32_t number, int flags) {
  char name[16];
  sprintf(name, "%u", number);
  struct wire *wire = map_file(fabric_folder, name, sizeof *wire, flags);
  if (wire) madvise(wire, sizeof *wire, MADV_DONTFORK);
  return wire;
}

static void reset(struct pair *pair) {
  if (pair->life.incoming) {
    char path[PATH_MAX + 32];
    fail_pair(pair);
    munmap(pair->life.incoming, sizeof(struct wire));
    sprintf(path, "%s/%u", fabric_folder, pair->verbs.qp_num);
    unlink(path);
  }
  if (pair->life.outgoing) munmap(pair->life.outgoing, sizeof(struct wire));
  pair->life = (struct life){0};
}

static bool has(int mask, int needed) { return (mask & needed) == needed; }

static int enter(struct pair *pair, const struct ibv_qp_attr *to, int mask) {
  struct life *life = &pair->life;
  enum ibv_qp_state from = pair->verbs.state;
  switch (to->qp_state) {
    case IBV_QPS_RESET:
      reset(pair);
      return 0;
    case IBV_QPS_ERR:
      fail_pair(pair);
      return 0;
    case IBV_QPS_INIT:
      if (from > IBV_QPS_INIT ||
          (from == IBV_QPS_RESET && !has(mask, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)))
        return EINVAL;
      if (!life->incoming && !(life->incoming = map_wire(pair->verbs.qp_num, O_CREAT))) return errno;
      life->incoming->domain = pair->verbs.pd->handle;
      life->incoming->bell = ((struct queue *)pair->verbs.recv_cq)->bell;
      if (mask & IBV_QP_ACCESS_FLAGS) life->incoming->access = to->qp_access_flags;
      life->forks = forks;
      return 0;
    case IBV_QPS_RTR:
      if (from != IBV_QPS_INIT || !has(mask, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN))
        return EINVAL;
      // A peer that is not there shows only when a request times out.
      if (!(life->outgoing = map_wire(to->dest_qp_num, 0)) && errno == EMFILE) return EMFILE;
      life->incoming->peer = to->dest_qp_num;
      life->incoming->sequence = to->rq_psn;
      if (mask & IBV_QP_ACCESS_FLAGS) life->incoming->access = to->qp_access_flags;
      life->incoming->gate = GATE_OPEN;
      return 0;
    case IBV_QPS_RTS:
      if (from != IBV_QPS_RTR || !has(mask, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY))
        return EINVAL;
      life->sequence = to->sq_psn;
      life->give_up_time = (4096ull << to->timeout) * (to->retry_cnt + 1);
      return 0;
    default:
      return EINVAL;
  }
}

int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *to, int mask) {
  uint64_t start = now();
  struct ibv_qp_attr failed = {.qp_state = IBV_QPS_ERR};
  int error = mask & IBV_QP_STATE ? check_context(pair->context) : EINVAL;
  if (error) return error;
  pthread_mutex_lock(&pair->mutex);
  if (to->qp_state == IBV_QPS_RESET && fabric->profile.resets_to_error) to = &failed;
  if (!(error = enter((struct pair *)pair, to, mask))) pair->state = to->qp_state;
  pthread_mutex_unlock(&pair->mutex);
  count(pair->context, COUNT_modifications, 1);
  spend(start, MODIFY_TIME);
  return error;
}

int ibv_destroy_qp(struct ibv_qp *verbs) {
  uint64_t start = now();
  struct pair *pair = (struct pair *)verbs;
  struct domain *domain = (struct domain *)verbs->pd;
  int error = check_context(verbs->context);
  if (error) return error;
  leave(verbs->send_cq, pair);
  leave(verbs->recv_cq, pair);
  pthread_mutex_lock(&domain->lock);
  struct pair **link = &domain->pairs;
  while (*link != pair) link = &(*link)->next_in_domain;
  *link = pair->next_in_domain;
  pthread_mutex_unlock(&domain->lock);
  reset(pair);
  own_pairs[verbs->qp_num] = NULL;
  fabric->pairs[verbs->qp_num].owner = 0;
  fabric->live_pairs--;
  unpin(pair->pinned);
  free(pair);
  spend(start, MODIFY_TIME);
  return 0;
}
