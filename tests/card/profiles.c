// The limits and refusals of each family of cards, from the source of its provider and its driver.
// The sizes of queue entries are mlx5's own, and rough guesses for the others.
#include <infiniband/verbs.h>
#include <string.h>

#include "fabric.h"

#define MLX5                                                                                                          \
  .vendor = 0x02c9, .most_inline = 828, .is_infiniband = true, .advertises_windows = true, .allocates_windows = true, \
  .request_bytes = 196, .completion_bytes = 64
#define IRDMA .vendor = 0x8086, .most_inline = 101, .resets_to_error = true, .request_bytes = 32, .completion_bytes = 32
#define BNXT_RE .vendor = 0x14e4, .most_inline = 96, .advertises_windows = true, .request_bytes = 32, .completion_bytes = 32

static const struct profile profiles[] = {
    {"mlx5", MLX5, .release = 44},
    // Ubuntu 22.04's. A bind can write past the end of the send queue.
    {"mlx5_39", MLX5, .release = 39, .has_bind_bug = true},
    {"mlx4", .vendor = 0x02c9, .most_inline = 1024, .release = 44, .is_infiniband = true, .advertises_windows = true,
     .allocates_windows = true, .request_bytes = 48, .completion_bytes = 64},
    // From release 64 its provider allocates windows that the card does not have.
    {"irdma", IRDMA, .release = 64, .allocates_windows = true},
    // Releases 44 to 51, as in Debian 12, report a write with immediate data as a send.
    {"irdma_44", IRDMA, .release = 44, .opcode_with_immediate = IBV_WC_RECV},
    // Releases 37 to 43, as in Ubuntu 22.04, report a send with immediate data as a write.
    {"irdma_39", IRDMA, .release = 39, .opcode_with_immediate = IBV_WC_RECV_RDMA_WITH_IMM},
    {"bnxt_re", BNXT_RE, .release = 44, .has_chain_bug = true},
    // Its queues are the driver's memory, and so are not charged to the process.
    {"hfi1", .vendor = 0x1175, .release = 44, .is_infiniband = true, .ignores_inline = true,
     .enters_kernel_to_post = true},
    // What all iWARP devices share, with the least inline data that any of them gives.
    {"iwarp", .vendor = 0x1425, .most_inline = 48, .release = 44, .is_iwarp = true, .most_reads = 8,
     .request_bytes = 32, .completion_bytes = 32},
    // Ubuntu 24.04's.
    {"bnxt_re_50", BNXT_RE, .release = 50, .garbles_inline = true},
    // Azure's. Linux 6.12 gives it no vendor.
    {"mana", .release = 56, .ignores_inline = true, .claims_inline = true, .request_bytes = 64, .completion_bytes = 64},
};
enum { PROFILES = sizeof profiles / sizeof *profiles };

const struct profile *find_profile(const char *name) {
  for (size_t i = 0; i < PROFILES; i++)
    if (strcmp(profiles[i].name, name) == 0) return &profiles[i];
  return NULL;
}

const char *profile_names(void) {
  static char names[PROFILES * (sizeof profiles->name + 1)];
  char *end = names;
  for (size_t i = 0; i < PROFILES; i++) end = stpcpy(stpcpy(end, " "), profiles[i].name);
  return names + 1;
}
