// The functions taken from libibverbs, as X(version, result, name, parameters,
// arguments). The library also exports an older ABI under the same names.
#define IBV_FUNCTIONS(X) \
  X("1.1", struct ibv_device **, ibv_get_device_list, (int *count), (count)) \
  X("1.1", void, ibv_free_device_list, (struct ibv_device **list), (list)) \
  X("1.1", struct ibv_context *, ibv_open_device, (struct ibv_device *device), (device)) \
  X("1.1", int, ibv_close_device, (struct ibv_context *context), (context)) \
  X("1.1", int, ibv_query_device, (struct ibv_context *context, struct ibv_device_attr *attr), (context, attr)) \
  X("1.1", int, ibv_query_port, (struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr), (context, port, attr)) \
  X("1.11", int, _ibv_query_gid_ex, (struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry, uint32_t flags, size_t size), (context, port, index, entry, flags, size)) \
  X("1.1", int, ibv_query_pkey, (struct ibv_context *context, uint8_t port, int index, uint16_t *key), (context, port, index, key)) \
  X("1.1", int, ibv_get_async_event, (struct ibv_context *context, struct ibv_async_event *event), (context, event)) \
  X("1.1", void, ibv_ack_async_event, (struct ibv_async_event *event), (event)) \
  X("1.1", const char *, ibv_event_type_str, (enum ibv_event_type type), (type)) \
  X("1.1", struct ibv_pd *, ibv_alloc_pd, (struct ibv_context *context), (context)) \
  X("1.1", int, ibv_dealloc_pd, (struct ibv_pd *pd), (pd)) \
  X("1.8", struct ibv_mr *, ibv_reg_mr_iova2, (struct ibv_pd *pd, void *address, size_t size, uint64_t iova, unsigned access), (pd, address, size, iova, access)) \
  X("1.12", struct ibv_mr *, ibv_reg_dmabuf_mr, (struct ibv_pd *pd, uint64_t offset, size_t size, uint64_t iova, int file, int access), (pd, offset, size, iova, file, access)) \
  X("1.1", struct ibv_ah *, ibv_create_ah, (struct ibv_pd *pd, struct ibv_ah_attr *attr), (pd, attr)) \
  X("1.1", int, ibv_destroy_ah, (struct ibv_ah *ah), (ah)) \
  X("1.6", struct ibv_qp_ex *, ibv_qp_to_qp_ex, (struct ibv_qp *qp), (qp)) \
  X("1.1", int, ibv_dereg_mr, (struct ibv_mr *mr), (mr)) \
  X("1.0", struct ibv_comp_channel *, ibv_create_comp_channel, (struct ibv_context *context), (context)) \
  X("1.0", int, ibv_destroy_comp_channel, (struct ibv_comp_channel *channel), (channel)) \
  X("1.1", struct ibv_cq *, ibv_create_cq, (struct ibv_context *context, int size, void *user, struct ibv_comp_channel *channel, int vector), (context, size, user, channel, vector)) \
  X("1.1", int, ibv_destroy_cq, (struct ibv_cq *cq), (cq)) \
  X("1.1", int, ibv_get_cq_event, (struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user), (channel, cq, user)) \
  X("1.1", void, ibv_ack_cq_events, (struct ibv_cq *cq, unsigned count), (cq, count)) \
  X("1.1", struct ibv_qp *, ibv_create_qp, (struct ibv_pd *pd, struct ibv_qp_init_attr *attr), (pd, attr)) \
  X("1.1", int, ibv_modify_qp, (struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask), (qp, attr, mask)) \
  X("1.1", int, ibv_destroy_qp, (struct ibv_qp *qp), (qp)) \
  X("1.1", const char *, ibv_wc_status_str, (enum ibv_wc_status status), (status)) \
  X("1.1", int, ibv_fork_init, (void), ()) \
  X("1.13", enum ibv_fork_status, ibv_is_fork_initialized, (void), ())

// And from libefa.
#define EFA_FUNCTIONS(X) \
  X("1.1", int, efadv_query_device, (struct ibv_context *context, struct efadv_device_attr *attr, uint32_t size), (context, attr, size)) \
  X("1.1", struct ibv_qp *, efadv_create_qp_ex, (struct ibv_context *context, struct ibv_qp_init_attr_ex *attr, struct efadv_qp_init_attr *efa, uint32_t size), (context, attr, efa, size))
