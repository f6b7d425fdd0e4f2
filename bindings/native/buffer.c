// The base type of RDMABuffer: the usual case of a read or a write.
#include "go.h"

// has_usual_arguments reports whether a call has its local memory, and at most a timeout that is plainly good.
static bool has_usual_arguments(PyObject *const *args, Py_ssize_t count, PyObject *keys) {
  if (count != 1 || !keys) return count == 1;
  return PyTuple_Size(keys) == 1 && PyTuple_GetItem(keys, 0) == names.timeout &&
         (PyFloat_CheckExact(args[1]) || PyLong_CheckExact(args[1])) && (PyFloat_AsDouble(args[1]) > 0 || declined());
}

static PyObject *ended_future(long long size) {
  PyObject *future = PyType_GenericAlloc((PyTypeObject *)known.future, 0);
  if (future) ((Future *)future)->size = size;
  return future;
}

// start does as _transfer in _buffer.py. It returns NULL with no error set if Go has refused, and nothing has started.
static PyObject *start(bool read, char *handle, Py_ssize_t size, PyObject *tensor, Tensor *t, double timeout) {
  int collecting = PyGC_Disable(); // a finalizer could move the tensor
  Future *future = keep_storage(tensor, &t->at) ? (Future *)ended_future(0) : NULL;
  PyObject *key = future ? PyIter_Next(known.tickets) : NULL;
  long long ticket = key ? PyLong_AsLongLong(key) : 0, state = PENDING;
  if (key && !PyDict_SetItem(known.pending, key, (PyObject *)future)) {
    future->ticket = ticket, future->memory = Py_NewRef(t->at.keeper);
    state = go.Transfer(ticket, timeout, read, (int64_t)handle, size, t->at.address, t->at.size, 0, -1, 0);
    future->size = state >> STATE_BITS, state &= (1 << STATE_BITS) - 1;
  }
  if (PyErr_Occurred()) {
    declined();
    if (key && PyDict_DelItem(known.pending, key)) PyErr_Clear();
    Py_CLEAR(future);
  }
  if (collecting) PyGC_Enable();
  if (future && read) mark_written(t);
  if (future && publish(future, ticket, state) && future->ticket) {
    PyObject *guard = PyObject_CallFunction(known.guard, "OLL", t->at.keeper, t->at.address, t->at.size), *unused = guard;
    if (guard && future->ticket) unused = future->memory, future->memory = guard;
    Py_XDECREF(unused);
  }
  if (PyErr_Occurred()) Py_CLEAR(future);
  Py_XDECREF(key), Py_XDECREF(t->at.keeper);
  return (PyObject *)future;
}

// transfer returns NULL with no error set for a call that is not the usual one.
static PyObject *transfer(PyObject *buffer, bool read, PyObject *const *args, Py_ssize_t count, PyObject *keys) {
  char *handle;
  Py_ssize_t size;
  Tensor t = {0};
  if (!go.linked || !has_usual_arguments(args, count, keys) || PyDict_Contains(known.modules, names.telemetry)) return NULL;
  if (!describe_flat(args[0], &t)) return NULL;
  bool on_heap = is_on_heap(args[0], &t);
  if ((!on_heap && PyErr_Occurred()) || !handle_of(buffer, &handle, &size)) return NULL;
  // A small copy on this host is made at once. The GIL is held until its end, so the tensor needs no guard.
  long long tried = go.Try(read, on_heap, (int64_t)handle, size, t.at.address, t.at.size);
  if (tried) {
    if (read) mark_written(&t);
    return ended_future(tried - 1);
  }
  double timeout = keys ? PyFloat_AsDouble(args[1]) : 60;
  if (!go.listening || !known.guard || known.naming_allocations || timeout > 1e9) return NULL;
  return start(read, handle, size, args[0], &t, timeout);
}

static PyObject *buffer_read_into(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keys) {
  PyObject *future = transfer(self, true, args, count, keys);
  return future ? future : in_python(self, names._read_into, args, count, keys);
}

static PyObject *buffer_write_from(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keys) {
  PyObject *future = transfer(self, false, args, count, keys);
  return future ? future : in_python(self, names._write_from, args, count, keys);
}

static void buffer_free(Buffer *self) {
  PyTypeObject *type = Py_TYPE((PyObject *)self);
  Py_CLEAR(self->handle);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

PyType_Spec buffer_spec = {
    "monarch_rdma._hot.Buffer", sizeof(Buffer), 0, Py_TPFLAGS_BASETYPE,
    (PyType_Slot[]){
        {Py_tp_dealloc, buffer_free},
        {Py_tp_members, (PyMemberDef[]){{"_handle", T_OBJECT_EX, offsetof(Buffer, handle)}, {0}}},
        {Py_tp_methods, (PyMethodDef[]){
            FAST_METHOD("read_into", buffer_read_into,
                        "read_into($self, dst, *, timeout=60)\n--\n\n"
                        "Starts copying the buffer into the first `size()` bytes of `dst`."),
            FAST_METHOD("write_from", buffer_write_from,
                        "write_from($self, src, *, timeout=60)\n--\n\n"
                        "Starts copying `src` to the start of the buffer."),
            {0}}},
        {0}}};
