// Prints what a device does in the cases that the rdma lane leans on: verbs-check ADDRESS PORT
// The model card must print the same as Soft-RoCE. Both ends of each connection are in this process.
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "verbs.h"

enum { SIZE = 64 << 10, SIGNALLED = IBV_SEND_SIGNALED };

static struct sockaddr_in address;
static struct rdma_cm_id *listener;
static struct verbs_end a, b;

static char *memory(struct verbs_end *end) { return end->region->addr; }

static void begin(const char *name) {
  printf("%s\n", name);
  a = verbs_dial(address, SIZE);
  b = verbs_answer(listener, SIZE);
  await_established(&a, true);
  // The listener's channel also has the events of earlier connections.
  while (next_cm_event(b.id, NULL).event != RDMA_CM_EVENT_ESTABLISHED) continue;
  for (size_t i = 0; i < SIZE; i++) memory(&a)[i] = i % 251 + 1;
}

static struct ibv_wc next_completion(struct verbs_end *end) {
  struct ibv_wc done;
  while (ibv_poll_cq(end->queue, 1, &done) == 0) usleep(200);
  return done;
}

static void show_completion(struct verbs_end *end) {
  struct ibv_wc done = next_completion(end);
  printf("  %s: request %d, status %d", end == &a ? "a" : "b", (int)done.wr_id, done.status);
  if (!done.status) printf(", opcode %d", done.opcode);
  if (!done.status && done.opcode & IBV_WC_RECV)
    printf(", %u bytes, immediate %d", done.byte_len, done.wc_flags & IBV_WC_WITH_IMM ? (int)done.imm_data : -1);
  printf("\n");
}

static void show_arrived(void) {
  size_t count = 0;
  MUST(ibv_poll_cq(b.queue, 1, &(struct ibv_wc){0}) != 0);
  while (count < SIZE && memory(&b)[count] == (char)(count % 251 + 1)) count++;
  printf("  b has %zu bytes\n", count);
  memset(memory(&b), 0, SIZE);
}

static void perform(struct ibv_send_wr request, uint32_t size) {
  request.send_flags |= SIGNALLED;
  MUST(post_request(&a, request, size));
  show_completion(&a);
}

static void transfers(void) {
  begin("transfers");
  const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE_WITH_IMM,
                                        IBV_WR_RDMA_WRITE};
  const uint32_t sizes[] = {0, 1, 64, 5000, SIZE};
  for (size_t i = 0; i < 4; i++)
    for (size_t j = 0; j < 5; j++) {
      bool takes_receive = opcodes[i] != IBV_WR_RDMA_WRITE;
      if (takes_receive) MUST(post_receive(&b, j, 0, SIZE));
      perform((struct ibv_send_wr){.wr_id = j, .opcode = opcodes[i], .imm_data = 7}, sizes[j]);
      if (takes_receive) show_completion(&b);
      show_arrived();
    }
}

static void inline_data_needs_no_key(void) {
  begin("inline data");
  char bytes[] = {1, 2, 3};
  struct ibv_sge piece = {(uintptr_t)bytes, sizeof bytes, 0};
  MUST(post_request(
      &a, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE, .sg_list = &piece, .send_flags = IBV_SEND_INLINE}, 3));
  explicit_bzero(bytes, sizeof bytes);
  perform((struct ibv_send_wr){.wr_id = 1, .opcode = IBV_WR_RDMA_WRITE}, 0);
  show_arrived();
}

// The request fails, and the next is flushed.
static void expect_failure(struct ibv_send_wr request, uint32_t size) {
  perform(request, size);
  perform((struct ibv_send_wr){.wr_id = 1, .opcode = IBV_WR_RDMA_WRITE}, 1);
}

static void refusals(void) {
  struct ibv_send_wr write = {.opcode = IBV_WR_RDMA_WRITE}, bad;
  begin("a write past the end");
  bad = write;
  bad.wr.rdma.remote_addr = a.peer.address + SIZE - 1;
  expect_failure(bad, 2);
  show_arrived();
  begin("a key that is given up");
  MUST(ibv_dereg_mr(b.region));
  expect_failure(write, 8);
  begin("a key for local access");
  bad = write;
  bad.wr.rdma.rkey = ibv_reg_mr(b.id->pd, memory(&b), SIZE, IBV_ACCESS_LOCAL_WRITE)->lkey;
  expect_failure(bad, 8);
  begin("a key of another domain");
  bad = write;
  bad.wr.rdma.rkey =
      ibv_reg_mr(ibv_alloc_pd(b.id->verbs), memory(&b), SIZE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)->rkey;
  expect_failure(bad, 8);
  begin("a wrong local key");
  bad = write;
  bad.sg_list = &(struct ibv_sge){(uintptr_t)memory(&a), 200, a.region->lkey ^ 1};
  MUST(post_request(&a, bad, 200));
  // A card calls it a protection error, and Soft-RoCE flushes it.
  printf("  fails: %d\n", next_completion(&a).status != IBV_WC_SUCCESS);
  show_arrived();
  begin("no receive");
  expect_failure((struct ibv_send_wr){.opcode = IBV_WR_SEND}, 8);
}

static void registrations(void) {
  char *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  printf("read-only memory: %d\n", ibv_reg_mr(a.id->pd, page, 4096, IBV_ACCESS_LOCAL_WRITE) ? 0 : errno);
  printf("remote without local: %d\n", ibv_reg_mr(a.id->pd, memory(&a), 64, IBV_ACCESS_REMOTE_WRITE) ? 0 : errno);
  munmap(page, 4096);
  printf("no memory: %d\n", ibv_reg_mr(a.id->pd, page, 4096, 0) ? 0 : errno);
}

static void full_queues(void) {
  begin("full queues");
  int receives = 0, sends = 0, error;
  while (!(error = post_receive(&b, 0, 0, 8))) receives++;
  printf("  %d receives, then %d\n", receives, error);
  while (!(error = post_request(&a, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE}, 0)) && sends < 1000) sends++;
  printf("  the send queue holds what was granted: %d\n", sends >= QUEUE_DEPTH - 1);
}

static void stopping(void) {
  begin("stopping");
  for (int id = 0; id < 3; id++) MUST(post_receive(&b, id, 0, 8));
  perform((struct ibv_send_wr){.opcode = IBV_WR_SEND}, 8);
  MUST(ibv_modify_qp(b.id->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
  for (int id = 0; id < 3; id++) show_completion(&b);
  show_arrived();
  MUST(rdma_disconnect(b.id));
  printf("  a: event %d\n", next_cm_event(a.id, NULL).event);
}

static void windows(void) {
  begin("windows");
  struct ibv_mr *region = ibv_reg_mr(b.id->pd, memory(&b), SIZE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
  struct ibv_mw *window = ibv_alloc_mw(b.id->pd, IBV_MW_TYPE_2);
  MUST(!region || !window);
  uint32_t key = ibv_inc_rkey(window->rkey);
  struct ibv_send_wr *refused, write = {.opcode = IBV_WR_RDMA_WRITE, .wr.rdma.rkey = key};
  struct ibv_send_wr bind = {.opcode = IBV_WR_BIND_MW,
                             .send_flags = SIGNALLED,
                             .bind_mw = {window, key, {region, (uintptr_t)memory(&b), 100, IBV_ACCESS_REMOTE_WRITE}}};
  MUST(ibv_post_send(b.id->qp, &bind, &refused));
  show_completion(&b);
  perform(write, 100);
  MUST(ibv_post_send(b.id->qp,
                     &(struct ibv_send_wr){.opcode = IBV_WR_LOCAL_INV, .send_flags = SIGNALLED, .invalidate_rkey = key},
                     &refused));
  show_completion(&b);
  show_arrived();
  expect_failure(write, 100);
  show_arrived();
}

static bool rings(int milliseconds) {
  struct ibv_cq *queue;
  bool has_rung = poll(&(struct pollfd){b.channel->fd, POLLIN, 0}, 1, milliseconds) == 1;
  if (has_rung) {
    MUST(ibv_get_cq_event(b.channel, &queue, &(void *){0}));
    ibv_ack_cq_events(queue, 1);
  }
  return has_rung;
}

static void bells(void) {
  begin("bells");
  for (int armed = 0; armed < 4; armed++) {
    if (armed % 2) MUST(ibv_req_notify_cq(b.queue, 0));
    MUST(post_receive(&b, 0, 0, 8));
    perform((struct ibv_send_wr){.opcode = IBV_WR_SEND}, 8);
    show_completion(&b);
    printf("  rings: %d\n", rings(armed % 2 ? 10000 : 50));
  }
}

static void rejections(void) {
  a = verbs_dial(verbs_address(inet_ntoa(address.sin_addr), ntohs(address.sin_port) + 1), SIZE);
  struct rdma_cm_event event = next_cm_event(a.id, NULL);
  printf("no listener: event %d, reason %d\n", event.event, event.status);
  a = verbs_dial(address, SIZE);
  event = next_cm_event(listener, NULL);
  printf("a request has %d bytes\n", event.param.conn.private_data_len);
  MUST(rdma_destroy_id(event.id));
  event = next_cm_event(a.id, NULL);
  printf("refused: event %d, reason %d\n", event.event, event.status);
  printf("a port in use: %d\n", rdma_bind_addr(new_identifier(), (struct sockaddr *)&address) ? errno : 0);
}

int main(int argc, char **argv) {
  if (argc != 3) errx(2, "usage: verbs-check ADDRESS PORT");
  setlinebuf(stdout);
  listener = verbs_listen(address = verbs_address(argv[1], atoi(argv[2])));
  rejections();
  transfers();
  inline_data_needs_no_key();
  refusals();
  registrations();
  full_queues();
  windows();
  bells();
  stopping();
}
