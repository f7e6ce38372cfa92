// A server that speaks the rdma lane's protocol, and misuses it in one way: mock-rdma-peer ADDRESS PORT MISUSE
// The layouts are those of src/wire. If it misuses a key, it exits with 0 only if the client's device refuses that.
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>

#include "../lend/lend.h"

#define ZERO(call) ((call) ? err(1, "%s", #call) : (void)0)

enum { SIZE = 64 * KIB, RECEIVES = 128, DIALS = 500, FILL = 256, FILL_AT = 4352 };
enum { STATUS = 1, OFFER, TARGET, FILLED };
enum { SHOWN = 1, DRAINED = 2, SEALED = 4, LIVE = 8 };
enum { WIRE_VERSION = 2, POSTS_DIRECT_RECEIVES = 2, IS_SEND = 1 << 23, SEQUENCE_SHIFT = 30 };

struct remote {
  uint64_t address;
  uint32_t key, size;
};

struct hello {
  char magic[5], version;
  uint16_t server_port;
  struct remote ring;
  uint8_t capabilities, mtu;
};

struct message {
  uint8_t kind;
  uint32_t word;
  struct remote target;  // A status has its nonce here. Ours is all zeroes.
  uint64_t count;
};

struct seal {
  char nonce[16], kind;
  uint64_t identity;
};

struct lane {
  uint32_t credit;  // Cues that the client has yet to hear were read.
  struct rdma_cm_id *id;
  struct ibv_qp *pair;
  struct ibv_mr *region;
  struct remote peer_ring;
  uint32_t peer_pair, sequence;
  bool is_tested, peer_posts_direct;
  struct {
    char ring[SIZE], bytes[SIZE];
    struct message outbox;
    union {
      struct message message;
      char room[FILL];
    } inbox[RECEIVES];
  } memory;
};

// The pattern's checker counts here.
struct stream current;
static struct sockaddr_in own_address = {.sin_family = AF_INET};

static bool next_event_is(struct lane *lane, enum rdma_cm_event_type wanted) {
  struct rdma_cm_event *event;
  ZERO(rdma_get_cm_event(lane->id->channel, &event));
  bool is_wanted = event->event == wanted;
  if (event->event == RDMA_CM_EVENT_CONNECT_RESPONSE) {
    const struct hello *hello = event->param.conn.private_data;
    lane->peer_ring = hello->ring;
    lane->peer_posts_direct = hello->capabilities & POSTS_DIRECT_RECEIVES;
    lane->peer_pair = event->param.conn.qp_num;
  }
  ZERO(rdma_ack_cm_event(event));
  return is_wanted;
}

static void move_to(struct lane *lane, enum ibv_qp_state state) {
  struct ibv_qp_attr attributes = {.qp_state = state};
  int mask;
  ZERO(rdma_init_qp_attr(lane->id, &attributes, &mask));
  // The client grants no reads, and a device that knew this would never send one.
  attributes.max_rd_atomic = 1;
  ZERO(ibv_modify_qp(lane->pair, &attributes, mask));
}

static struct ibv_cq *new_queue(struct lane *lane) { return ibv_create_cq(lane->id->verbs, RECEIVES, NULL, NULL, 0); }

static bool dial_lane(struct lane *lane, struct sockaddr *client) {
  ZERO(rdma_create_id(rdma_create_event_channel(), &lane->id, NULL, RDMA_PS_IB));
  ZERO(rdma_resolve_addr(lane->id, NULL, client, 10000));
  EXPECT(next_event_is(lane, RDMA_CM_EVENT_ADDR_RESOLVED));
  ZERO(rdma_resolve_route(lane->id, 10000));
  EXPECT(next_event_is(lane, RDMA_CM_EVENT_ROUTE_RESOLVED));
  struct ibv_qp_init_attr wanted = {
      .send_cq = new_queue(lane), .recv_cq = new_queue(lane), .qp_type = IBV_QPT_RC, .cap = {4, RECEIVES, 1, 1, 0}};
  EXPECT(lane->pair = ibv_create_qp(lane->id->pd, &wanted));
  move_to(lane, IBV_QPS_INIT);
  int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  EXPECT(lane->region = ibv_reg_mr(lane->id->pd, &lane->memory, sizeof lane->memory, access));
  for (size_t slot = 0; slot < RECEIVES; slot++) {
    struct ibv_sge piece = {(uintptr_t)&lane->memory.inbox[slot], FILL, lane->region->lkey};
    struct ibv_recv_wr receive = {.wr_id = slot, .sg_list = &piece, .num_sge = 1}, *refused;
    ZERO(ibv_post_recv(lane->pair, &receive, &refused));
  }
  struct remote ring = {(uintptr_t)lane->memory.ring, lane->region->rkey, SIZE};
  struct hello hello = {"SLANE", WIRE_VERSION, ntohs(own_address.sin_port), ring, 0, IBV_MTU_4096};
  struct rdma_conn_param terms = {
      .private_data = &hello, .private_data_len = sizeof hello, .retry_count = 6, .qp_num = lane->pair->qp_num};
  ZERO(rdma_connect(lane->id, &terms));
  if (next_event_is(lane, RDMA_CM_EVENT_CONNECT_RESPONSE)) {
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) move_to(lane, state);
    ZERO(rdma_establish(lane->id));
    return true;
  }
  struct rdma_event_channel *channel = lane->id->channel;
  ZERO(ibv_destroy_qp(lane->pair) || ibv_destroy_cq(wanted.send_cq) || ibv_destroy_cq(wanted.recv_cq));
  ZERO(ibv_dereg_mr(lane->region) || rdma_destroy_id(lane->id));
  rdma_destroy_event_channel(channel);
  return false;
}

static struct ibv_wc next_completion(struct ibv_cq *queue) {
  struct ibv_wc completion;
  while (CHECK(ibv_poll_cq(queue, 1, &completion)) == 0) usleep(500);
  return completion;
}

static enum ibv_wc_status perform(struct lane *lane, enum ibv_wr_opcode opcode, void *bytes, struct remote remote) {
  struct ibv_sge piece = {(uintptr_t)bytes, remote.size, lane->region->lkey};
  struct ibv_send_wr *refused, request = {.sg_list = &piece, .num_sge = 1, .opcode = opcode,
                                          .send_flags = IBV_SEND_SIGNALED, .wr.rdma = {remote.address, remote.key}};
  uint32_t immediate = (opcode == IBV_WR_SEND_WITH_IMM ? IS_SEND : 0) | (lane->is_tested ? lane->credit : remote.size);
  if (opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
    request.imm_data = htonl(lane->sequence++ << SEQUENCE_SHIFT | immediate);
    lane->credit = 0;
  }
  ZERO(ibv_post_send(lane->pair, &request, &refused));
  return next_completion(lane->pair->send_cq).status;
}

static void tell(struct lane *lane, struct message message) {
  lane->memory.outbox = message;
  EXPECT(!perform(lane, IBV_WR_SEND_WITH_IMM, &lane->memory.outbox, (struct remote){.size = sizeof message}));
}

// Gives the client's next message of this kind.
static struct message await_message(struct lane *lane, uint8_t kind) {
  for (;;) {
    struct ibv_wc got = next_completion(lane->pair->recv_cq);
    EXPECT(got.status == IBV_WC_SUCCESS);
    struct message message = lane->memory.inbox[got.wr_id].message;
    if (!(ntohl(got.imm_data) & IS_SEND) || got.byte_len != sizeof message || message.kind == STATUS) continue;
    EXPECT(message.kind == kind);
    return message;
  }
}

// Sends what the client checks of a new lane, and checks nothing itself.
static void prove(struct lane *lane) {
  char *pattern = lane->memory.bytes;
  for (size_t i = 0; i < FILL_AT + FILL; i++) pattern[i] = i % 251 + 1;
  struct remote ring = lane->peer_ring;
  for (int i = 0; i < 3; i++)
    EXPECT(!perform(lane, IBV_WR_RDMA_WRITE_WITH_IMM, pattern + i, (struct remote){ring.address + i, ring.key, 1}));
  struct remote fill = {ring.address + FILL_AT, ring.key, FILL};
  if (lane->peer_posts_direct) EXPECT(!perform(lane, IBV_WR_SEND_WITH_IMM, pattern, fill));
  EXPECT(!perform(lane, IBV_WR_RDMA_WRITE, pattern + FILL_AT, fill));
  tell(lane, (struct message){.kind = FILLED, .count = FILL});
  await_message(lane, FILLED);
  lane->is_tested = true;
}

static void await_cue(struct lane *lane) {
  for (struct ibv_wc got = {0}; ntohl(got.imm_data) & IS_SEND || got.byte_len == 0;)
    EXPECT((got = next_completion(lane->pair->recv_cq)).status == IBV_WC_SUCCESS);
  lane->credit++;
}

static struct lane *accept_lane(int tcp_listener) {
  struct lane *lane = calloc(1, sizeof *lane);
  struct sockaddr client;
  struct seal seal;
  int tcp = CHECK(accept(tcp_listener, &client, &(socklen_t){sizeof client}));
  // The client listens only from its first send on.
  for (int dials = 0; !dial_lane(lane, &client); usleep(20000)) EXPECT(++dials < DIALS);
  prove(lane);
  tell(lane, (struct message){.kind = STATUS, .word = SHOWN | DRAINED});
  EXPECT(recv(tcp, &seal, sizeof seal, MSG_WAITALL) == sizeof seal);
  seal = (struct seal){.kind = 1, .identity = lane->pair->qp_num};
  CHECK(write(tcp, &seal, sizeof seal));
  tell(lane, (struct message){.kind = STATUS, .word = SHOWN | DRAINED | SEALED | LIVE});
  await_cue(lane);
  return lane;
}

// Writes the pattern to the client's buffer, whose window stays open until `finish`.
static struct remote write_honestly(struct lane *lane) {
  tell(lane, (struct message){.kind = OFFER, .word = 1, .count = SIZE});
  fill(lane->memory.bytes, SIZE, 0);
  struct remote target = await_message(lane, TARGET).target;
  EXPECT(target.size == SIZE && !perform(lane, IBV_WR_RDMA_WRITE, lane->memory.bytes, target));
  return target;
}

// The cue shows that the client's call has returned.
static void finish(struct lane *lane) {
  tell(lane, (struct message){.kind = FILLED, .count = SIZE});
  await_cue(lane);
}

static void expect_refusal(struct lane *lane, enum ibv_wr_opcode opcode, struct remote remote) {
  static const char zeroes[PAGE];
  remote.size = sizeof zeroes;
  enum ibv_wc_status status = perform(lane, opcode, memset(lane->memory.bytes, 0, SIZE), remote);
  // A queue pair that serves no reads at all calls the request invalid, before it looks at the key.
  bool is_invalid_read = opcode == IBV_WR_RDMA_READ && status == IBV_WC_REM_INV_REQ_ERR;
  if (status != IBV_WC_REM_ACCESS_ERR && !is_invalid_read) errx(1, "the access gave: %s", ibv_wc_status_str(status));
  EXPECT(!memcmp(lane->memory.bytes, zeroes, sizeof zeroes));
}

// Writes the pattern to the start of the client's ring. On the next connection, it only says that it does.
static void write_falsely(int tcp_listener) {
  struct lane *first = accept_lane(tcp_listener);
  struct remote start = {first->peer_ring.address, first->peer_ring.key, KIB};
  fill(first->memory.bytes, KIB, 0);
  EXPECT(!perform(first, IBV_WR_RDMA_WRITE_WITH_IMM, first->memory.bytes, start));
  EXPECT(next_event_is(first, RDMA_CM_EVENT_DISCONNECTED));
  ZERO(rdma_destroy_id(first->id));
  struct lane *second = accept_lane(tcp_listener);
  EXPECT(second->peer_pair == first->peer_pair);
  struct remote elsewhere = {second->peer_ring.address + KIB, second->peer_ring.key, KIB};
  fill(second->memory.bytes, KIB, 0);
  EXPECT(!perform(second, IBV_WR_RDMA_WRITE_WITH_IMM, second->memory.bytes, elsewhere));
  EXPECT(next_event_is(second, RDMA_CM_EVENT_DISCONNECTED));
}

int main(int argc, char **argv) {
  EXPECT(argc == 4 && inet_pton(AF_INET, argv[1], &own_address.sin_addr) == 1);
  own_address.sin_port = htons(atoi(argv[2]));
  const char *misuse = argv[3];
  int tcp_listener = CHECK(socket(AF_INET, SOCK_STREAM, 0));
  CHECK(bind(tcp_listener, &own_address, sizeof own_address));
  CHECK(listen(tcp_listener, 2));

  if (strcmp(misuse, "false-write") == 0) {
    write_falsely(tcp_listener);
    return 0;
  }
  struct lane *other = strstr(misuse, "foreign") ? accept_lane(tcp_listener) : NULL, *lane = accept_lane(tcp_listener);
  struct remote target = write_honestly(lane);
  if (other) expect_refusal(other, IBV_WR_RDMA_WRITE, strstr(misuse, "ring") ? lane->peer_ring : target);
  finish(lane);
  if (!other) expect_refusal(lane, strstr(misuse, "read") ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, target);
}
