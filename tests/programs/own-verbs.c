// A plugin that uses rdma_cm and verbs itself, as UCX does: it connects to itself, and writes to itself.
#include <string.h>
#include <unistd.h>

#include "verbs.h"

void run(const char *host, int port) {
  const char word[] = "own";
  struct rdma_cm_id *listener = verbs_listen(verbs_address(host, port));
  struct verbs_end caller = verbs_dial(verbs_address(host, port), sizeof word),
                   callee = verbs_answer(listener, sizeof word);
  await_established(&caller, true);
  await_established(&callee, false);
  strcpy(caller.region->addr, word);
  MUST(post_receive(&callee, 0, 0, sizeof word) ||
       post_request(&caller, (struct ibv_send_wr){.opcode = IBV_WR_SEND}, sizeof word));
  struct ibv_wc done;
  while (ibv_poll_cq(callee.queue, 1, &done) == 0) usleep(200);
  MUST(done.status || strcmp(callee.region->addr, word));
}
