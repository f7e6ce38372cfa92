// rdma_cm. An event channel is a socket to the fabric. Every address of this host has the card, loopback's included.
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "card.h"

enum { DEFAULT_ACK_TIMEOUT = 19, FIRST_FREE_PORT = 40000, PEER_LID = 7 };

struct event_channel {
  struct rdma_event_channel cm;
  uint32_t name;
  pid_t process;
  pthread_mutex_t lock;
  struct id *ids;
};

struct id {
  struct rdma_cm_id cm;
  struct id *next;
  uint32_t name, own_pair, peer_pair, peer_sequence;
  uint32_t port;  // Its place in the fabric's table.
  struct ibv_sa_path_rec path;
  uint8_t ack_timeout, retries;
  bool knows_peer;
};

struct event {
  struct rdma_cm_event cm;
  char greeting[LONGEST_GREETING];
};

// As in librdmacm, all identifiers share one context, and one domain that lives while there are any.
static pthread_mutex_t device_lock;
static struct ibv_context *shared_context;
static struct ibv_pd *shared_domain;
static size_t device_users;

static int give_device(struct rdma_cm_id *id) {
  pthread_mutex_lock(&device_lock);
  struct ibv_device **devices = shared_context ? NULL : ibv_get_device_list(NULL);
  if (devices && devices[0]) shared_context = ibv_open_device(devices[0]);
  ibv_free_device_list(devices);
  if (shared_context && !shared_domain) shared_domain = ibv_alloc_pd(shared_context);
  if (shared_domain) {
    id->verbs = shared_context;
    id->pd = shared_domain;
    id->port_num = 1;
    device_users++;
  }
  pthread_mutex_unlock(&device_lock);
  return id->verbs ? 0 : -1;
}

static struct event_channel *channel_of(struct rdma_cm_id *id) { return (struct event_channel *)id->channel; }

static int tell(struct rdma_cm_id *id, struct note note) {
  note.name = ((struct id *)id)->name;
  if (channel_of(id)->process != getpid()) return FAIL(EACCES, -1);
  return send_note(id->channel->fd, &note) ? 0 : -1;
}

static int raise_event(struct rdma_cm_id *id, enum rdma_cm_event_type event, int status) {
  return tell(id, (struct note){.kind = EVENT, .event = event, .status = status});
}

struct rdma_event_channel *rdma_create_event_channel(void) {
  struct event_channel *channel = attach() ? calloc(1, sizeof *channel) : NULL;
  if (!channel) return NULL;
  struct note note = {.kind = OWN_CHANNEL, .name = channel->name = ++fabric->last_name};
  channel->process = getpid();
  if ((channel->cm.fd = call_fabric(SOCK_SEQPACKET, note)) < 0) return free(channel), NULL;
  // Once this has come back, the fabric can find the channel.
  TEMP_FAILURE_RETRY(syscall(SYS_read, channel->cm.fd, &note, sizeof note));
  return &channel->cm;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel) {
  syscall(SYS_close, channel->fd);
  free(channel);
}

static struct id *new_id(struct rdma_event_channel *cm, uint32_t name, void *context) {
  struct event_channel *channel = (struct event_channel *)cm;
  struct id *id = calloc(1, sizeof *id);
  if (!id) return NULL;
  id->cm = (struct rdma_cm_id){.channel = cm, .context = context, .ps = RDMA_PS_TCP, .qp_type = IBV_QPT_RC};
  id->name = name;
  id->ack_timeout = fabric->profile.is_iwarp ? 0 : DEFAULT_ACK_TIMEOUT;
  pthread_mutex_lock(&channel->lock);
  id->next = channel->ids;
  channel->ids = id;
  pthread_mutex_unlock(&channel->lock);
  return id;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
                   enum rdma_port_space space) {
  if (!channel || (space != RDMA_PS_TCP && space != RDMA_PS_IB)) return FAIL(EOPNOTSUPP, -1);
  if (!(*id = (struct rdma_cm_id *)new_id(channel, ++fabric->last_name, context))) return -1;
  (*id)->ps = space;
  return 0;
}

int rdma_destroy_id(struct rdma_cm_id *cm) {
  struct id *id = (struct id *)cm, **link = &channel_of(cm)->ids;
  tell(cm, (struct note){.kind = HANG_UP});
  if (id->port) fabric->ports[id->port].owner = fabric->ports[id->port].listener = 0;
  pthread_mutex_lock(&channel_of(cm)->lock);
  while (*link != id) link = &(*link)->next;
  *link = id->next;
  pthread_mutex_unlock(&channel_of(cm)->lock);
  pthread_mutex_lock(&device_lock);
  if (cm->verbs && --device_users == 0) {
    ibv_dealloc_pd(shared_domain);
    shared_domain = NULL;
  }
  pthread_mutex_unlock(&device_lock);
  free(id);
  return 0;
}

static int give_path(struct rdma_cm_id *id) {
  id->route.path_rec = &((struct id *)id)->path;
  *id->route.path_rec = (struct ibv_sa_path_rec){.dlid = htons(PEER_LID), .reversible = 1, .mtu = IBV_MTU_4096};
  id->route.num_paths = 1;
  return raise_event(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
}

static int set_path(struct rdma_cm_id *id, const struct ibv_path_data *data, size_t size) {
  bool is_whole = size == sizeof *data && data->flags == (IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL);
  if (is_whole && data->path.dlid == htons(PEER_LID) && (data->path.mtu & 0x3f) == IBV_MTU_4096) return give_path(id);
  fault(NULL, "a path that no query has given");
  return FAIL(EINVAL, -1);
}

int rdma_set_option(struct rdma_cm_id *id, int level, int name, void *value, size_t size) {
  if (level == RDMA_OPTION_IB && name == RDMA_OPTION_IB_PATH) return set_path(id, value, size);
  if (level != RDMA_OPTION_ID || size != 1) return FAIL(EINVAL, -1);
  if (name == RDMA_OPTION_ID_ACK_TIMEOUT) ((struct id *)id)->ack_timeout = *(uint8_t *)value;
  return 0;
}

static union address *source_of(struct rdma_cm_id *id) { return (union address *)&id->route.addr.src_addr; }
static union address *peer_of(struct rdma_cm_id *id) { return (union address *)&id->route.addr.dst_addr; }
static size_t size_of(const struct sockaddr *address) {
  return address->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
}

static bool take_port(struct id *id, uint16_t port) {
  uint32_t place = (id->cm.ps == RDMA_PS_IB) * PORTS + port;
  if (!atomic_compare_exchange_strong(&fabric->ports[place].owner, &(uint32_t){0}, channel_of(&id->cm)->name))
    return false;
  id->port = place;
  source_of(&id->cm)->v4.sin_port = htons(port);
  return true;
}

int rdma_bind_addr(struct rdma_cm_id *cm, struct sockaddr *address) {
  struct id *id = (struct id *)cm;
  if (id->port) return FAIL(EINVAL, -1);
  bool is_localhost =
      address->sa_family == AF_INET && ((struct sockaddr_in *)address)->sin_addr.s_addr == htonl(INADDR_LOOPBACK);
  if (is_localhost && fabric->lacks_localhost) return FAIL(ENODEV, -1);
  memcpy(source_of(cm), address, size_of(address));
  uint16_t port = ntohs(source_of(cm)->v4.sin_port);
  for (int tries = 0; !take_port(id, port ?: FIRST_FREE_PORT + ++fabric->port_cursor % (PORTS - FIRST_FREE_PORT));
       tries++)
    if (port || tries == PORTS) return FAIL(EADDRINUSE, -1);
  return give_device(cm);
}

int rdma_listen(struct rdma_cm_id *cm, int backlog) {
  struct id *id = (struct id *)cm;
  if (!id->port || backlog < 0) return FAIL(EINVAL, -1);
  fabric->ports[id->port].listener = id->name;
  return 0;
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *source, struct sockaddr *peer, int milliseconds) {
  (void)milliseconds;
  memcpy(peer_of(id), peer, size_of(peer));
  union address own = *peer_of(id);
  own.v4.sin_port = 0;
  if (!((struct id *)id)->port && rdma_bind_addr(id, source ?: &own.any) != 0) return -1;
  return raise_event(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
}

int rdma_resolve_route(struct rdma_cm_id *id, int milliseconds) {
  (void)milliseconds;
  bool fails = fabric->route_failures > 0 && fabric->route_failures-- > 0;
  if (fabric->profile.is_infiniband || fails) {
    count(NULL, COUNT_path_queries, 1);
    usleep(PATH_QUERY_TIME / 1000);
  }
  return fails ? raise_event(id, RDMA_CM_EVENT_ROUTE_ERROR, -ETIMEDOUT) : give_path(id);
}

// An identifier's name serves as its first packet's number.
int rdma_init_qp_attr(struct rdma_cm_id *cm, struct ibv_qp_attr *to, int *mask) {
  struct id *id = (struct id *)cm;
  if (!cm->verbs || (to->qp_state != IBV_QPS_INIT && !id->knows_peer)) return FAIL(EINVAL, -1);
  *to = (struct ibv_qp_attr){.qp_state = to->qp_state,
                             .port_num = 1,
                             .path_mtu = IBV_MTU_4096,
                             .dest_qp_num = id->peer_pair,
                             .rq_psn = id->peer_sequence,
                             .sq_psn = id->name,
                             .timeout = id->ack_timeout,
                             .retry_cnt = id->retries,
                             .qp_access_flags = id->knows_peer ? IBV_ACCESS_REMOTE_WRITE : 0};
  *mask = IBV_QP_STATE |
          (to->qp_state == IBV_QPS_INIT  ? IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS
           : to->qp_state == IBV_QPS_RTR ? IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN
                                         : IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY);
  return 0;
}

// The queue pair whose states rdma_cm changes: its own, or on iWARP the one that it was told of.
static struct ibv_qp *driven_pair(struct rdma_cm_id *id) {
  return id->qp ?: fabric->profile.is_iwarp ? (struct ibv_qp *)own_pairs[((struct id *)id)->own_pair % PAIRS] : NULL;
}

// Takes that through the states up to `last`, if there is one.
static int advance(struct rdma_cm_id *id, enum ibv_qp_state last) {
  struct ibv_qp *pair = driven_pair(id);
  for (enum ibv_qp_state state = id->qp ? IBV_QPS_INIT : IBV_QPS_RTR; pair && state <= last; state++) {
    struct ibv_qp_attr to = {.qp_state = state};
    int mask;
    if (rdma_init_qp_attr(id, &to, &mask) != 0 || (errno = ibv_modify_qp(pair, &to, mask))) return -1;
  }
  return 0;
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
  return (id->qp = ibv_create_qp(domain ?: id->pd, wanted)) ? advance(id, IBV_QPS_INIT) : -1;
}

void rdma_destroy_qp(struct rdma_cm_id *id) {
  ibv_destroy_qp(id->qp);
  id->qp = NULL;
}

static int greet(struct rdma_cm_id *id, struct note note, const struct rdma_conn_param *terms, size_t longest) {
  uint8_t most_reads = fabric->profile.most_reads ?: UINT8_MAX;
  if (terms->private_data_len > longest || terms->initiator_depth > most_reads || terms->responder_resources > most_reads)
    return FAIL(EINVAL, -1);
  if (terms->private_data_len) memcpy(note.greeting, terms->private_data, terms->private_data_len);
  note.pair = ((struct id *)id)->own_pair = id->qp ? id->qp->qp_num : terms->qp_num;
  note.sequence = ((struct id *)id)->name;
  return tell(id, note);
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *terms) {
  count(NULL, COUNT_connects, 1);
  uint8_t retries = ((struct id *)id)->retries = terms->retry_count;
  struct note note = {
      .kind = CONNECT, .retries = retries, .space = id->ps == RDMA_PS_IB, .from = *source_of(id), .to = *peer_of(id)};
  return greet(id, note, terms, 56);
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *terms) {
  ((struct id *)id)->own_pair = terms->qp_num;
  if (fabric->profile.is_iwarp && driven_pair(id)) ((struct pair *)driven_pair(id))->life.has_accepted = true;
  return advance(id, IBV_QPS_RTS) ?: greet(id, (struct note){.kind = ACCEPT}, terms, LONGEST_GREETING);
}

static int establish(struct rdma_cm_id *id) { return tell(id, (struct note){.kind = ESTABLISH}); }

int rdma_establish(struct rdma_cm_id *id) { return fabric->profile.is_iwarp ? FAIL(EINVAL, -1) : establish(id); }

int rdma_disconnect(struct rdma_cm_id *id) {
  if (id->qp) ibv_modify_qp(id->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
  return tell(id, (struct note){.kind = HANG_UP});
}

static struct id *find_id(struct event_channel *channel, uint32_t name) {
  pthread_mutex_lock(&channel->lock);
  struct id *id = channel->ids;
  while (id && id->name != name) id = id->next;
  pthread_mutex_unlock(&channel->lock);
  return id;
}

// Gives the identifier that the event is for. A request makes a new one, unless its listener has gone.
static struct id *addressee(struct event_channel *channel, const struct note *note, struct rdma_cm_event *event) {
  if (note->event != RDMA_CM_EVENT_CONNECT_REQUEST) return find_id(channel, note->name);
  struct id *listener = find_id(channel, note->listener),
            *id = listener ? new_id(&channel->cm, note->name, listener->cm.context) : NULL;
  if (!id) return send_note(channel->cm.fd, &(struct note){.kind = HANG_UP, .name = note->name}), NULL;
  event->listen_id = &listener->cm;
  *source_of(&id->cm) = note->to;
  *peer_of(&id->cm) = note->from;
  id->retries = note->retries;
  give_device(&id->cm);
  return id;
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **result) {
  struct event *event = calloc(1, sizeof *event);
  struct note note;
  struct id *id;
  do {
    if (!event || read(channel->fd, &note, sizeof note) != sizeof note) return free(event), -1;
  } while (!(id = addressee((struct event_channel *)channel, &note, &event->cm)));
  event->cm.id = &id->cm;
  event->cm.event = note.event;
  event->cm.status = note.status;
  if (note.greeting_size) {
    id->knows_peer = true;
    id->peer_pair = note.pair;
    id->peer_sequence = note.sequence;
    event->cm.param.conn = (struct rdma_conn_param){memcpy(event->greeting, note.greeting, note.greeting_size),
                                                    note.greeting_size, .qp_num = fabric->profile.is_iwarp ? 0 : note.pair};
  }
  if (note.event == RDMA_CM_EVENT_CONNECT_RESPONSE && driven_pair(&id->cm))
    event->cm.event =
        advance(&id->cm, IBV_QPS_RTS) || establish(&id->cm) ? RDMA_CM_EVENT_CONNECT_ERROR : RDMA_CM_EVENT_ESTABLISHED;
  *result = &event->cm;
  return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event) {
  free(event);
  return 0;
}

__be16 rdma_get_src_port(struct rdma_cm_id *id) { return source_of(id)->v4.sin_port; }

const char *rdma_event_str(enum rdma_cm_event_type event) {
  return event == RDMA_CM_EVENT_REJECTED ? "rejected" : "an event";
}
