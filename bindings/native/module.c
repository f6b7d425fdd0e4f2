// monarch_rdma._hot: the calls that are too frequent to write in Python.
//
// Each takes the usual case, and leaves anything else to a method of its Python subclass,
// which also words the errors. There is no Go in this module, so importing it starts no
// thread.
#include "native.h"

#include <pthread.h>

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

struct Names names;
struct Known known;

static PyObject *use_futures(PyObject *module, PyObject *args) {
  if (!PyArg_ParseTuple(args, "OOO!", &known.future, &known.tickets, &PyDict_Type, &known.pending)) return NULL;
  Py_INCREF(args); // which keeps all three for good
  Py_RETURN_NONE;
}

static PyObject *use_guard(PyObject *module, PyObject *function) {
  known.guard = Py_NewRef(function);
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
PyObject *in_python(void *self, PyObject *method, PyObject *const *args, Py_ssize_t count, PyObject *keys) {
  if (PyErr_Occurred()) return NULL;
  PyObject *bound = PyObject_GetAttr(self, method), *result = NULL;
  PyObject *positional = bound ? PyTuple_New(count) : NULL, *keywords = positional && keys ? PyDict_New() : NULL;
  for (Py_ssize_t i = 0; positional && i < count; i++) PyTuple_SetItem(positional, i, Py_NewRef(args[i]));
  for (Py_ssize_t i = 0; keywords && i < PyTuple_Size(keys); i++) PyDict_SetItem(keywords, PyTuple_GetItem(keys, i), args[count + i]);
  if (!PyErr_Occurred()) result = PyObject_Call(bound, positional, keywords);
  Py_XDECREF(bound), Py_XDECREF(positional), Py_XDECREF(keywords);
  return result;
}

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
      {"bind", bind_call, METH_O},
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
