// Protection domains, regions, windows, and the locked memory that they take.
#include <linux/capability.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "card.h"

#undef ibv_reg_mr

enum { PAGE = 4096, IS_WINDOW = 1 << 30 };

static _Atomic size_t pinned;

static void forget_pins(void) { pinned = 0; }
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_pins); }

static size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

// The capability counts only in the first user namespace, whose inode has a fixed number.
static bool may_lock_any_amount(void) {
  struct __user_cap_data_struct sets[2];
  struct stat namespace;
  return syscall(SYS_capget, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_3, 0}, sets) == 0 &&
         sets[0].effective & 1 << CAP_IPC_LOCK && stat("/proc/self/ns/user", &namespace) == 0 &&
         namespace.st_ino == 0xeffffffd;
}

bool pin(size_t bytes) {
  struct rlimit limit;
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if ((pinned += whole_pages(bytes)) <= limit.rlim_cur || may_lock_any_amount()) return true;
  unpin(bytes);
  return FAIL(ENOMEM, false);
}

void unpin(size_t bytes) { pinned -= whole_pages(bytes); }

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
  if ((errno = check_context(context))) return NULL;
  struct domain *domain = calloc(1, sizeof *domain);
  if (!domain) return NULL;
  domain->verbs = (struct ibv_pd){context, ++fabric->last_name};
  count(context, COUNT_domains, 1);
  return &domain->verbs;
}

int ibv_dealloc_pd(struct ibv_pd *domain) {
  if (((struct domain *)domain)->pairs) return EBUSY;
  free(domain);
  return 0;
}

static struct key *entry_of(uint32_t key) { return &fabric->keys[(key >> 8) % KEYS]; }

bool key_allows(uint32_t key, uint32_t domain, uint64_t start, uint64_t size, uint32_t access) {
  const struct key *entry = entry_of(key);
  bool is_remote = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ);
  return key && entry->value == key && entry->domain == domain && (entry->access & access) == access &&
         (is_remote || !(entry->access & IS_WINDOW)) && entry->start <= start && start <= entry->end &&
         size <= entry->end - start;
}

// The key is void until its value is set.
static uint32_t new_key(struct ibv_pd *domain, uint32_t access) {
  uint32_t index = CLAIM(keys, key_cursor, index_of(domain->context));
  if (!index) return 0;
  struct key *entry = &fabric->keys[index];
  entry->domain = domain->handle;
  entry->access = access;
  return entry->last_value = index << 8 | (uint8_t)(entry->last_value + 1);
}

// What has been acknowledged lands first.
static void free_key(struct ibv_pd *verbs, uint32_t key) {
  struct domain *domain = (struct domain *)verbs;
  pthread_mutex_lock(&domain->lock);
  for (struct pair *pair = domain->pairs; pair; pair = pair->next_in_domain) {
    pthread_mutex_lock(&pair->verbs.mutex);
    land_all(pair);
    pthread_mutex_unlock(&pair->verbs.mutex);
  }
  pthread_mutex_unlock(&domain->lock);
  entry_of(key)->value = 0;
  entry_of(key)->owner = 0;
}

static size_t span_of(void *start, size_t size) { return (uintptr_t)start % PAGE + size; }

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *start, size_t size, int access) {
  uint64_t began = now();
  if ((errno = check_context(domain->context))) return NULL;
  bool is_writable = access & IBV_ACCESS_LOCAL_WRITE;
  if (size == 0 || (access & IBV_ACCESS_REMOTE_WRITE && !is_writable)) return FAIL(EINVAL, NULL);
  size_t span = span_of(start, size);
  if (!pin(span)) return NULL;
  if (madvise((char *)start + size - span, span, is_writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ) != 0)
    return unpin(span), FAIL(EFAULT, NULL);
  struct ibv_mr *region = malloc(sizeof *region);
  uint32_t key = region ? new_key(domain, access) : 0;
  if (!key) return unpin(span), free(region), FAIL(ENOMEM, NULL);
  *region = (struct ibv_mr){domain->context, domain, start, size, .lkey = key, .rkey = key};
  entry_of(key)->start = (uintptr_t)start;
  entry_of(key)->end = (uintptr_t)start + size;
  entry_of(key)->value = key;
  count(domain->context, COUNT_registrations, 1);
  for (uint64_t end = began + REGISTER_TIME + size * REGISTER_PICOSECONDS_PER_BYTE / 1000; now() < end;) continue;
  return region;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *start, size_t size, uint64_t address, unsigned access) {
  return address == (uintptr_t)start ? ibv_reg_mr(domain, start, size, access & ~IBV_ACCESS_OPTIONAL_RANGE)
                                     : FAIL(EOPNOTSUPP, NULL);
}

int ibv_dereg_mr(struct ibv_mr *region) {
  int error = check_context(region->context);
  if (error) return error;
  free_key(region->pd, region->lkey);
  unpin(span_of(region->addr, region->length));
  free(region);
  return 0;
}

struct ibv_mw *new_window(struct ibv_pd *domain, enum ibv_mw_type type) {
  if ((errno = type == IBV_MW_TYPE_2 ? check_context(domain->context) : EOPNOTSUPP)) return NULL;
  struct ibv_mw *window = malloc(sizeof *window);
  uint32_t key = window ? new_key(domain, IS_WINDOW) : 0;
  if (!key) return free(window), FAIL(ENOMEM, NULL);
  *window = (struct ibv_mw){domain->context, domain, .rkey = key, .handle = key, .type = type};
  count(domain->context, COUNT_windows, 1);
  return window;
}

int free_window(struct ibv_mw *window) {
  int error = check_context(window->context);
  if (error) return error;
  free_key(window->pd, window->handle);
  free(window);
  return 0;
}

enum ibv_wc_status bind_window(struct pair *pair, const struct ibv_send_wr *request) {
  const struct ibv_mw_bind_info *to = &request->bind_mw.bind_info;
  uint32_t key = request->bind_mw.rkey, domain = pair->verbs.pd->handle;
  struct key *entry = entry_of(request->bind_mw.mw->handle);
  count(pair->verbs.context, COUNT_binds, 1);
  if (fabric->profile.has_bind_bug) fault(pair->verbs.context, "this provider's bind can overwrite the heap");
  if (!fabric->profile.advertises_windows) fault(pair->verbs.context, "a bind on a card that has no windows");
  if (entry != entry_of(key) || entry->value || entry->domain != domain ||
      !key_allows(to->mr->lkey, domain, to->addr, to->length, IBV_ACCESS_MW_BIND | IBV_ACCESS_LOCAL_WRITE))
    return IBV_WC_MW_BIND_ERR;
  entry->access = IS_WINDOW | to->mw_access_flags;
  entry->start = to->addr;
  entry->end = to->addr + to->length;
  entry->value = entry->last_value = key;
  return IBV_WC_SUCCESS;
}

enum ibv_wc_status invalidate_window(struct pair *pair, uint32_t key) {
  struct key *entry = entry_of(key);
  if (entry->value != key || !(entry->access & IS_WINDOW) || entry->domain != pair->verbs.pd->handle)
    return IBV_WC_LOC_QP_OP_ERR;
  land_all(pair);
  entry->value = 0;
  return IBV_WC_SUCCESS;
}
