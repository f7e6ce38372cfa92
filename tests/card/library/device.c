// The one device, and its contexts. A context's command descriptor leads to the fabric, which so learns of its end.
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "card.h"

#undef ibv_query_port

struct fabric *fabric;
char fabric_folder[PATH_MAX + 8];
atomic_uint forks;
static char sysfs_folder[PATH_MAX + 8];
static struct ibv_device device = {.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB, .dev_name = "uverbs0"};

static void note_fork(void) { forks++; }

// Programs clear their environment, so the fabric is found beside this file.
__attribute__((constructor)) static void find_fabric(void) {
  Dl_info self;
  char path[PATH_MAX];
  if (!dladdr(&device, &self) || !realpath(self.dli_fname, path)) return;
  const char *folder = dirname(path);
  sprintf(fabric_folder, "%s/fabric", folder);
  sprintf(sysfs_folder, "%s/sys", folder);
  if ((fabric = map_file(fabric_folder, "fabric", sizeof *fabric, 0)))
    sprintf(device.name, "%s_0", fabric->profile.name);
  if (snprintf(device.ibdev_path, sizeof device.ibdev_path, "%s/class/infiniband/%s", sysfs_folder, device.name) < 0) return;
  if (fabric && fabric->profile.is_iwarp) {
    device.node_type = IBV_NODE_RNIC;
    device.transport_type = IBV_TRANSPORT_IWARP;
  }
  pthread_atfork(NULL, note_fork, NULL);
}

// A process that has changed its root no longer reaches the device's files.
bool attach(void) { return fabric && access(fabric_folder, F_OK) == 0 ? true : FAIL(ENODEV, false); }

bool send_note(int fd, const struct note *note) {
  return TEMP_FAILURE_RETRY(syscall(SYS_sendto, fd, note, sizeof *note, MSG_NOSIGNAL, NULL, 0)) > 0;
}

int call_fabric(int type, struct note note) {
  struct sockaddr_un address;
  int fd = socket(AF_UNIX, type | SOCK_CLOEXEC, 0);
  if (fd < 0) return -1;
  socklen_t size = name_socket(&address, fabric, 0);
  if (TEMP_FAILURE_RETRY(syscall(SYS_connect, fd, &address, size)) == 0 && send_note(fd, &note)) return fd;
  syscall(SYS_close, fd);
  return FAIL(ENODEV, -1);
}

// Firmware commands sleep, and pinning keeps the processor busy.
void spend(uint64_t start, uint64_t nanoseconds) {
  const uint64_t shortest_sleep = 250000, timer_slack = 50000, end = start + nanoseconds, wake = end - timer_slack;
  if (nanoseconds >= shortest_sleep) {
    struct timespec time = {wake / 1000000000, wake % 1000000000};
    TEMP_FAILURE_RETRY(syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL));
  }
  while (now() < end) continue;
}

uint32_t index_of(struct ibv_context *context) { return ((struct context *)context)->index; }

int check_context(struct ibv_context *verbs) {
  const struct context *context = (struct context *)verbs;
  if (getsockopt(verbs->cmd_fd, SOL_SOCKET, SO_TYPE, &(int){0}, &(socklen_t){sizeof(int)}) != 0) return EBADF;
  return context->process == getpid() && context->user == geteuid() ? 0 : EACCES;
}

void count(struct ibv_context *context, enum count kind, uint64_t amount) {
  atomic_fetch_add_explicit(&fabric->contexts[context ? index_of(context) : 0].counts[kind], amount,
                            memory_order_relaxed);
}

void fault(struct ibv_context *context, const char *what) {
  count(context, COUNT_faults, 1);
  dprintf(STDERR_FILENO, "model card: %s\n", what);
}

uint32_t claim(void *table, size_t entry_size, size_t entries, atomic_uint *cursor, uint32_t owner) {
  // Queue pairs 0 and 1 are the managers' own.
  for (size_t tries = 0; tries < entries; tries++) {
    uint32_t index = ++*cursor % entries;
    atomic_uint *entry = (atomic_uint *)((char *)table + index * entry_size);
    if (index > 1 && atomic_compare_exchange_strong(entry, &(uint32_t){0}, owner)) return index;
  }
  return 0;
}

const char *ibv_get_sysfs_path(void) { return sysfs_folder; }

struct ibv_device **ibv_get_device_list(int *size) {
  struct ibv_device **list = calloc(2, sizeof *list);
  if (list && attach()) list[0] = &device;
  if (size) *size = list && list[0];
  return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

const char *ibv_get_device_name(struct ibv_device *which) { return which->name; }

struct ibv_context *ibv_open_device(struct ibv_device *which) {
  uint64_t start = now();
  if (!attach()) return NULL;
  struct context *context = calloc(1, sizeof *context);
  if (!context || !(context->index = CLAIM(contexts, context_cursor, 1))) return free(context), FAIL(ENOMEM, NULL);
  context->process = getpid();
  context->user = geteuid();
  struct ibv_context *verbs = &context->verbs;
  *verbs = (struct ibv_context){.device = which, .num_comp_vectors = 8};
  verbs->ops = (struct ibv_context_ops){.post_send = post_send,
                                        .post_recv = post_receive,
                                        .poll_cq = poll_queue,
                                        .req_notify_cq = arm,
                                        .alloc_mw = fabric->profile.allocates_windows ? new_window : NULL,
                                        .dealloc_mw = free_window};
  verbs->cmd_fd = call_fabric(SOCK_SEQPACKET, (struct note){.kind = OWN_CONTEXT, .name = context->index});
  // Nothing ever arrives here. It sends this context's chimes.
  verbs->async_fd = verbs->cmd_fd < 0 ? -1 : socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (verbs->async_fd < 0) {
    int error = errno;
    if (verbs->cmd_fd < 0) fabric->contexts[context->index].owner = 0;
    ibv_close_device(verbs);
    return FAIL(error, NULL);
  }
  count(verbs, COUNT_opens, 1);
  spend(start, OPEN_TIME);
  return verbs;
}

int ibv_close_device(struct ibv_context *context) {
  syscall(SYS_close, context->cmd_fd);
  syscall(SYS_close, context->async_fd);
  free(context);
  return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes) {
  const struct profile *profile = &fabric->profile;
  *attributes = (struct ibv_device_attr){
      .vendor_id = profile->vendor,
      .max_mr_size = UINT64_MAX,
      .max_qp = PAIRS,
      .max_sge = 1,
      .max_qp_wr = DEEPEST_QUEUE,
      .max_cq = BELLS,
      .max_cqe = 1 << 22,
      .max_mr = KEYS,
      .max_qp_rd_atom = profile->most_reads ?: 16,
      .max_qp_init_rd_atom = profile->most_reads ?: 16,
      .phys_port_cnt = 1,
      .device_cap_flags = profile->advertises_windows ? IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B : 0};
  return check_context(context);
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *older) {
  struct ibv_port_attr *attributes = (struct ibv_port_attr *)older;
  attributes->state = IBV_PORT_ACTIVE;
  attributes->max_mtu = attributes->active_mtu = IBV_MTU_4096;
  attributes->link_layer = fabric->profile.is_infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
  return port == 1 ? check_context(context) : EINVAL;
}

enum ibv_fork_status ibv_is_fork_initialized(void) {
  return fabric->has_old_kernel ? IBV_FORK_DISABLED : IBV_FORK_UNNEEDED;
}

// It does nothing, as without ibv_fork_init.
int ibv_dontfork_range(void *start, size_t size) {
  (void)start;
  (void)size;
  return 0;
}

const char *ibv_wc_status_str(enum ibv_wc_status status) { return status == IBV_WC_SUCCESS ? "success" : "failure"; }
