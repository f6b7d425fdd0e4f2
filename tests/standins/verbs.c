// A stand-in for libibverbs and libefa, whose NICs are the program in fabric/. It is for what Soft-RoCE is not:
// EFA, InfiniBand, a way to a GPU, or a fabric with flaws. It refuses what the providers and the kernel do.
//
// STANDIN_NICS gives the kind of the two devices: rc, efa, efa-reads (no RDMA WRITE, and no interrupts) or efa-sends.
// With "down" as well, their ports are down. STANDIN_QUIRKS lists the ways of real fabrics, and may change at any time:
//
//   infiniband     the link layer of rc, in place of RoCE
//   grh            the ports are virtual functions, which need a global route header
//   keyI=K         entry I of the partition table, which otherwise has only the default key
//   pods           three GIDs, 10.0.0.N to 10.2.0.N, of which the first is another network namespace's
//   class=N        payload in any other traffic class is lost, though a probe passes; level=N likewise
//   congested=S    payload is lost unless its queue pair tries for S seconds
//   ndr            the ports run at 400 Gb/s
//   unresolved=N   the first N queue pairs' peers are not resolved in time
//   dead=N, off=N  device N, from 1, loses every packet; or its port is down
//   stalled        on EFA, reads wait until this is lifted
//   qps=N          each device has N queue pairs
//   region=N       max_mr_size, which on EFA is also all that a device can map
//   together=N     registrations of 1 MiB or more wait, for a while, until N are under way
//   iova48         the devices keep only 48 bits of an iova
//   odp            the devices can page on demand
//   late           the kernel does not copy on fork, and another library has registered memory
#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/efadv.h>
#include <infiniband/verbs.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "standin.h"
#undef ibv_query_port

enum { HELLO, REGISTER, DEREGISTER, CREATE_QP, MODIFY_QP, DESTROY_QP, CREATE_AH, DESTROY_AH, POST }; // as in fabric/
enum { DEPTH = 512, MAX_RDMA = 1 << 20 };

struct record {
  uint64_t what, words[9];
};

struct context {
  struct ibv_context base;
  uint64_t number;
  long queue_pairs, mapped;
};

struct channel {
  struct ibv_comp_channel base;
  uint64_t id;
};

struct cq {
  struct ibv_cq base;
  struct channel *through;
  int outstanding, held;
  struct record stalled[DEPTH];
};

struct mr {
  struct ibv_mr base;
  struct window window;
  long mapped;
};

struct ah {
  struct ibv_ah base;
  uint64_t nic;
};

struct qp {
  struct ibv_qp_ex ex;
  uint64_t allowed;
  int depth, count, error, key, used;
  struct record chain[DEPTH + 1];
};

#define FAIL(condition, error) REFUSE(condition, (errno = error, NULL))
#define NEW(type, ...) memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type))

static int efa(void) { return listed("STANDIN_NICS", "efa"); }
static int reads(void) { return !listed("STANDIN_NICS", "efa-sends"); }
static int writes(void) { return !listed("STANDIN_NICS", "efa-"); }

static int quirk(const char *word) { return listed("STANDIN_QUIRKS", word); }

// The number after a word that ends in "=".
static long amount(const char *word, long otherwise) {
  const char *found = strstr(getenv("STANDIN_QUIRKS") ?: "", word);
  return found ? strtol(found + strlen(word), NULL, 0) : otherwise;
}

static struct context *ours(struct ibv_context *context) { return (struct context *)context; }

// What tests look at.
long standin_queue_pairs, standin_used_queue_pairs, standin_regions, standin_on_demand, standin_together, standin_stalled,
    standin_gid_index;
#define ADD(counter, n) __sync_add_and_fetch(&(counter), n)

static void say(int file, const struct record *records, int count) {
  for (size_t at = 0, size = count * sizeof *records; at < size;) {
    ssize_t n = send(file, (const char *)records + at, size - at, MSG_NOSIGNAL);
    MUST(n > 0 || errno == EINTR);
    at += MAX(n, 0);
  }
}

static uint64_t ask_on(int file, struct record request) {
  uint64_t answer;
  say(file, &request, 1);
  while (recv(file, &answer, sizeof answer, MSG_WAITALL) != sizeof answer) MUST(errno == EINTR);
  return answer;
}

static uint64_t ask(struct ibv_context *context, struct record request) {
  pthread_mutex_lock(&context->mutex);
  uint64_t answer = ask_on(context->cmd_fd, request);
  pthread_mutex_unlock(&context->mutex);
  return answer;
}

static int dial(uint64_t nic, uint64_t *id) {
  struct sockaddr_un to = {AF_UNIX};
  strcpy(to.sun_path, getenv("STANDIN_FABRIC"));
  int file = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (file >= 0) {
    while (connect(file, (struct sockaddr *)&to, sizeof to)) MUST(errno == EINTR);
    *id = ask_on(file, (struct record){HELLO, {nic}});
  }
  return file;
}

// Devices.

static struct ibv_device devices[2];

struct ibv_device **ibv_get_device_list(int *count) {
  static struct ibv_device *list[] = {&devices[0], &devices[1], NULL};
  for (int i = 0; i < 2; i++) {
    devices[i].transport_type = efa() ? IBV_TRANSPORT_UNSPECIFIED : IBV_TRANSPORT_IB;
    sprintf(devices[i].name, "standin%d", i);
  }
  *count = efa() || listed("STANDIN_NICS", "rc") ? 2 : 0;
  return list;
}

void ibv_free_device_list(struct ibv_device **list) {}
int ibv_fork_init(void) { return quirk("late") ? EINVAL : 0; }
enum ibv_fork_status ibv_is_fork_initialized(void) { return quirk("late") ? IBV_FORK_DISABLED : IBV_FORK_UNNEEDED; }
const char *ibv_wc_status_str(enum ibv_wc_status status) { return status == IBV_WC_REM_ACCESS_ERR ? "remote access error" : "another error"; }
struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) { return NEW(struct ibv_pd, context); }
int ibv_dealloc_pd(struct ibv_pd *pd) { free(pd); return 0; }
int ibv_close_device(struct ibv_context *context) { close(context->cmd_fd), close(context->async_fd), free(context); return 0; }

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
  *attr = (struct ibv_device_attr){"0", .max_qp_wr = 4096, .max_cqe = 4096, .max_qp_rd_atom = 16 * !efa(), .max_qp_init_rd_atom = 16 * !efa(), .phys_port_cnt = 1};
  attr->max_qp = amount("qps=", efa() ? 256 : 1 << 17), attr->max_mr_size = amount("region=", efa() ? 96l << 30 : -1);
  return 0;
}

int efadv_query_device(struct ibv_context *context, struct efadv_device_attr *attr, uint32_t size) {
  REFUSE(!efa(), EOPNOTSUPP);
  REFUSE(size < offsetof(struct efadv_device_attr, max_rdma_size) + 4, EINVAL);
  uint32_t caps = reads() * EFADV_DEVICE_ATTR_CAPS_RDMA_READ | writes() * EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE;
  memcpy(attr, &(struct efadv_device_attr){.max_sq_wr = DEPTH, .device_caps = caps, .max_rdma_size = MAX_RDMA}, MIN(size, sizeof *attr));
  return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out) {
  struct ibv_port_attr attr = {IBV_PORT_ACTIVE, IBV_MTU_4096, IBV_MTU_4096, 1, .max_msg_sz = efa() ? 8928 : 1 << 30};
  if (listed("STANDIN_NICS", "down") || amount("off=", 0) == ours(context)->number) attr.state = IBV_PORT_DOWN;
  attr.link_layer = efa() ? IBV_LINK_LAYER_UNSPECIFIED : IBV_LINK_LAYER_ETHERNET;
  if (quirk("infiniband")) attr.link_layer = IBV_LINK_LAYER_INFINIBAND, attr.lid = ours(context)->number, attr.pkey_tbl_len = 4;
  if (quirk("grh")) attr.flags = IBV_QPF_GRH_REQUIRED;
  if (quirk("pods")) attr.gid_tbl_len = 3;
  if (quirk("ndr")) attr.active_width = 2, attr.active_speed = 128;
  memcpy(out, &attr, offsetof(struct ibv_port_attr, port_cap_flags2));
  return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry, uint32_t flags, size_t size) {
  *entry = (struct ibv_gid_entry){.gid.raw = {0xfe, 0x80, [15] = ours(context)->number}};
  if (quirk("pods")) {
    *entry = (struct ibv_gid_entry){.gid.raw = {[10] = 0xff, 0xff, 10, index, 0, ours(context)->number}, .gid_type = IBV_GID_TYPE_ROCE_V2};
  }
  return 0;
}

static int partition_key(int index) { return amount((char[]){'k', 'e', 'y', '0' + index, '=', 0}, index ? 0 : 0xffff); }

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) {
  REFUSE(index >= 4, -1);
  *key = htobe16(partition_key(index));
  return 0;
}

// Events, of which a test raises one at a time.

static struct ibv_context *opened[2];
static enum ibv_event_type raised;

void standin_raise(int number, int type) { raised = type, eventfd_write(opened[number - 1]->async_fd, 1); }
void ibv_ack_async_event(struct ibv_async_event *event) {}
const char *ibv_event_type_str(enum ibv_event_type type) { return type == IBV_EVENT_PORT_ERR ? "port error" : "another event"; }

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
  REFUSE(eventfd_read(context->async_fd, &(eventfd_t){0}), -1);
  *event = (struct ibv_async_event){.element.port_num = 1, .event_type = raised};
  return 0;
}

// Memory.

static struct ibv_mr *enrol(struct ibv_pd *pd, char *bytes, size_t size, uint64_t iova, unsigned access, struct window window) {
  static long under_way;
  if (size >= 1 << 20 && quirk("together=")) {
    if (ADD(under_way, 1) >= amount("together=", 0)) standin_together = 1;
    for (int i = 0; i < 30000 && !standin_together; i++) usleep(1000);
    ADD(under_way, -1);
  }
  unsigned long most = amount("region=", -1), mapped = efa() && !window.pages ? size : 0;
  FAIL(size > most, EINVAL);
  if (ADD(ours(pd->context)->mapped, mapped) > most) return ADD(ours(pd->context)->mapped, -mapped), errno = ENOMEM, NULL;
  if (quirk("iova48")) iova %= 1ul << 48;
  uint64_t key = ask(pd->context, (struct record){REGISTER, {(uintptr_t)bytes, size, iova, access}});
  ADD(standin_regions, 1), ADD(standin_on_demand, !!(access & IBV_ACCESS_ON_DEMAND));
  return NEW(struct mr, {pd->context, pd, .lkey = key, .rkey = key}, window, mapped);
}

static int bad_access(unsigned access) {
  REFUSE(access & IBV_ACCESS_ON_DEMAND && !quirk("odp"), EOPNOTSUPP);
  REFUSE(access & IBV_ACCESS_REMOTE_WRITE && !(access & IBV_ACCESS_LOCAL_WRITE), EINVAL);
  REFUSE((access & IBV_ACCESS_REMOTE_WRITE && !writes()) || (access & IBV_ACCESS_REMOTE_READ && !reads()), EOPNOTSUPP);
  return 0;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t size, uint64_t iova, unsigned access) {
  size_t page = getpagesize(), skew = (uintptr_t)address % page, whole = roundup(skew + size, page);
  FAIL(bad_access(access), bad_access(access));
  FAIL(!size || iova % page != skew, EINVAL);
  if (access & IBV_ACCESS_ON_DEMAND || !madvise((char *)address - skew, whole, access & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ)) {
    return enrol(pd, address, size, iova, access, (struct window){0});
  }
  void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  int (*peer_memory)(uintptr_t, size_t, struct window *) = driver ? dlsym(driver, "standin_peer_memory") : NULL;
  struct window w;
  FAIL(!peer_memory || peer_memory((uintptr_t)address - skew, whole, &w), EFAULT);
  return enrol(pd, w.pages + skew, size, iova, access, w);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t size, uint64_t iova, int file, int access) {
  struct window w;
  FAIL(bad_access(access), bad_access(access));
  FAIL(pread(file, &w, sizeof w, 0) != sizeof w, EBADF);
  FAIL(!size || offset + size > w.size || (iova - offset) % getpagesize(), EINVAL);
  return enrol(pd, w.pages + offset, size, iova, access, w);
}

long standin_windows_closed;

int ibv_dereg_mr(struct ibv_mr *base) {
  struct window w = ((struct mr *)base)->window;
  ask(base->context, (struct record){DEREGISTER, {base->lkey}});
  ADD(standin_regions, -1), ADD(ours(base->context)->mapped, -((struct mr *)base)->mapped);
  if (w.pages) munmap(w.pages, w.size), __sync_fetch_and_add(&standin_windows_closed, 1);
  free(base);
  return 0;
}

// Completions, which come over a socket of their own. That is the channel's descriptor too.

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
  uint64_t id;
  int file = dial(0, &id);
  return file < 0 ? NULL : NEW(struct channel, {context, file}, id);
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { close(channel->fd), free(channel); return 0; }
int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user) { *cq = NULL; return 0; }
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}
static int notify(struct ibv_cq *cq, int solicited) { return cq->channel ? 0 : EINVAL; }

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *user, struct ibv_comp_channel *channel, int vector) {
  FAIL(channel && !writes(), EOPNOTSUPP);
  struct channel *through = (struct channel *)(channel ?: ibv_create_comp_channel(context));
  return through ? NEW(struct cq, {context, channel, .cqe = size}, through) : NULL;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
  if (!cq->channel) ibv_destroy_comp_channel(&((struct cq *)cq)->through->base);
  free(cq);
  return 0;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *out) {
  struct cq *own = (struct cq *)cq;
  if (own->held && !quirk("stalled")) {
    pthread_mutex_lock(&cq->context->mutex);
    say(cq->context->cmd_fd, own->stalled, own->held);
    ADD(standin_stalled, -own->held), own->held = 0;
    pthread_mutex_unlock(&cq->context->mutex);
  }
  uint64_t got[room][2];
  ssize_t size = recv(((struct cq *)cq)->through->base.fd, got, sizeof got, MSG_DONTWAIT);
  int count = MAX(size, 0) / sizeof *got;
  for (int i = 0; i < count; i++) out[i] = (struct ibv_wc){got[i][0], got[i][1]};
  __sync_fetch_and_sub(&((struct cq *)cq)->outstanding, count);
  return count;
}

// Queue pairs.

static struct ibv_qp *new_qp(struct ibv_pd *pd, struct ibv_cq *cq, enum ibv_qp_type type, int depth) {
  if (ADD(ours(pd->context)->queue_pairs, 1) > amount("qps=", 1 << 17)) return ADD(ours(pd->context)->queue_pairs, -1), errno = ENOMEM, NULL;
  ADD(standin_queue_pairs, 1);
  struct qp *qp = calloc(1, sizeof *qp);
  qp->ex.qp_base = (struct ibv_qp){pd->context, .pd = pd, .send_cq = cq, .qp_type = type};
  qp->ex.qp_base.qp_num = ask(pd->context, (struct record){CREATE_QP, {((struct cq *)cq)->through->id, type == IBV_QPT_DRIVER}});
  qp->depth = depth;
  return &qp->ex.qp_base;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr) {
  FAIL(efa() || attr->qp_type != IBV_QPT_RC, EOPNOTSUPP);
  return new_qp(pd, attr->send_cq, IBV_QPT_RC, attr->cap.max_send_wr);
}

int ibv_destroy_qp(struct ibv_qp *qp) {
  ask(qp->context, (struct record){DESTROY_QP, {qp->qp_num}});
  ADD(ours(qp->context)->queue_pairs, -1), ADD(standin_queue_pairs, -1), free(qp);
  return 0;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp) { return qp->qp_type == IBV_QPT_DRIVER ? (struct ibv_qp_ex *)qp : NULL; }

static int bad_address(struct ibv_ah_attr *to) {
  REFUSE(to->port_num != 1 || (!to->is_global && (!quirk("infiniband") || quirk("grh"))), EINVAL);
  REFUSE(quirk("pods") && to->grh.sgid_index == 0, ENODEV);
  return 0;
}

enum { LOSES_PAYLOAD = 1, GIVES_UP_EARLY = 2, LOSES_ALL = 4 }; // as in fabric/

// What is wrong with the way that a queue pair is being connected.
static int flaws(struct ibv_qp *qp, struct ibv_qp_attr *attr) {
  int class = attr->ah_attr.grh.traffic_class, level = attr->ah_attr.sl;
  if (attr->qp_state == IBV_QPS_RTS) return GIVES_UP_EARLY * (4.096e-6 * (1ul << attr->timeout) * (attr->retry_cnt + 1) < amount("congested=", 0));
  REFUSE(attr->qp_state != IBV_QPS_RTR, 0);
  return LOSES_PAYLOAD * (class != amount("class=", class) || level != amount("level=", level)) |
         LOSES_ALL * (amount("dead=", 0) == ours(qp->context)->number);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
  static const int srd_masks[] = {
      [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, [IBV_QPS_RTS] = IBV_QP_SQ_PSN, [IBV_QPS_ERR] = 0};
  REFUSE(attr->qp_state != qp->state + 1 && attr->qp_state != IBV_QPS_ERR, EINVAL);
  REFUSE(qp->qp_type == IBV_QPT_DRIVER && mask != (IBV_QP_STATE | srd_masks[attr->qp_state]), EINVAL);
  if (mask & IBV_QP_AV) {
    static long tries;
    REFUSE(bad_address(&attr->ah_attr), bad_address(&attr->ah_attr));
    REFUSE(ADD(tries, 1) <= amount("unresolved=", 0), ETIMEDOUT);
    standin_gid_index = attr->ah_attr.grh.sgid_index;
  }
  if (mask & IBV_QP_PKEY_INDEX) ((struct qp *)qp)->key = partition_key(attr->pkey_index);
  qp->state = attr->qp_state;
  ask(qp->context, (struct record){MODIFY_QP, {qp->qp_num, qp->state, attr->qkey, attr->dest_qp_num, ((struct qp *)qp)->key, flaws(qp, attr)}});
  return 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr) {
  FAIL(bad_address(attr), bad_address(attr));
  ask(pd->context, (struct record){CREATE_AH, {attr->grh.dgid.raw[15]}});
  return NEW(struct ah, {pd->context, pd}, attr->grh.dgid.raw[15]);
}

int ibv_destroy_ah(struct ibv_ah *ah) { ask(ah->context, (struct record){DESTROY_AH, {((struct ah *)ah)->nic}}), free(ah); return 0; }

enum { QP, ID, FLAGS, LOCAL, REMOTE, KEYS, SIZE, PEER, NIC }; // the words of a POST
enum { WRITE = 1, SIGNALLED = 2 };

static void post(struct ibv_qp *qp, struct record *chain, int count) {
  struct cq *cq = (struct cq *)qp->send_cq;
  pthread_mutex_lock(&qp->context->mutex);
  if (chain->words[SIZE] > 4096 && !((struct qp *)qp)->used++) ADD(standin_used_queue_pairs, 1);
  if (efa() && !(chain->words[FLAGS] & WRITE) && quirk("stalled")) {
    memcpy(cq->stalled + cq->held, chain, count * sizeof *chain);
    cq->held += count, ADD(standin_stalled, count);
  } else {
    say(qp->context->cmd_fd, chain, count);
  }
  pthread_mutex_unlock(&qp->context->mutex);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
  REFUSE(qp->qp_type != IBV_QPT_RC || qp->state < IBV_QPS_RTS, EINVAL);
  for (; wr; wr = wr->next) {
    uint64_t flags = (wr->opcode == IBV_WR_RDMA_WRITE) * WRITE | !!(wr->send_flags & IBV_SEND_SIGNALED) * SIGNALLED;
    struct ibv_sge *sge = wr->sg_list;
    post(qp, &(struct record){POST, {qp->qp_num, wr->wr_id, flags, sge->addr, wr->wr.rdma.remote_addr, (uint64_t)sge->lkey << 32 | wr->wr.rdma.rkey, sge->length}}, 1);
  }
  return 0;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
  uint64_t id, number = device - devices + 1;
  int file = dial(number, &id);
  struct ibv_context base = {device, {.poll_cq = poll_cq, .req_notify_cq = notify, .post_send = post_send}, file, -1, 1};
  FAIL(file < 0 || (base.async_fd = eventfd(0, EFD_CLOEXEC)) < 0, EMFILE);
  return opened[number - 1] = NEW(struct context, base, number);
}

// EFA's way of posting.

static void wr_start(struct ibv_qp_ex *ex) { ((struct qp *)ex)->count = ((struct qp *)ex)->error = 0; }
static uint64_t *building(struct ibv_qp_ex *ex) { return ((struct qp *)ex)->chain[((struct qp *)ex)->count - 1].words; }

static void wr_begin(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t remote, int write) {
  struct qp *qp = (struct qp *)ex;
  MUST(qp->allowed & (write ? IBV_QP_EX_WITH_RDMA_WRITE : IBV_QP_EX_WITH_RDMA_READ)); // the provider leaves that call NULL
  MUST(qp->count + ((struct cq *)ex->qp_base.send_cq)->outstanding < qp->depth);
  if (ex->qp_base.state != IBV_QPS_RTS || ex->wr_flags != IBV_SEND_SIGNALED) qp->error = EINVAL;
  qp->chain[qp->count++] = (struct record){POST, {ex->qp_base.qp_num, ex->wr_id, write * WRITE | SIGNALLED, 0, remote, rkey}};
}

static void wr_read(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t remote) { wr_begin(ex, rkey, remote, 0); }
static void wr_write(struct ibv_qp_ex *ex, uint32_t rkey, uint64_t remote) { wr_begin(ex, rkey, remote, 1); }

static void wr_set_sge(struct ibv_qp_ex *ex, uint32_t lkey, uint64_t local, uint32_t size) {
  MUST(size <= MAX_RDMA);
  building(ex)[LOCAL] = local, building(ex)[KEYS] |= (uint64_t)lkey << 32, building(ex)[SIZE] = size;
}

static void wr_set_address(struct ibv_qp_ex *ex, struct ibv_ah *ah, uint32_t number, uint32_t key) {
  building(ex)[PEER] = (uint64_t)number << 32 | key, building(ex)[NIC] = ((struct ah *)ah)->nic;
}

static int wr_complete(struct ibv_qp_ex *ex) {
  struct qp *qp = (struct qp *)ex;
  REFUSE(qp->error, qp->error);
  __sync_fetch_and_add(&((struct cq *)ex->qp_base.send_cq)->outstanding, qp->count);
  post(&ex->qp_base, qp->chain, qp->count);
  return 0;
}

struct ibv_qp *efadv_create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr, struct efadv_qp_init_attr *extra, uint32_t size) {
  FAIL(!efa() || attr->send_ops_flags & ~(reads() * IBV_QP_EX_WITH_RDMA_READ | writes() * IBV_QP_EX_WITH_RDMA_WRITE), EOPNOTSUPP);
  FAIL(size < 12 || extra->comp_mask || extra->driver_qp_type != EFADV_QP_DRIVER_TYPE_SRD || attr->qp_type != IBV_QPT_DRIVER, EINVAL);
  FAIL(attr->comp_mask != (IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) || !attr->recv_cq, EINVAL);
  FAIL(attr->cap.max_send_wr > DEPTH || attr->cap.max_send_sge > 1, EINVAL);
  struct qp *qp = (struct qp *)new_qp(attr->pd, attr->send_cq, IBV_QPT_DRIVER, attr->cap.max_send_wr);
  if (!qp) return NULL;
  qp->allowed = attr->send_ops_flags;
  qp->ex = (struct ibv_qp_ex){qp->ex.qp_base, .wr_rdma_read = wr_read, .wr_rdma_write = wr_write, .wr_set_ud_addr = wr_set_address,
                              .wr_set_sge = wr_set_sge, .wr_start = wr_start, .wr_complete = wr_complete};
  return &qp->ex.qp_base;
}
