// The base type of Future: waiting for a ticket, and publishing a plain success.
#include "go.h"

// insist calls a method, and once more if that raises. An end that this thread has seen is reported
// to no other, so Ctrl-C must not keep it from being published.
static bool insist(Future *self, PyObject *method) {
  PyObject *result = PyObject_CallMethodObjArgs((PyObject *)self, method, NULL), *type, *error, *traceback;
  if (result) return Py_DECREF(result), true;
  PyErr_Fetch(&type, &error, &traceback);
  Py_XDECREF(PyObject_CallMethodObjArgs((PyObject *)self, method, NULL));
  PyErr_Restore(type, error, traceback);
  return false;
}

// publish does as _settle in _future.py, which it leaves all but a plain success to.
bool publish(Future *self, long long ticket, long long state) {
  if (state == PENDING) return true;
  if (state == ENDED || (self->then && self->then != Py_None)) return insist(self, names.done);
  Py_CLEAR(self->memory);
  self->ticket = 0;
  PyObject *key = PyLong_FromLongLong(ticket);
  if (!key || PyDict_DelItem(known.pending, key)) PyErr_Clear();
  Py_XDECREF(key);
  PyObject *callbacks = PyObject_GetAttr((PyObject *)self, names._callbacks);
  Py_XDECREF(callbacks);
  return callbacks == Py_None || (callbacks && insist(self, names._call_back));
}

static PyObject *future_get(Future *self, PyObject *const *args, Py_ssize_t count, PyObject *keys) {
  long long ticket = self->ticket;
  if (ticket && !count && !keys && go.linked && (PyObject *)Py_TYPE((PyObject *)self) == known.future) {
    if (!publish(self, ticket, wait_in_go(ticket, 0.05))) return NULL;
  }
  if (!self->ticket && !self->error && !count && !keys) return Py_NewRef(self->value ? self->value : Py_None);
  return in_python(self, names._get, args, count, keys);
}

static PyObject *future_end(Future *self, PyObject *const *args, Py_ssize_t count) {
  if (self->ticket && count == 2) {
    self->ticket = 0, self->value = Py_NewRef(args[0]);
    if (args[1] != Py_None) self->error = Py_NewRef(args[1]);
  }
  Py_RETURN_NONE;
}

static int future_traverse(Future *self, visitproc visit, void *arg) {
  Py_VISIT(Py_TYPE((PyObject *)self));
  Py_VISIT(self->value);
  Py_VISIT(self->error);
  Py_VISIT(self->memory);
  Py_VISIT(self->then);
  return 0;
}

static int future_clear(Future *self) {
  Py_CLEAR(self->value);
  Py_CLEAR(self->error);
  Py_CLEAR(self->memory);
  Py_CLEAR(self->then);
  return 0;
}

static void future_free(Future *self) {
  PyTypeObject *type = Py_TYPE((PyObject *)self);
  PyObject_GC_UnTrack(self);
  future_clear(self);
  PyObject_GC_Del(self);
  Py_DECREF(type);
}

PyType_Spec future_spec = {
    "monarch_rdma._hot.Future", sizeof(Future), 0, Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    (PyType_Slot[]){
        {Py_tp_dealloc, future_free}, {Py_tp_traverse, future_traverse}, {Py_tp_clear, future_clear},
        {Py_tp_members, (PyMemberDef[]){
            {"_ticket", T_LONGLONG, offsetof(Future, ticket)},
            {"_size", T_LONGLONG, offsetof(Future, size)},
            {"_value", T_OBJECT, offsetof(Future, value), READONLY},
            {"_error", T_OBJECT, offsetof(Future, error), READONLY},
            {"_memory", T_OBJECT, offsetof(Future, memory)},
            {"_then", T_OBJECT, offsetof(Future, then)},
            {0}}},
        {Py_tp_methods, (PyMethodDef[]){
            FAST_METHOD("get", future_get,
                        "get($self, timeout=None)\n--\n\n"
                        "Waits for the result. If `timeout` runs out, raises TimeoutError and the operation goes on."),
            {"_end", (PyCFunction)(void *)future_end, METH_FASTCALL},
            {0}}},
        {0}}};
