// monarch_rdma._hot: the calls that are too frequent to write in Python.
//
// Each takes the usual case, and leaves anything else to a method of its Python subclass,
// which also words the errors. There is no Go in this module, so importing it starts no
// thread. It calls gopy's exports through one table, which a forked child fills again.
#include "native.h"

#include <dlfcn.h>
#include <pthread.h>
#include <time.h>

#include "core_go.h" // gopy's declarations

// ---- The table of Go's functions

#define GO_FUNCTIONS(X) \
  X(Try) X(Transfer) X(NewAction) X(Free) X(AddRead) X(AddWrite) X(Wait) X(Glance) X(WaitForEvents) X(NextReleased)

static struct {
#define DECLARE(name) __typeof__(bindings_##name) *name;
  GO_FUNCTIONS(DECLARE)
  bool linked, listening; // the latter once a thread drains its events
  long forks;
  PyObject *binding; // of the package that has linked, with its encode, scan and explain
} go;

static void unlink_in_child(void) { go.linked = go.listening = false, go.forks++; }

static PyObject *not_linked(void) { return PyErr_Format(PyExc_RuntimeError, "monarch_rdma's core is not loaded in this process"); }

struct Names names;

static PyObject *link_go(PyObject *module, PyObject *args) {
  const char *path;
  PyObject *binding;
  if (!PyArg_ParseTuple(args, "yO", &path, &binding)) return NULL;
  if (go.binding && go.binding != binding) {
    return PyErr_Format(PyExc_ImportError, "it is in use by an earlier import of monarch_rdma, which cannot be imported twice");
  }
  void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
#define FIND(name) \
  if (!library || !(go.name = dlsym(library, "bindings_" #name))) return PyErr_Format(PyExc_ImportError, "%s has no " #name, path);
  GO_FUNCTIONS(FIND)
  go.binding = Py_NewRef(binding), go.linked = true;
  Py_RETURN_NONE;
}

// ---- Control calls: the one convention that bindings/doc.go describes

// explain replaces the RuntimeError that gopy has raised with the exception that it reports.
static PyObject *explain(void) {
  if (!PyErr_ExceptionMatches(PyExc_RuntimeError)) return NULL;
  PyObject *type, *report, *traceback;
  PyErr_Fetch(&type, &report, &traceback);
  PyObject *error = PyObject_CallMethodObjArgs(go.binding, names.explain, report, NULL);
  if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
  Py_XDECREF(error), Py_XDECREF(type), Py_XDECREF(report), Py_XDECREF(traceback);
  return NULL;
}

// call's self is gopy's function, and the number of forks at which that was loaded.
static PyObject *call(PyObject *self, PyObject *const *args, Py_ssize_t count) {
  Py_ssize_t total = count, at = 0;
  for (Py_ssize_t i = 0; i < count; i++) total += PyBytes_Check(args[i]);
  PyObject *passed = PyTuple_New(total), *result = NULL;
  for (Py_ssize_t i = 0; passed && i < count && !PyErr_Occurred(); i++) {
    PyObject *arg = args[i];
    if (PyBytes_Check(arg)) {
      PyTuple_SetItem(passed, at++, PyLong_FromVoidPtr(PyBytes_AsString(arg)));
      PyTuple_SetItem(passed, at++, PyLong_FromSsize_t(PyBytes_Size(arg)));
    } else if (PyList_Check(arg) || PyDict_Check(arg)) {
      PyTuple_SetItem(passed, at++, PyObject_CallMethodObjArgs(go.binding, names.encode, arg, NULL));
    } else {
      PyTuple_SetItem(passed, at++, Py_NewRef(arg));
    }
  }
  if (PyErr_Occurred()) {
  } else if (PyLong_AsLong(PyTuple_GetItem(self, 1)) != go.forks) {
    not_linked(); // a Go that did not survive the fork would never answer
  } else if (!(result = PyObject_Call(PyTuple_GetItem(self, 0), passed, NULL))) {
    explain();
  } else if (PyUnicode_Check(result)) {
    PyObject *text = result, *decoded = PyObject_CallMethodObjArgs(go.binding, names.scan, text, Py_False, NULL);
    result = decoded ? PySequence_GetItem(decoded, 0) : NULL;
    Py_DECREF(text), Py_XDECREF(decoded);
  }
  Py_XDECREF(passed);
  return result;
}

static PyObject *bind(PyObject *module, PyObject *function) {
  static PyMethodDef definition = {"call", (PyCFunction)(void *)call, METH_FASTCALL, NULL};
  PyObject *self = Py_BuildValue("Ol", function, go.forks), *bound = self ? PyCFunction_New(&definition, self) : NULL;
  Py_XDECREF(self);
  return bound;
}

// The calls that wait let go of the GIL here, and not inside Go: at exit, Python ends a
// thread wherever that tries to take the GIL back.

enum { SUCCEEDED, PENDING, ENDED }; // the states of a ticket: see bindings/tickets.go
enum { STATE_BITS = 2 };            // above which the call that starts an operation gives its size

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

// Beside a busy thread, the GIL takes 5 ms to get back. For half a second after that has been
// seen, a wait for a small transfer polls for a moment before it releases the GIL.
static long long wait_in_go(long long ticket, double seconds) {
  static double crowded_until;
  long long state = now() < crowded_until ? go.Glance(ticket) : PENDING;
  if (state != PENDING) return state;
  PyThreadState *thread = PyEval_SaveThread();
  state = go.Wait(ticket, seconds);
  double woke = now();
  PyEval_RestoreThread(thread);
  if (now() - woke > 0.002) crowded_until = now() + 0.5;
  return state;
}

static PyObject *wait_for_ticket(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (!go.linked || count != 2) return not_linked();
  long long ticket = PyLong_AsLongLong(args[0]);
  double seconds = PyFloat_AsDouble(args[1]);
  if (PyErr_Occurred()) return NULL;
  return PyLong_FromLongLong(seconds > 0 ? wait_in_go(ticket, seconds) : go.Wait(ticket, 0));
}

static PyObject *poll_briefly(PyObject *module, PyObject *ticket) {
  return go.linked ? PyLong_FromLongLong(go.Glance(PyLong_AsLongLong(ticket))) : not_linked();
}

static PyObject *wait_for_events(PyObject *module, PyObject *unused) {
  if (!go.linked) return not_linked();
  PyThreadState *thread = PyEval_SaveThread();
  go.WaitForEvents();
  PyEval_RestoreThread(thread);
  Py_RETURN_NONE;
}

// No bytecode runs between taking an id and forgetting it, so that once any thread has
// returned from here, the memory of every buffer released so far has been let go of.
static PyObject *forget_released(PyObject *module, PyObject *exposed) {
  for (long long id; go.linked && (id = go.NextReleased());) {
    PyObject *key = PyLong_FromLongLong(id);
    if (!key) return NULL;
    if (PyDict_DelItem(exposed, key)) PyErr_Clear();
    Py_DECREF(key);
  }
  Py_RETURN_NONE;
}

// ---- Locations

static PyObject *locate(PyObject *object, bool (*describes)(PyObject *, Tensor *)) {
  Tensor t;
  if (!describes(object, &t) || !keep_storage(object, &t.at)) return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
  return Py_BuildValue("LLNL", t.at.address, t.at.size, t.at.keeper, t.at.base);
}

static PyObject *locate_flat(PyObject *module, PyObject *object) { return locate(object, describe_flat); }
static PyObject *locate_strided(PyObject *module, PyObject *object) { return locate(object, describe_on_cpu); }

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
static PyObject *address_of(PyObject *module, PyObject *view) {
  // Part of the stable ABI, though newer headers leave it out. Py_buffer joined that only in 3.11.
  extern int PyObject_AsReadBuffer(PyObject *, const void **, Py_ssize_t *);
  const void *address;
  Py_ssize_t size;
  return PyObject_AsReadBuffer(view, &address, &size) ? NULL : PyLong_FromVoidPtr(size ? (void *)address : NULL);
}

// ---- What the types have in common

static struct { PyObject *buffer, *action, *future, *modules, *tickets, *pending, *guard; bool naming_allocations; } known;

static PyObject *use_futures(PyObject *module, PyObject *args) {
  if (!PyArg_ParseTuple(args, "OOO!", &known.future, &known.tickets, &PyDict_Type, &known.pending)) return NULL;
  Py_INCREF(args); // which keeps all three for good
  Py_RETURN_NONE;
}

static PyObject *use_guard(PyObject *module, PyObject *function) {
  known.guard = Py_NewRef(function);
  Py_RETURN_NONE;
}

static PyObject *note_listening(PyObject *module, PyObject *unused) {
  go.listening = true;
  Py_RETURN_NONE;
}

static PyObject *name_allocations(PyObject *module, PyObject *wanted) {
  known.naming_allocations = wanted == Py_True;
  Py_RETURN_NONE;
}

void free_object(PyObject *self) {
  PyTypeObject *type = Py_TYPE(self);
  if (PyType_IS_GC(type)) PyObject_GC_UnTrack(self);
  ((inquiry)PyType_GetSlot(type, Py_tp_clear))(self);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

// in_python passes a call on to a method of the subclass.
static PyObject *in_python(void *self, PyObject *method, PyObject *const *args, Py_ssize_t count, PyObject *keys) {
  if (PyErr_Occurred()) return NULL;
  PyObject *bound = PyObject_GetAttr(self, method), *result = NULL;
  PyObject *positional = bound ? PyTuple_New(count) : NULL, *keywords = positional && keys ? PyDict_New() : NULL;
  for (Py_ssize_t i = 0; positional && i < count; i++) PyTuple_SetItem(positional, i, Py_NewRef(args[i]));
  for (Py_ssize_t i = 0; keywords && i < PyTuple_Size(keys); i++) PyDict_SetItem(keywords, PyTuple_GetItem(keys, i), args[count + i]);
  if (!PyErr_Occurred()) result = PyObject_Call(bound, positional, keywords);
  Py_XDECREF(bound), Py_XDECREF(positional), Py_XDECREF(keywords);
  return result;
}

#define FAST_METHOD(name, function, doc) {name, (PyCFunction)(void *)function, METH_FASTCALL | METH_KEYWORDS, doc}

// ---- Future

typedef struct {
  PyObject_HEAD
  long long ticket; // zero once it has ended
  long long size;
  PyObject *value, *error, *memory, *then;
} Future;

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
static bool publish(Future *self, long long ticket, long long state) {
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

static PyType_Spec future_spec = {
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

// ---- Buffer

typedef struct {
  PyObject_HEAD
  PyObject *handle;
} Buffer;

static bool handle_of(PyObject *buffer, char **bytes, Py_ssize_t *size) {
  PyObject *handle = ((Buffer *)buffer)->handle;
  return handle && PyBytes_Check(handle) && !PyBytes_AsStringAndSize(handle, bytes, size);
}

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

static PyType_Spec buffer_spec = {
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

// ---- Action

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

static PyType_Spec action_spec = {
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

// ---- The module

static PyObject *add_type(PyObject *module, PyType_Spec *spec) {
  PyObject *type = PyErr_Occurred() ? NULL : PyType_FromSpec(spec);
  if (type) PyModule_AddType(module, (PyTypeObject *)type);
  return type; // which is never freed
}

static int fill_module(PyObject *module) {
  // Tickets, events and this module's statics are the process's, and a second interpreter would take the first one's.
  if (PyInterpreterState_GetID(PyInterpreterState_Get()) != 0) {
    return PyErr_Format(PyExc_ImportError, "it works only in the main interpreter, and this is a subinterpreter"), -1;
  }
  static PyObject *first;
  if (first) return PyDict_Merge(PyModule_GetDict(module), PyModule_GetDict(first), false);
#define INTERN(name) names.name = PyUnicode_InternFromString(#name);
  NAMES(INTERN)
  names.telemetry = PyUnicode_InternFromString("opentelemetry.sdk");
  known.modules = Py_NewRef(PyImport_GetModuleDict());
  known.buffer = add_type(module, &buffer_spec), known.action = add_type(module, &action_spec);
  known.future = add_type(module, &future_spec);
  add_type(module, &watcher_spec), add_type(module, &guard_spec), add_type(module, &block_spec);
  if (PyErr_Occurred()) return -1;
  first = Py_NewRef(module);
  return pthread_atfork(NULL, NULL, unlink_in_child) ? (PyErr_NoMemory(), -1) : 0;
}

PyMODINIT_FUNC PyInit__hot(void) {
  static PyMethodDef functions[] = {
      {"link", link_go, METH_VARARGS},
      {"bind", bind, METH_O},
      {"wait_for_ticket", (PyCFunction)(void *)wait_for_ticket, METH_FASTCALL},
      {"poll_briefly", poll_briefly, METH_O},
      {"wait_for_events", wait_for_events, METH_NOARGS},
      {"forget_released", forget_released, METH_O},
      {"use_torch", use_torch, METH_VARARGS},
      {"use_numpy", use_numpy, METH_O},
      {"use_stand_ins", use_stand_ins, METH_O},
      {"use_storages", use_storages, METH_VARARGS},
      {"use_futures", use_futures, METH_VARARGS},
      {"use_guard", use_guard, METH_O},
      {"note_listening", note_listening, METH_NOARGS},
      {"name_allocations", name_allocations, METH_O},
      {"locate_flat", locate_flat, METH_O},
      {"locate_strided", locate_strided, METH_O},
      {"address_of", address_of, METH_O},
      {"survey", survey, METH_VARARGS},
      {0}};
  static PyModuleDef_Slot slots[] = {{Py_mod_exec, fill_module}, {0}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "monarch_rdma._hot", NULL, 0, functions, slots};
  return PyModuleDef_Init(&definition);
}
