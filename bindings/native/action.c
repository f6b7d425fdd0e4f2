// The base type of RDMAAction: adding an operation, and keeping its Python objects.
#include "go.h"

// Operation is what Go cannot keep of one: its Python objects, and how to add it again
// once its memory has moved, or in a forked child.
typedef struct {
  PyObject *how, *handle, *written; // as in _batch.py
  Location at;
} Operation;

typedef struct {
  long long id; // of Go's action, or zero
  long forks;   // when that was made
  Operation *operations;
  Py_ssize_t count, room;
} Operations;

typedef struct {
  PyObject_HEAD
  Operations all;
} Action;

static bool is_in_go(Operations *all) { return all->id && go.linked && all->forks == go.forks; }

// make_room readies the action for one more operation. It fails for one that a fork has left behind.
static bool make_room(Operations *all) {
  if (!all->count && go.linked && !is_in_go(all)) all->id = go.NewAction(), all->forks = go.forks;
  if (all->count == all->room) {
    Operation *grown = PyMem_Realloc(all->operations, (2 * all->room + 1) * sizeof(Operation));
    if (!grown) return PyErr_NoMemory();
    all->operations = grown, all->room = 2 * all->room + 1;
  }
  return is_in_go(all);
}

static PyObject *record(Action *self, PyObject *how, PyObject *handle, PyObject *written, Location at) {
  self->all.operations[self->all.count++] = (Operation){Py_NewRef(how), Py_NewRef(handle), Py_NewRef(written), at};
  return Py_NewRef((PyObject *)self);
}

static PyObject *add_flat(Action *self, bool read, PyObject *const *args, Py_ssize_t count, PyObject *keys) {
  char *handle;
  Py_ssize_t size;
  Tensor t;
  if (count != 2 || keys || known.naming_allocations) goto slowly;
  PyObject *local = args[!read], *remote = args[read];
  if (!PyType_IsSubtype(Py_TYPE(remote), (PyTypeObject *)known.buffer)) goto slowly;
  // Among thousands of operations, most of the time goes in cache misses. These overlap those of the tensor.
  for (int line = 0; line < 3; line++) __builtin_prefetch((char *)((Buffer *)remote)->handle + 64 * line);
  if (!describe_flat(local, &t) || !keep_storage(local, &t.at)) goto slowly;
  Location at = t.at;
  if (handle_of(remote, &handle, &size) && make_room(&self->all)) {
    (read ? go.AddRead : go.AddWrite)(self->all.id, (int64_t)handle, size, at.address, at.size, 0);
    if (!PyErr_Occurred()) return record(self, read ? Py_True : Py_False, ((Buffer *)remote)->handle, read ? local : Py_None, at);
    explain();
  }
  Py_DECREF(at.keeper);
slowly:
  return in_python(self, read ? names._read_remote : names._write_remote, args, count, keys);
}

static PyObject *action_read_remote(Action *self, PyObject *const *args, Py_ssize_t count, PyObject *keys) {
  return add_flat(self, true, args, count, keys);
}

static PyObject *action_write_remote(Action *self, PyObject *const *args, Py_ssize_t count, PyObject *keys) {
  return add_flat(self, false, args, count, keys);
}

// Go's taking an operation and its recording are one step, which Ctrl-C cannot come between.
static PyObject *action_add(Action *self, PyObject *args) {
  PyObject *how, *handle, *written, *function, *arguments;
  Location at;
  if (!PyArg_ParseTuple(args, "OSO(LLOL)OO!", &how, &handle, &written, &at.address, &at.size, &at.keeper, &at.base, &function,
                        &PyTuple_Type, &arguments)) {
    return NULL;
  }
  int collecting = PyGC_Disable(); // a finalizer could let another thread add
  PyObject *added = make_room(&self->all) ? PyObject_Call(function, arguments, NULL) : PyErr_Occurred() ? NULL : not_linked();
  if (collecting) PyGC_Enable();
  if (!added) return NULL;
  Py_DECREF(added), Py_INCREF(at.keeper);
  return record(self, how, handle, written, at);
}

static PyObject *action_id(Action *self, void *unused) {
  if (!self->all.count) make_room(&self->all);
  return PyErr_Occurred() ? NULL : PyLong_FromLongLong(is_in_go(&self->all) ? self->all.id : 0);
}

static PyObject *action_operations(Action *self, PyObject *unused) {
  PyObject *rows = PyList_New(0);
  for (Py_ssize_t i = 0; rows && i < self->all.count; i++) {
    Operation o = self->all.operations[i];
    PyObject *row = Py_BuildValue("OOOLLOL", o.how, o.handle, o.written, o.at.address, o.at.size, o.at.keeper, o.at.base);
    if (!row || PyList_Append(rows, row)) Py_CLEAR(rows);
    Py_XDECREF(row);
  }
  return rows;
}

static PyObject *action_swap(Action *self, PyObject *other) {
  if (!PyType_IsSubtype(Py_TYPE(other), (PyTypeObject *)known.action)) return PyErr_Format(PyExc_TypeError, "expected an action");
  Operations ours = self->all;
  self->all = ((Action *)other)->all, ((Action *)other)->all = ours;
  Py_RETURN_NONE;
}

static int action_traverse(Action *self, visitproc visit, void *arg) {
  Py_VISIT(Py_TYPE((PyObject *)self));
  for (Py_ssize_t i = 0; i < self->all.count; i++) {
    Py_VISIT(self->all.operations[i].written);
    Py_VISIT(self->all.operations[i].at.keeper);
  }
  return 0;
}

static int action_clear(Action *self) {
  Operations all = self->all;
  self->all = (Operations){0};
  if (is_in_go(&all)) go.Free(all.id);
  for (Operation *o = all.operations; o < all.operations + all.count; o++) {
    Py_DECREF(o->how), Py_DECREF(o->handle), Py_DECREF(o->written), Py_DECREF(o->at.keeper);
  }
  PyMem_Free(all.operations);
  return 0;
}

PyType_Spec action_spec = {
    "monarch_rdma._hot.Action", sizeof(Action), 0, Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    (PyType_Slot[]){
        {Py_tp_dealloc, free_object}, {Py_tp_traverse, action_traverse}, {Py_tp_clear, action_clear},
        {Py_tp_members, (PyMemberDef[]){{"_count", T_PYSSIZET, offsetof(Action, all.count), READONLY}, {0}}},
        {Py_tp_getset, (PyGetSetDef[]){{"_id", (getter)action_id}, {0}}},
        {Py_tp_methods, (PyMethodDef[]){
            FAST_METHOD("read_remote", action_read_remote,
                        "read_remote($self, dst, src, *, dim=0, dst_index=None, src_index=None)\n--\n\n"
                        "Adds a copy of an RDMABuffer to the start of `dst`, or of a TensorBuffer to a tensor of its shape.\n\n"
                        "For a TensorBuffer, index lists gather and scatter: `dst[dst_index] = src[src_index]` along `dim`."),
            FAST_METHOD("write_remote", action_write_remote,
                        "write_remote($self, dst, src, *, dim=0, dst_index=None, src_index=None)\n--\n\n"
                        "The reverse of `read_remote`."),
            {"_add", (PyCFunction)action_add, METH_VARARGS},
            {"_operations", (PyCFunction)action_operations, METH_NOARGS},
            {"_swap", (PyCFunction)action_swap, METH_O},
            {0}}},
        {0}}};
