#define _GNU_SOURCE
#include "shim.h"

#include <dlfcn.h>
#include <poll.h>
#include <time.h>

#define DEFINE(version, result, name, parameters, arguments) \
  static result(*loaded_##name) parameters;                  \
  result call_##name parameters { return loaded_##name arguments; }
IBV_FUNCTIONS(DEFINE)
EFA_FUNCTIONS(DEFINE)

const char *load_library(void) {
  void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return "libibverbs.so.1 cannot be loaded (install rdma-core)";
#define LOAD(version, result, name, parameters, arguments)          \
  if (!(loaded_##name = dlvsym(library, #name, "IBVERBS_" version))) \
    return "libibverbs has no " #name " (rdma-core 35 or later is needed)";
  IBV_FUNCTIONS(LOAD)
  return NULL;
}

const char *load_efa(void) {
  void *library = dlopen("libefa.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return "libefa.so.1 cannot be loaded";
#define LOAD_EFA(version, result, name, parameters, arguments) \
  if (!(loaded_##name = dlvsym(library, #name, "EFA_" version))) return "libefa has no " #name;
  EFA_FUNCTIONS(LOAD_EFA)
  return NULL;
}

int post_datagrams(struct ibv_qp *base, struct ibv_ah *peer, uint32_t number, uint32_t key, const struct request *requests, int count,
                   uint64_t first_id) {
  struct ibv_qp_ex *qp = loaded_ibv_qp_to_qp_ex(base);
  qp->wr_start(qp);
  for (const struct request *r = requests; r < requests + count; r++) {
    qp->wr_id = first_id++;
    qp->wr_flags = IBV_SEND_SIGNALED;
    (r->write ? qp->wr_rdma_write : qp->wr_rdma_read)(qp, r->rkey, r->remote);
    qp->wr_set_sge(qp, r->lkey, r->local, r->size);
    qp->wr_set_ud_addr(qp, peer, number, key);
  }
  return qp->wr_complete(qp);
}

int post_chain(struct ibv_qp *qp, struct slot *slots, const struct request *requests, int count, uint64_t first_id) {
  for (int i = 0; i < count; i++) {
    const struct request *r = &requests[i];
    struct ibv_send_wr *wr = &slots[i].wr;
    int last = i == count - 1;
    slots[i].sge = (struct ibv_sge){r->local, r->size, r->lkey};
    wr->wr_id = first_id + i;
    wr->next = last ? NULL : &slots[i + 1].wr;
    wr->sg_list = &slots[i].sge;
    wr->num_sge = 1;
    wr->opcode = r->write ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
    wr->send_flags = last ? IBV_SEND_SIGNALED : 0;
    wr->remote_addr = r->remote;
    wr->rkey = r->rkey;
  }
  struct ibv_send_wr *bad;
  return qp->context->ops.post_send(qp, &slots[0].wr, &bad);
}

static int64_t now_ns(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000 + t.tv_nsec;
}

int await_completions(struct ibv_cq *cq, struct ibv_comp_channel *channel, struct ibv_wc *out, int room,
                      int64_t spin_ns, int64_t limit_ns) {
  const struct ibv_context_ops *ops = &cq->context->ops;
  for (int64_t start = now_ns();;) {
    int count = ops->poll_cq(cq, room, out);
    int64_t waited = now_ns() - start;
    if (count || waited >= limit_ns) return count;
    if (waited < spin_ns) continue;
    if (!channel) {
      nanosleep(&(struct timespec){0, 20000}, NULL);
      continue;
    }

    // What completed before the request for an event raises none.
    if (ops->req_notify_cq(cq, 0)) return -1;
    if ((count = ops->poll_cq(cq, room, out))) return count;
    struct pollfd event = {channel->fd, POLLIN, 0};
    struct timespec left = {(limit_ns - waited) / 1000000000, (limit_ns - waited) % 1000000000};
    if (ppoll(&event, 1, &left, NULL) > 0) {
      struct ibv_cq *source;
      void *user;
      if (!(event.revents & POLLIN)) return -1;
      if (!loaded_ibv_get_cq_event(channel, &source, &user)) loaded_ibv_ack_cq_events(source, 1);
    }
  }
}
