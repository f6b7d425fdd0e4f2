#pragma once
#include "abi.h"
#include "functions.h"

struct _compat_ibv_port_attr;

// Each function of the library, as call_NAME.
#define DECLARE(version, result, name, parameters, arguments) result call_##name parameters;
IBV_FUNCTIONS(DECLARE)
EFA_FUNCTIONS(DECLARE)

// Each returns NULL, or why its library cannot be used.
const char *load_library(void);
const char *load_efa(void);

struct request {
  uint64_t local, remote;
  uint32_t size, lkey, rkey;
  uint8_t write, fence;
};

struct slot {
  struct ibv_send_wr wr;
  struct ibv_sge sge;
};

// Posts a chain, numbered from first_id, of which only the last is signalled.
int post_chain(struct ibv_qp *qp, struct slot *slots, const struct request *requests, int count, uint64_t first_id);

// The same for EFA, where each is signalled and names its peer.
int post_datagrams(struct ibv_qp *qp, struct ibv_ah *peer, uint32_t number, uint32_t key, const struct request *requests, int count,
                   uint64_t first_id);

// Polls for spin_ns, then sleeps on the channel if there is one, for limit_ns in all. Returns how
// many completions there are, or a negative number if the queue has failed.
int await_completions(struct ibv_cq *cq, struct ibv_comp_channel *channel, struct ibv_wc *out, int room,
                      int64_t spin_ns, int64_t limit_ns);

// Takes the address as a number, since Go may not pass C a pointer to keep.
static inline struct ibv_mr *register_memory(struct ibv_pd *pd, uintptr_t address, size_t size, uint64_t iova, unsigned access) {
  return call_ibv_reg_mr_iova2(pd, (void *)address, size, iova, access);
}
