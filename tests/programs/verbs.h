// One end of a connection by plain rdma_cm and verbs, as a program that uses RDMA itself has.
#pragma once
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdlib.h>

#define MUST(call) ((call) ? err(1, "%s", #call) : (void)0)

enum { QUEUE_DEPTH = 64, INLINE_SIZE = 64 };

struct verbs_end {
  struct rdma_cm_id *id;
  struct ibv_comp_channel *channel;
  struct ibv_cq *queue;
  struct ibv_mr *region;
  uint32_t inline_size;
  struct verbs_memory {
    uint64_t address;
    uint32_t key;
  } peer;
};

static inline struct sockaddr_in verbs_address(const char *host, int port) {
  return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(host)}};
}

static inline struct rdma_cm_id *new_identifier(void) {
  struct rdma_event_channel *channel = rdma_create_event_channel();
  struct rdma_cm_id *id;
  MUST(!channel || rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
  return id;
}

// Gives the next event, whose private data is only good for its size, and keeps the memory that it names.
static inline struct rdma_cm_event next_cm_event(struct rdma_cm_id *id, struct verbs_memory *peer) {
  struct rdma_cm_event *event;
  MUST(rdma_get_cm_event(id->channel, &event));
  struct rdma_cm_event copy = *event;
  if (peer && event->param.conn.private_data_len >= sizeof *peer)
    *peer = *(struct verbs_memory *)event->param.conn.private_data;
  MUST(rdma_ack_cm_event(event));
  return copy;
}

static inline struct rdma_cm_id *verbs_listen(struct sockaddr_in address) {
  struct rdma_cm_id *listener = new_identifier();
  MUST(rdma_bind_addr(listener, (struct sockaddr *)&address) || rdma_listen(listener, 1));
  return listener;
}

static inline void equip(struct verbs_end *end, size_t size,
                         int (*greet)(struct rdma_cm_id *, struct rdma_conn_param *)) {
  MUST(!(end->channel = ibv_create_comp_channel(end->id->verbs)));
  MUST(!(end->queue = ibv_create_cq(end->id->verbs, 4 * QUEUE_DEPTH, NULL, end->channel, 0)));
  struct ibv_qp_init_attr wanted = {.send_cq = end->queue,
                                    .recv_cq = end->queue,
                                    .qp_type = IBV_QPT_RC,
                                    .cap = {QUEUE_DEPTH - 1, QUEUE_DEPTH - 1, 1, 1, INLINE_SIZE}};
  if (rdma_create_qp(end->id, NULL, &wanted)) {
    wanted.cap.max_inline_data /= 2;
    MUST(rdma_create_qp(end->id, NULL, &wanted));
  }
  end->inline_size = wanted.cap.max_inline_data;
  MUST(!(end->region =
             ibv_reg_mr(end->id->pd, calloc(1, size), size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)));
  struct verbs_memory own = {(uintptr_t)end->region->addr, end->region->rkey};
  MUST(greet(end->id,
             &(struct rdma_conn_param){.private_data = &own, .private_data_len = sizeof own, .retry_count = 6}));
}

// Each of these leaves the event that ends the handshake to the caller.

static inline struct verbs_end verbs_dial(struct sockaddr_in address, size_t size) {
  struct verbs_end end = {.id = new_identifier()};
  MUST(rdma_resolve_addr(end.id, NULL, (struct sockaddr *)&address, 10000));
  MUST(next_cm_event(end.id, NULL).event != RDMA_CM_EVENT_ADDR_RESOLVED);
  MUST(rdma_resolve_route(end.id, 10000));
  MUST(next_cm_event(end.id, NULL).event != RDMA_CM_EVENT_ROUTE_RESOLVED);
  equip(&end, size, rdma_connect);
  return end;
}

static inline struct verbs_end verbs_answer(struct rdma_cm_id *listener, size_t size) {
  struct verbs_end end = {0};
  struct rdma_cm_event request = next_cm_event(listener, &end.peer);
  MUST(request.event != RDMA_CM_EVENT_CONNECT_REQUEST);
  end.id = request.id;
  equip(&end, size, rdma_accept);
  return end;
}

static inline void await_established(struct verbs_end *end, bool has_dialled) {
  MUST(next_cm_event(end->id, has_dialled ? &end->peer : NULL).event != RDMA_CM_EVENT_ESTABLISHED);
}

static inline int post_receive(struct verbs_end *end, uint64_t id, size_t offset, uint32_t size) {
  struct ibv_sge piece = {(uintptr_t)end->region->addr + offset, size, end->region->lkey};
  struct ibv_recv_wr request = {.wr_id = id, .sg_list = &piece, .num_sge = size != 0}, *refused;
  return ibv_post_recv(end->id->qp, &request, &refused);
}

// Posts the first bytes of the end's memory. A write goes to the start of the peer's, unless the request names a place.
static inline int post_request(struct verbs_end *end, struct ibv_send_wr request, uint32_t size) {
  struct ibv_sge piece = {(uintptr_t)end->region->addr, size, end->region->lkey};
  struct ibv_send_wr *refused;
  if (!request.sg_list) request.sg_list = &piece;
  request.num_sge = size != 0;
  request.wr.rdma.remote_addr = request.wr.rdma.remote_addr ?: end->peer.address;
  request.wr.rdma.rkey = request.wr.rdma.rkey ?: end->peer.key;
  return ibv_post_send(end->id->qp, &request, &refused);
}
