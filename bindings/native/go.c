// Calls into Go: through one table of gopy's exports, which a forked child fills again.
#include "go.h"

#include <dlfcn.h>
#include <time.h>

struct Go go;

void unlink_in_child(void) { go.linked = go.listening = false, go.forks++; }

PyObject *not_linked(void) { return PyErr_Format(PyExc_RuntimeError, "monarch_rdma's core is not loaded in this process"); }

PyObject *link_go(PyObject *module, PyObject *args) {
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
PyObject *explain(void) {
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

PyObject *bind_call(PyObject *module, PyObject *function) {
  static PyMethodDef definition = {"call", (PyCFunction)(void *)call, METH_FASTCALL, NULL};
  PyObject *self = Py_BuildValue("Ol", function, go.forks), *bound = self ? PyCFunction_New(&definition, self) : NULL;
  Py_XDECREF(self);
  return bound;
}

// ---- Waits

// The calls that wait let go of the GIL here, and not inside Go: at exit, Python ends a
// thread wherever that tries to take the GIL back.

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

// Beside a busy thread, the GIL takes 5 ms to get back. For half a second after that has been
// seen, a wait for a small transfer polls for a moment before it releases the GIL.
long long wait_in_go(long long ticket, double seconds) {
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

PyObject *wait_for_ticket(PyObject *module, PyObject *const *args, Py_ssize_t count) {
  if (!go.linked || count != 2) return not_linked();
  long long ticket = PyLong_AsLongLong(args[0]);
  double seconds = PyFloat_AsDouble(args[1]);
  if (PyErr_Occurred()) return NULL;
  return PyLong_FromLongLong(seconds > 0 ? wait_in_go(ticket, seconds) : go.Wait(ticket, 0));
}

PyObject *poll_briefly(PyObject *module, PyObject *ticket) {
  return go.linked ? PyLong_FromLongLong(go.Glance(PyLong_AsLongLong(ticket))) : not_linked();
}

PyObject *note_listening(PyObject *module, PyObject *unused) {
  go.listening = true;
  Py_RETURN_NONE;
}

PyObject *wait_for_events(PyObject *module, PyObject *unused) {
  if (!go.linked) return not_linked();
  PyThreadState *thread = PyEval_SaveThread();
  go.WaitForEvents();
  PyEval_RestoreThread(thread);
  Py_RETURN_NONE;
}

// No bytecode runs between taking an id and forgetting it, so that once any thread has
// returned from here, the memory of every buffer released so far has been let go of.
PyObject *forget_released(PyObject *module, PyObject *exposed) {
  for (long long id; go.linked && (id = go.NextReleased());) {
    PyObject *key = PyLong_FromLongLong(id);
    if (!key) return NULL;
    if (PyDict_DelItem(exposed, key)) PyErr_Clear();
    Py_DECREF(key);
  }
  Py_RETURN_NONE;
}
