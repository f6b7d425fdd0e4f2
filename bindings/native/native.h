// What the files of monarch_rdma._hot share. python/monarch_rdma/_hot.pyi documents the module.
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <string.h>
#include <structmember.h>

// The names of attributes, interned once.
#define NAMES(X) \
  X(_get) X(_read_into) X(_write_from) X(_read_remote) X(_write_remote) X(encode) X(scan) X(explain) X(timeout) \
  X(_enter) X(_exit) X(_abandon) X(__array_struct__) X(make_way) X(allocator) X(data_ptr) X(nbytes) X(is_shared) \
  X(resizable) X(resize_) X(_swap_data_ptr_) X(_share_fd_cpu_) X(_share_filename_cpu_) X(done) X(_callbacks) X(_call_back)
#define DECLARE_NAME(name) PyObject *name;
extern struct Names { NAMES(DECLARE_NAME) PyObject *telemetry; } names;

// From DLPack's dlpack.h, version 1.
typedef struct {
  char *data;
  int32_t device_type, device_id, dims;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides; // in elements
  uint64_t byte_offset;
} DLTensor;

// Location is as in _local/flat.py.
typedef struct {
  int64_t address, size, base;
  PyObject *keeper; // a reference of its own
} Location;

// Tensor is a torch tensor whose bytes are its values, and all lie within its storage.
typedef struct {
  DLTensor layout;
  Location at; // with no keeper
  void *impl;  // its c10::TensorImpl, so that a pointer to this field is one to an at::Tensor
} Tensor;

// torch.c
PyObject *use_torch(PyObject *module, PyObject *args);
bool is_tensor(PyObject *object);
bool is_tensor_subclass(PyObject *object);
bool describe(PyObject *tensor, Tensor *t);
bool describe_on_cpu(PyObject *object, Tensor *t);
bool describe_flat(PyObject *object, Tensor *t);
bool keep_storage(PyObject *tensor, Location *at);
bool is_on_heap(PyObject *tensor, Tensor *t);
void mark_written(Tensor *t);
bool declined(void);

// module.c
extern struct Known { PyObject *buffer, *action, *future, *modules, *tickets, *pending, *guard; bool naming_allocations; } known;
void free_object(PyObject *self);
PyObject *in_python(void *self, PyObject *method, PyObject *const *args, Py_ssize_t count, PyObject *keys);
#define FAST_METHOD(name, function, doc) {name, (PyCFunction)(void *)function, METH_FASTCALL | METH_KEYWORDS, doc}

// go.c
void unlink_in_child(void);
PyObject *link_go(PyObject *module, PyObject *args);
PyObject *bind_call(PyObject *module, PyObject *function);
PyObject *wait_for_ticket(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *poll_briefly(PyObject *module, PyObject *ticket);
PyObject *note_listening(PyObject *module, PyObject *unused);
PyObject *wait_for_events(PyObject *module, PyObject *unused);
PyObject *forget_released(PyObject *module, PyObject *exposed);

// future.c
typedef struct {
  PyObject_HEAD
  long long ticket; // zero once it has ended
  long long size;
  PyObject *value, *error, *memory, *then;
} Future;

extern PyType_Spec future_spec;
bool publish(Future *self, long long ticket, long long state);

// buffer.c
typedef struct {
  PyObject_HEAD
  PyObject *handle;
} Buffer;

static inline bool handle_of(PyObject *buffer, char **bytes, Py_ssize_t *size) {
  PyObject *handle = ((Buffer *)buffer)->handle;
  return handle && PyBytes_Check(handle) && !PyBytes_AsStringAndSize(handle, bytes, size);
}

extern PyType_Spec buffer_spec;

// action.c
extern PyType_Spec action_spec;

// survey.c
PyObject *use_numpy(PyObject *module, PyObject *type);
PyObject *use_stand_ins(PyObject *module, PyObject *function);
PyObject *survey(PyObject *module, PyObject *args);

// guard.c
extern PyType_Spec watcher_spec, guard_spec;
PyObject *use_storages(PyObject *module, PyObject *args);

// block.c
extern PyType_Spec block_spec;
