// The stand-in for libibverbs and librdmacm: its objects, and what its files call in each other.
#pragma once
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>

#include "../fabric.h"

#define FAIL(error, result) (errno = (error), (result))

enum { DEEPEST_QUEUE = 1024, SHORT_PAYLOAD = 192, LARGE_PAYLOAD = 4096, WIRE_BYTES = 64 << 20 };

extern struct fabric *fabric;
extern char fabric_folder[];

struct context {
  struct ibv_context verbs;
  uint32_t index;
  // Who opened it. The kernel refuses control calls from anyone else.
  pid_t process;
  uid_t user;
};

struct domain {
  struct ibv_pd verbs;
  pthread_mutex_t lock;
  struct pair *pairs;
};

struct queue {
  struct ibv_cq verbs;
  uint32_t bell;
  size_t pinned;
  struct pair **pairs;
  size_t pair_count;
};

struct channel {
  struct ibv_comp_channel verbs;
  uint32_t name;
};

// A request as it reaches the peer.
struct arrival {
  _Alignas(128) _Atomic uint64_t number;  // Set last, to its place in the order plus one.
  uint64_t time, address;
  uint32_t key, size, offset, immediate, receive;
  enum ibv_wc_status status;
  bool is_send, has_immediate, takes_receive, is_moved;
  _Alignas(64) char bytes[SHORT_PAYLOAD];
};

// The way into one queue pair, from INIT until it is reset. Only its peer writes arrivals.
struct wire {
  _Atomic uint64_t gate;
  // Processors fetch lines in pairs.
  _Alignas(128) uint32_t peer, sequence, domain, access, bell;
  _Alignas(128) atomic_uint receives;
  _Atomic uint64_t landed, taken;
  _Alignas(128) uint32_t receive_sizes[DEEPEST_QUEUE];
  struct arrival arrivals[DEEPEST_QUEUE];
  char bytes[WIRE_BYTES];
};

struct request {
  uint64_t id, time;
  enum ibv_wc_opcode opcode;
  enum ibv_wc_status status;
  bool is_signalled;
};

struct pair {
  struct ibv_qp verbs;
  struct pair *next_in_domain;
  struct ibv_qp_cap grant;
  bool signals_all;
  size_t pinned;
  struct request *requests;
  struct {
    uint64_t id;
    struct ibv_sge piece;
  } * receives;
  // A reset clears the rest.
  struct life {
    struct wire *incoming, *outgoing;
    uint32_t sequence, forks;
    uint64_t give_up_time, busy_until, last_completion;
    // Requests that are posted, passed by a poll, and off the queue.
    uint64_t posted, scanned, reaped;
    uint32_t receives_taken;
    // After a request has failed, the others are flushed.
    bool is_doomed;
    // On iWARP: it has accepted and so must not send first, and a cut has swallowed a request.
    bool has_accepted, is_silenced;
    // What is known of the outgoing wire.
    uint64_t sent, peer_taken;
    uint32_t peer_receives, peer_receives_used, offset;
  } life;
};

// device.c
bool attach(void);
int call_fabric(int type, struct note note);
bool send_note(int fd, const struct note *note);
void spend(uint64_t start, uint64_t nanoseconds);
// Gives an error number if the kernel would refuse a control call on this context.
int check_context(struct ibv_context *context);
void count(struct ibv_context *context, enum count kind, uint64_t amount);
// The program has done what would crash or hang on this card.
void fault(struct ibv_context *context, const char *what);
// Gives the index of a free entry in a table whose entries start with their owner, or 0.
uint32_t claim(void *table, size_t entry_size, size_t entries, atomic_uint *cursor, uint32_t owner);
#define CLAIM(table, cursor, owner) \
  claim(fabric->table, sizeof *fabric->table, sizeof fabric->table / sizeof *fabric->table, &fabric->cursor, owner)
uint32_t index_of(struct ibv_context *context);
extern atomic_uint forks;
// When this thread last polled in vain, or zero if it has had work since. From then to its next poll it only waits.
extern _Thread_local uint64_t waiting_since __attribute__((tls_model("initial-exec")));

// memory.c
bool pin(size_t bytes);
void unpin(size_t bytes);
bool key_allows(uint32_t key, uint32_t domain, uint64_t start, uint64_t size, uint32_t access);
struct ibv_mw *new_window(struct ibv_pd *domain, enum ibv_mw_type type);
int free_window(struct ibv_mw *window);
enum ibv_wc_status bind_window(struct pair *pair, const struct ibv_send_wr *request);
enum ibv_wc_status invalidate_window(struct pair *pair, uint32_t key);

// queues.c. This process's queue pairs, by their numbers.
extern struct pair *own_pairs[PAIRS];

// bell.c
void ring(struct ibv_context *context, uint32_t bell, uint64_t time);
int arm(struct ibv_cq *queue, int solicited_only);

// sending.c
int post_send(struct ibv_qp *pair, struct ibv_send_wr *request, struct ibv_send_wr **refused);

// completing.c. All but the last two need the pair's lock.
void land_all(struct pair *pair);
void fail_pair(struct pair *pair);
// The time of its first completion that is still to come, or ARMED.
uint64_t next_completion_time(struct pair *pair);
int post_receive(struct ibv_qp *pair, struct ibv_recv_wr *request, struct ibv_recv_wr **refused);
int poll_queue(struct ibv_cq *queue, int most, struct ibv_wc *completions);
