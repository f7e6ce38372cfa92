// Completion channels. Each is a datagram socket, to which whoever causes a completion sends a chime with its time.
#include <stdlib.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "card.h"

// A chime that is due this soon goes at once, and its taker waits for its time. The fabric sends later ones.
enum { SOON = 100000 };

static struct queue *_Atomic queue_of_bell[BELLS];

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
  if ((errno = check_context(context))) return NULL;
  struct sockaddr_un address;
  struct channel *channel = malloc(sizeof *channel);
  if (!channel) return NULL;
  *channel = (struct channel){{context, socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), 0}, ++fabric->last_name};
  if (channel->verbs.fd >= 0 && bind(channel->verbs.fd, &address, name_socket(&address, fabric, channel->name)) == 0)
    return &channel->verbs;
  int error = errno;
  ibv_destroy_comp_channel(&channel->verbs);
  return FAIL(error, NULL);
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
  if (channel->refcnt) return EBUSY;
  syscall(SYS_close, channel->fd);
  free(channel);
  return 0;
}

void ring(struct ibv_context *context, uint32_t index, uint64_t time) {
  struct bell *bell = &fabric->bells[index];
  // Pairs with the fence in `arm`: either this sees the bell armed, or that sees the completion.
  atomic_thread_fence(memory_order_seq_cst);
  for (uint64_t due = bell->due; due != UNARMED && time + SOON < due;) {
    if (!atomic_compare_exchange_weak(&bell->due, &due, time)) continue;
    if (time > now() + SOON || !send_chime(context->async_fd, fabric, (struct chime){index, time}))
      send_note(context->cmd_fd, &(struct note){.kind = RING_LATER, .name = index, .time = time});
    return;
  }
}

int arm(struct ibv_cq *verbs, int solicited_only) {
  struct queue *queue = (struct queue *)verbs;
  if (solicited_only || !verbs->channel) return EINVAL;
  count(verbs->context, COUNT_arms, 1);
  queue_of_bell[queue->bell] = queue;
  atomic_compare_exchange_strong(&fabric->bells[queue->bell].due, &(uint64_t){UNARMED}, ARMED);
  atomic_thread_fence(memory_order_seq_cst);
  uint64_t next = ARMED;
  pthread_mutex_lock(&verbs->mutex);
  for (size_t i = 0; i < queue->pair_count; i++) {
    pthread_mutex_lock(&queue->pairs[i]->verbs.mutex);
    uint64_t time = next_completion_time(queue->pairs[i]);
    pthread_mutex_unlock(&queue->pairs[i]->verbs.mutex);
    next = MIN(next, time);
  }
  pthread_mutex_unlock(&verbs->mutex);
  if (next != ARMED) ring(verbs->context, queue->bell, next);
  return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **queue, void **queue_context) {
  struct chime chime;
  // A chime that an earlier one has overtaken no longer counts.
  do {
    if (read(channel->fd, &chime, sizeof chime) != sizeof chime) return -1;
    while (now() < chime.time) continue;
  } while (!atomic_compare_exchange_strong(&fabric->bells[chime.bell].due, &chime.time, UNARMED));
  count(channel->context, COUNT_interrupts, 1);
  *queue = &queue_of_bell[chime.bell]->verbs;
  *queue_context = (*queue)->cq_context;
  return 0;
}

void ibv_ack_cq_events(struct ibv_cq *queue, unsigned events) { queue->comp_events_completed += events; }
