// pair.c's two loops on bare verbs: RDMA writes with immediate data, and a loop that polls. It prints the same JSON.
//   bare-verbs round-trip|stream SIZE SECONDS listen|connect ADDRESS PORT
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>

#include "../../tests/programs/verbs.h"

enum { MOST_SAMPLES = 4 << 20, IN_FLIGHT = 8, SIGNAL_INTERVAL = 16, LAST = 1 };

static struct verbs_end end;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

static struct ibv_wc next_completion(void) {
  struct ibv_wc done;
  while (ibv_poll_cq(end.queue, 1, &done) == 0) continue;
  MUST(done.status);
  return done;
}

static void write_to_peer(enum ibv_wr_opcode opcode, uint32_t size, uint32_t immediate, bool is_signalled) {
  unsigned flags = (is_signalled ? IBV_SEND_SIGNALED : 0) | (size <= end.inline_size ? IBV_SEND_INLINE : 0);
  MUST(post_request(&end, (struct ibv_send_wr){.opcode = opcode, .imm_data = immediate, .send_flags = flags}, size));
}

static void tell(uint32_t size, uint32_t immediate) {
  static unsigned count;
  write_to_peer(IBV_WR_RDMA_WRITE_WITH_IMM, size, immediate, ++count % SIGNAL_INTERVAL == 0);
}

// Gives the immediate data of the peer's next message.
static uint32_t hear(void) {
  struct ibv_wc done;
  while (!((done = next_completion()).opcode & IBV_WC_RECV)) continue;
  MUST(post_receive(&end, 0, 0, 0));
  return done.imm_data;
}

static int by_value(const void *left, const void *right) {
  return (*(const float *)left > *(const float *)right) - (*(const float *)left < *(const float *)right);
}

static void follow(size_t size) {
  while (hear() != LAST) tell(size, 0);
  write_to_peer(IBV_WR_RDMA_WRITE_WITH_IMM, 0, LAST, true);
  next_completion();
}

static clock_t sorting;

static void lead(bool echoes, size_t size, double seconds) {
  static float samples[MOST_SAMPLES];
  size_t count = 0;
  double start = now();
  for (double before = start, after; before - start < seconds; before = after, count++) {
    if (echoes) {
      tell(size, 0);
      hear();
    } else {
      write_to_peer(IBV_WR_RDMA_WRITE, size, 0, true);
      if (count >= IN_FLIGHT) next_completion();
    }
    samples[count % MOST_SAMPLES] = ((after = now()) - before) * 1e6;
  }
  tell(0, LAST);
  hear();
  seconds = now() - start;
  size_t kept = MIN(count, MOST_SAMPLES);
  sorting = clock();
  qsort(samples, kept, sizeof *samples, by_value);
  sorting = clock() - sorting;
  printf("{\"count\": %zu, \"seconds\": %f, \"p50\": %f, \"p99\": %f}\n", count, seconds, samples[kept / 2],
         samples[kept * 99 / 100]);
}

int main(int argc, char **argv) {
  if (argc != 7) errx(2, "usage: bare-verbs round-trip|stream SIZE SECONDS listen|connect ADDRESS PORT");
  bool echoes = strcmp(argv[1], "round-trip") == 0, leads = strcmp(argv[4], "connect") == 0;
  size_t size = strtoul(argv[2], NULL, 10);
  struct sockaddr_in address = verbs_address(argv[5], atoi(argv[6]));
  struct rdma_cm_id *listener = leads ? NULL : verbs_listen(address);
  if (listener) dprintf(1, "listening\n");
  end = leads ? verbs_dial(address, size) : verbs_answer(listener, size);
  for (int i = 0; i < 2; i++) MUST(post_receive(&end, 0, 0, 0));
  await_established(&end, leads);
  clock_t before = clock();
  if (leads)
    lead(echoes, size, atof(argv[3]));
  else
    follow(size);
  fprintf(stderr, "processor microseconds: %ld\n", clock() - before - sorting);
}
