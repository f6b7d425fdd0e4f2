// The part of libibverbs' and libefa's ABI that this package uses, so that building needs no
// rdma-core. abi_test.go compares every line with the real header, and relies on
// this file's shape: one member or constant to a line.
//
// Members named _skip stand for ones that are not used. A structure that the
// library allocates, or is told the size of, may stop early, and says so.
#pragma once
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

enum {
  EFADV_DEVICE_ATTR_CAPS_RDMA_READ = 1 << 0,
  EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE = 1 << 3,
  EFADV_QP_DRIVER_TYPE_SRD = 0,
  IBV_ACCESS_LOCAL_WRITE = 1,
  IBV_ACCESS_REMOTE_WRITE = 2,
  IBV_ACCESS_REMOTE_READ = 4,
  IBV_ACCESS_ON_DEMAND = 1 << 6,
  IBV_ACCESS_RELAXED_ORDERING = 1 << 20,
  IBV_GID_TYPE_ROCE_V2 = 2,
  IBV_LINK_LAYER_ETHERNET = 2,
  IBV_PORT_ACTIVE = 4,
  IBV_QPF_GRH_REQUIRED = 1,
  IBV_QPS_INIT = 1,
  IBV_QPS_RTR = 2,
  IBV_QPS_RTS = 3,
  IBV_QPS_ERR = 6,
  IBV_QPT_RC = 2,
  IBV_QPT_DRIVER = 0xff,
  IBV_QP_EX_WITH_RDMA_WRITE = 1 << 0,
  IBV_QP_EX_WITH_RDMA_READ = 1 << 4,
  IBV_QP_INIT_ATTR_PD = 1 << 0,
  IBV_QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6,
  IBV_QP_STATE = 1 << 0,
  IBV_QP_ACCESS_FLAGS = 1 << 3,
  IBV_QP_PKEY_INDEX = 1 << 4,
  IBV_QP_PORT = 1 << 5,
  IBV_QP_QKEY = 1 << 6,
  IBV_QP_AV = 1 << 7,
  IBV_QP_PATH_MTU = 1 << 8,
  IBV_QP_TIMEOUT = 1 << 9,
  IBV_QP_RETRY_CNT = 1 << 10,
  IBV_QP_RNR_RETRY = 1 << 11,
  IBV_QP_RQ_PSN = 1 << 12,
  IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
  IBV_QP_MIN_RNR_TIMER = 1 << 15,
  IBV_QP_SQ_PSN = 1 << 16,
  IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
  IBV_QP_DEST_QPN = 1 << 20,
  IBV_SEND_SIGNALED = 2,
  IBV_TRANSPORT_IB = 0,
  IBV_TRANSPORT_UNSPECIFIED = 4,
  IBV_WR_RDMA_WRITE = 0,
  IBV_WR_RDMA_READ = 4,
};

enum ibv_wc_status {
  IBV_WC_SUCCESS = 0,
  IBV_WC_WR_FLUSH_ERR = 5,
  IBV_WC_RETRY_EXC_ERR = 12,
  IBV_WC_RESP_TIMEOUT_ERR = 20,
};

enum ibv_event_type {
  IBV_EVENT_CQ_ERR = 0,
  IBV_EVENT_DEVICE_FATAL = 8,
  IBV_EVENT_PORT_ACTIVE = 9,
  IBV_EVENT_PORT_ERR = 10,
  IBV_EVENT_LID_CHANGE = 11,
  IBV_EVENT_PKEY_CHANGE = 12,
  IBV_EVENT_GID_CHANGE = 18,
};

enum ibv_fork_status {
  IBV_FORK_DISABLED = 0,
};

struct ibv_ah;
struct ibv_pd;
struct ibv_cq;
struct ibv_qp;
struct ibv_wc;
struct ibv_send_wr;

struct ibv_device { // stops early
  void *_skip[2];
  int node_type;
  int transport_type;
  char name[64];
};

struct ibv_context_ops {
  void *_skip1[11];
  int (*poll_cq)(struct ibv_cq *, int, struct ibv_wc *);
  int (*req_notify_cq)(struct ibv_cq *, int);
  void *_skip2[12];
  int (*post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);
  void *_skip3[6];
};

struct ibv_context { // stops early
  struct ibv_device *device;
  struct ibv_context_ops ops;
  int cmd_fd;
  int async_fd;
  int num_comp_vectors;
};

struct ibv_device_attr {
  char fw_ver[64];
  uint64_t _skip0[2];
  uint64_t max_mr_size;
  uint64_t _skip1;
  uint32_t vendor_id;
  uint32_t vendor_part_id;
  uint32_t hw_ver;
  int max_qp;
  int max_qp_wr;
  int _skip2[4];
  int max_cqe;
  int max_mr;
  int max_pd;
  int max_qp_rd_atom;
  int _skip3[2];
  int max_qp_init_rd_atom;
  int _skip4[16];
  uint16_t max_pkeys;
  uint8_t local_ca_ack_delay;
  uint8_t phys_port_cnt;
};

struct ibv_port_attr { // stops early, past the first version's end, which is all that the exported call fills
  int state;
  int max_mtu;
  int active_mtu;
  int gid_tbl_len;
  uint32_t port_cap_flags;
  uint32_t max_msg_sz;
  uint32_t _skip1[2];
  uint16_t pkey_tbl_len;
  uint16_t lid;
  uint8_t _skip2[7];
  uint8_t active_width;
  uint8_t active_speed;
  uint8_t phys_state;
  uint8_t link_layer;
  uint8_t flags;
  uint8_t _skip3[4];
};

struct ibv_async_event {
  _Alignas(8) int port_num; // as element.port_num
  int _skip;
  enum ibv_event_type event_type;
};

struct ibv_gid_entry {
  _Alignas(8) uint8_t gid[16];
  uint32_t gid_index;
  uint32_t port_num;
  uint32_t gid_type;
  uint32_t ndev_ifindex;
};

struct ibv_mr { // stops early
  void *_skip[4];
  uint32_t handle;
  uint32_t lkey;
  uint32_t rkey;
};

struct ibv_comp_channel { // stops early
  struct ibv_context *context;
  int fd;
};

struct ibv_cq { // stops early
  struct ibv_context *context;
};

struct ibv_qp {
  struct ibv_context *context;
  void *_skip1[5];
  uint32_t handle;
  uint32_t qp_num;
  int _skip2[2];
  pthread_mutex_t _skip3;
  pthread_cond_t _skip4;
  uint32_t _skip5;
};

struct ibv_qp_ex { // stops early
  struct ibv_qp qp_base;
  uint64_t comp_mask;
  uint64_t wr_id;
  unsigned wr_flags;
  void *_skip1[4];
  void (*wr_rdma_read)(struct ibv_qp_ex *, uint32_t, uint64_t);
  void (*wr_rdma_write)(struct ibv_qp_ex *, uint32_t, uint64_t);
  void *_skip2[5];
  void (*wr_set_ud_addr)(struct ibv_qp_ex *, struct ibv_ah *, uint32_t, uint32_t);
  void *_skip3[3];
  void (*wr_set_sge)(struct ibv_qp_ex *, uint32_t, uint64_t, uint32_t);
  void *_skip4;
  void (*wr_start)(struct ibv_qp_ex *);
  int (*wr_complete)(struct ibv_qp_ex *);
};

struct ibv_qp_cap {
  uint32_t max_send_wr;
  uint32_t max_recv_wr;
  uint32_t max_send_sge;
  uint32_t max_recv_sge;
  uint32_t max_inline_data;
};

struct ibv_qp_init_attr {
  void *qp_context;
  struct ibv_cq *send_cq;
  struct ibv_cq *recv_cq;
  void *srq;
  struct ibv_qp_cap cap;
  int qp_type;
  int sq_sig_all;
};

struct ibv_qp_init_attr_ex {
  void *qp_context;
  struct ibv_cq *send_cq;
  struct ibv_cq *recv_cq;
  void *srq;
  struct ibv_qp_cap cap;
  int qp_type;
  int sq_sig_all;
  uint32_t comp_mask;
  struct ibv_pd *pd;
  uint64_t _skip[7];
  uint64_t send_ops_flags;
};

struct efadv_qp_init_attr { // stops early
  uint64_t comp_mask;
  uint32_t driver_qp_type;
  uint32_t _skip;
};

struct efadv_device_attr { // stops early
  uint64_t comp_mask;
  uint32_t max_sq_wr;
  uint32_t _skip[3];
  uint32_t device_caps;
  uint32_t max_rdma_size;
};

struct ibv_global_route {
  _Alignas(8) uint8_t dgid[16];
  uint32_t flow_label;
  uint8_t sgid_index;
  uint8_t hop_limit;
  uint8_t traffic_class;
};

struct ibv_ah_attr {
  struct ibv_global_route grh;
  uint16_t dlid;
  uint8_t sl;
  uint8_t _skip[2];
  uint8_t is_global;
  uint8_t port_num;
};

struct ibv_qp_attr {
  int qp_state;
  int cur_qp_state;
  int path_mtu;
  int _skip1;
  uint32_t qkey;
  uint32_t rq_psn;
  uint32_t sq_psn;
  uint32_t dest_qp_num;
  unsigned qp_access_flags;
  struct ibv_qp_cap cap;
  struct ibv_ah_attr ah_attr;
  uint8_t _skip2[32];
  uint16_t pkey_index;
  uint8_t _skip4[4];
  uint8_t max_rd_atomic;
  uint8_t max_dest_rd_atomic;
  uint8_t min_rnr_timer;
  uint8_t port_num;
  uint8_t timeout;
  uint8_t retry_cnt;
  uint8_t rnr_retry;
  uint8_t _skip3[11];
};

struct ibv_sge {
  uint64_t addr;
  uint32_t length;
  uint32_t lkey;
};

struct ibv_send_wr {
  uint64_t wr_id;
  struct ibv_send_wr *next;
  struct ibv_sge *sg_list;
  int num_sge;
  int opcode;
  unsigned send_flags;
  uint32_t imm_data;
  uint64_t remote_addr; // as wr.rdma.remote_addr
  uint32_t rkey; // as wr.rdma.rkey
  uint8_t _skip[76];
};

struct ibv_wc {
  uint64_t wr_id;
  enum ibv_wc_status status;
  int opcode;
  uint32_t vendor_err;
  uint8_t _skip[28];
};
