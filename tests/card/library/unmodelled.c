// Calls that programs link to, for kinds of RDMA that the model does not have. Each fails as on a device without it.
#include <rdma/rdma_cma.h>

#include "card.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

struct ibv_ah *ibv_create_ah(struct ibv_pd *domain, struct ibv_ah_attr *path) {
  return FAIL(EOPNOTSUPP, NULL);
}
int ibv_destroy_ah(struct ibv_ah *path) { return EOPNOTSUPP; }
struct ibv_srq *ibv_create_srq(struct ibv_pd *domain, struct ibv_srq_init_attr *wanted) {
  return FAIL(EOPNOTSUPP, NULL);
}
int ibv_destroy_srq(struct ibv_srq *queue) { return EOPNOTSUPP; }
int ibv_query_qp(struct ibv_qp *pair, struct ibv_qp_attr *now, int mask, struct ibv_qp_init_attr *first) {
  return EOPNOTSUPP;
}
