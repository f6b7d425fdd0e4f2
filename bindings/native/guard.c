// Guards keep a torch storage's memory where it is. _local/guard.py says what users see.
//
// Taking and ending a guard are here because they have to be single steps: no lock is held
// across a fork, and neither Ctrl-C nor another thread can come between.
#include "native.h"

#include <dlfcn.h>

// ---- An allocator for torch's C++
//
// A guarded storage trades places with a stand-in, which points at the same bytes but has this
// allocator. To grow the storage, torch then has to ask here first. These are the layouts of
// c10::DataPtr and c10::Allocator, and `use_storages` tries them out.

typedef struct {
  void *data, *no_owner[2];
  int8_t device_type, device_index;
} DataPtr;

typedef struct Watcher Watcher;

typedef struct Allocator {
  void **methods;
  Watcher *watcher;            // NULL while it is spare
  void *lent;                  // what the next allocation gets, while a stand-in is being made
  struct Allocator *next_spare; // none is ever freed, since a storage can pass its allocator on
} Allocator;

enum { TYPE_INFO = 2, ALLOCATE = 2, METHODS = 16 }; // places in and before a table of virtual methods

static struct {
  void *methods[TYPE_INFO + METHODS]; // those of torch's default allocator, but for allocate
  Allocator *(*cpu_allocator)(void), *spare;
  void (*throw_error)(const char *function, const char *file, uint32_t line, const char *message);
} c10;

static struct { PyObject *watcher_type, *storage_type, *refuse, *refusal; } python;

struct Watcher {
  PyObject_HEAD
  PyObject *storage; // NULL while there is no guard
  PyObject *real;    // owns the memory while the storage only points at it
  PyObject *backing;
  Allocator *allocator;
  struct Guard *guards;
};

// may_move asks the watcher, which can end guards or mend a tensor's shape.
static bool may_move(Allocator *self) {
  PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *watcher = Py_XNewRef((PyObject *)self->watcher);
  PyObject *answer = watcher ? PyObject_CallMethodObjArgs(watcher, names.make_way, NULL) : Py_NewRef(Py_True);
  if (!answer) PyErr_WriteUnraisable(watcher);
  Py_XDECREF(watcher), Py_XDECREF(answer);
  PyGILState_Release(gil);
  return answer == Py_True;
}

static const char *refusal;

static DataPtr allocate(Allocator *self, size_t size) {
  if (self->lent) return (DataPtr){self->lent, {NULL, NULL}, 0, -1};
  if (size && !may_move(self)) c10.throw_error(__func__, __FILE__, __LINE__, refusal);
  Allocator *usual = c10.cpu_allocator();
  return ((DataPtr(*)(Allocator *, size_t))usual->methods[ALLOCATE])(usual, size);
}

static void give_back(Allocator *allocator) {
  allocator->watcher = NULL, allocator->next_spare = c10.spare, c10.spare = allocator;
}

static int64_t number_of(PyObject *object, PyObject *method) {
  PyObject *answer = PyObject_CallMethodObjArgs(object, method, NULL);
  int64_t number = answer ? PyLong_AsLongLong(answer) : -1;
  Py_XDECREF(answer);
  return number;
}

// stand_in returns a storage over those bytes whose allocator is ours, or NULL.
static PyObject *stand_in(void *data, int64_t size, Allocator **made) {
  Allocator *allocator = c10.spare ? c10.spare : calloc(1, sizeof *allocator);
  if (!allocator) return PyErr_NoMemory();
  c10.spare = allocator->next_spare;
  *allocator = (Allocator){c10.methods + TYPE_INFO, .lent = data};
  PyTypeObject *type = (PyTypeObject *)python.storage_type;
  PyObject *args = Py_BuildValue("(L)", size), *keywords = Py_BuildValue("{On}", names.allocator, allocator);
  PyObject *storage = args && keywords ? ((newfunc)PyType_GetSlot(type, Py_tp_new))(type, args, keywords) : NULL;
  Py_XDECREF(args), Py_XDECREF(keywords);
  allocator->lent = NULL, *made = allocator;
  if (storage && number_of(storage, names.data_ptr) != (int64_t)data) Py_CLEAR(storage);
  if (!storage) give_back(allocator);
  return storage;
}

PyObject *use_storages(PyObject *module, PyObject *args) {
  PyObject *watcher_type, *storage_type, *refuse, *message;
  if (!PyArg_ParseTuple(args, "OOOS", &watcher_type, &storage_type, &refuse, &message)) return NULL;
  python.watcher_type = Py_NewRef(watcher_type), python.refuse = Py_NewRef(refuse), python.refusal = Py_NewRef(message);
  refusal = PyBytes_AsString(message);
  void *library = dlopen("libc10.so", RTLD_NOW | RTLD_NOLOAD);
  if (!library || !PyObject_HasAttrString(storage_type, "_swap_data_ptr_")) Py_RETURN_FALSE;
  Allocator *(*default_allocator)(void) = dlsym(library, "_ZN3c1022GetDefaultCPUAllocatorEv");
  c10.cpu_allocator = dlsym(library, "_ZN3c1015GetCPUAllocatorEv");
  c10.throw_error = dlsym(library, "_ZN3c106detail14torchCheckFailEPKcS2_jS2_");
  if (!default_allocator || !c10.cpu_allocator || !c10.throw_error) Py_RETURN_FALSE;
  memcpy(c10.methods, default_allocator()->methods - TYPE_INFO, sizeof c10.methods);
  c10.methods[TYPE_INFO + ALLOCATE] = allocate;
  python.storage_type = Py_NewRef(storage_type);
  Allocator *allocator;
  PyObject *trial = stand_in(&c10, 1, &allocator);
  if (!trial) {
    Py_CLEAR(python.storage_type);
    PyErr_Clear();
    Py_RETURN_FALSE;
  }
  Py_DECREF(trial), give_back(allocator);
  Py_RETURN_TRUE;
}

// ---- Watcher: one for each storage, which lives in its __dict__ as its resize_

static int set_attribute(PyObject *attributes, PyObject *name, PyObject *value) {
  return value ? PyDict_SetItem(attributes, name, value) : PyDict_Contains(attributes, name) && PyDict_DelItem(attributes, name);
}

static bool swap(PyObject *storage, PyObject *other) {
  PyObject *done = PyObject_CallMethodObjArgs(storage, names._swap_data_ptr_, other, NULL);
  Py_XDECREF(done);
  return done;
}

static void start_watching(Watcher *self, PyObject *storage, PyObject *attributes, bool may_swap) {
  self->storage = Py_NewRef(storage);
  if (number_of(storage, names.is_shared)) return; // as one on a GPU says it is
  if (set_attribute(attributes, names._share_fd_cpu_, python.refuse) || set_attribute(attributes, names._share_filename_cpu_, python.refuse)) return;
  if (!may_swap || !python.storage_type || number_of(storage, names.resizable) != 1) return;
  int64_t data = number_of(storage, names.data_ptr), size = number_of(storage, names.nbytes);
  if (data <= 0 || size <= 0 || !(self->real = stand_in((void *)data, size, &self->allocator))) return;
  self->allocator->watcher = self;
  if (!swap(storage, self->real)) {
    Py_CLEAR(self->real);
    give_back(self->allocator);
  }
}

static void stop_watching(Watcher *self) {
  PyObject *storage = self->storage, *real = self->real, *attributes = PyObject_GenericGetDict(storage, NULL);
  self->storage = self->real = NULL;
  if (real) {
    if (number_of(real, names.data_ptr) == number_of(storage, names.data_ptr)) swap(storage, real);
    give_back(self->allocator);
  }
  if (attributes && !PyErr_Occurred()) {
    set_attribute(attributes, names._share_fd_cpu_, NULL), set_attribute(attributes, names._share_filename_cpu_, NULL);
    if (!self->backing || self->backing == Py_None) set_attribute(attributes, names.resize_, NULL);
  }
  Py_XDECREF(attributes), Py_XDECREF(real), Py_DECREF(storage);
}

// ---- Guard

typedef struct Guard {
  PyObject_HEAD
  PyObject *holding; // the storage's watcher, or the storage if another library has replaced its resize_
  struct Guard *previous, *next;
  // The tensor that it is for: its first byte, and how many it has if it is flat, or else its layout.
  long long address, size;
  PyObject *layout;
} Guard;

static bool is_watcher(PyObject *object) { return (PyObject *)Py_TYPE(object) == python.watcher_type; }

static PyObject *guard_new(PyTypeObject *type, PyObject *args, PyObject *unused) {
  PyObject *storage, *layout = NULL;
  long long address = 0, size = 0;
  int may_swap;
  if (!PyArg_ParseTuple(args, "Op|LLO", &storage, &may_swap, &address, &size, &layout)) return NULL;
  int collecting = PyGC_Disable(); // a finalizer could let another thread in
  PyObject *attributes = PyObject_GenericGetDict(storage, NULL);
  Guard *self = attributes ? (Guard *)PyType_GenericAlloc(type, 0) : NULL;
  if (self) {
    self->address = address, self->size = size, self->layout = Py_XNewRef(layout);
    PyObject *found = Py_XNewRef(PyDict_GetItem(attributes, names.resize_));
    if (!found && (found = PyType_GenericAlloc((PyTypeObject *)python.watcher_type, 0))) set_attribute(attributes, names.resize_, found);
    self->holding = Py_NewRef(found && is_watcher(found) ? found : storage);
    Py_XDECREF(found);
  }
  if (self && is_watcher(self->holding)) {
    Watcher *watcher = (Watcher *)self->holding;
    if ((self->next = watcher->guards)) self->next->previous = self;
    watcher->guards = self;
    if (!self->next) start_watching(watcher, storage, attributes, may_swap);
  }
  Py_XDECREF(attributes);
  if (PyErr_Occurred()) Py_CLEAR(self);
  if (collecting) PyGC_Enable();
  return (PyObject *)self;
}

static int guard_clear(Guard *self) {
  if (self->holding && is_watcher(self->holding)) {
    Watcher *watcher = (Watcher *)self->holding;
    if (self->next) self->next->previous = self->previous;
    *(self->previous ? &self->previous->next : &watcher->guards) = self->next;
    if (!watcher->guards) {
      PyObject *type, *error, *traceback;
      PyErr_Fetch(&type, &error, &traceback);
      int collecting = PyGC_Disable();
      PyObject *storage = Py_NewRef(watcher->storage); // which may be freed only after this step
      stop_watching(watcher);
      if (collecting) PyGC_Enable();
      if (PyErr_Occurred()) PyErr_WriteUnraisable(NULL);
      Py_DECREF(storage);
      PyErr_Restore(type, error, traceback);
    }
  }
  Py_CLEAR(self->holding);
  Py_CLEAR(self->layout);
  return 0;
}

PyType_Spec guard_spec = {
    "monarch_rdma._hot.Guard", sizeof(Guard), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, guard_new}, {Py_tp_dealloc, free_object}, {Py_tp_clear, guard_clear}, {0}}};

static PyObject *watcher_tensors(Watcher *self, PyObject *unused) {
  int collecting = PyGC_Disable();
  PyObject *all = PyList_New(0);
  for (Guard *g = self->guards; all && g; g = g->next) {
    PyObject *row = Py_BuildValue("LLO", g->address, g->size, g->layout ? g->layout : Py_None);
    if (!row || PyList_Append(all, row)) Py_CLEAR(all);
    Py_XDECREF(row);
  }
  if (collecting) PyGC_Enable();
  return all;
}

static void watcher_free(Watcher *self) {
  PyTypeObject *type = Py_TYPE((PyObject *)self);
  Py_CLEAR(self->backing);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF(type);
}

PyType_Spec watcher_spec = {
    "monarch_rdma._hot.Watcher", sizeof(Watcher), 0, Py_TPFLAGS_BASETYPE,
    (PyType_Slot[]){
        {Py_tp_dealloc, watcher_free},
        {Py_tp_members, (PyMemberDef[]){
            {"guarded", T_OBJECT, offsetof(Watcher, storage), READONLY}, {"backing", T_OBJECT, offsetof(Watcher, backing)}, {0}}},
        {Py_tp_methods, (PyMethodDef[]){{"tensors", (PyCFunction)watcher_tensors, METH_NOARGS}, {0}}},
        {0}}};
