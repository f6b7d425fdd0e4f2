// Block is a context manager that Ctrl-C cannot leave half done.
//
// A signal's handler can raise as a Python __exit__ begins, before any `try` of its own.
// So a subclass has `_enter` and `_exit`, and `_abandon`, which is native and can be called
// twice. That runs after an `_enter` that raises, and after every `_exit`.
#include "native.h"

static PyObject *abandon_after(PyObject *self, PyObject *result) {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyObject *done = PyObject_CallMethodObjArgs(self, names._abandon, NULL);
  Py_XDECREF(done);
  PyErr_Restore(type, error, traceback); // its own failure, as in a forked child, leaves nothing to end
  return result;
}

static PyObject *block_enter(PyObject *self, PyObject *unused) {
  PyObject *result = PyObject_CallMethodObjArgs(self, names._enter, NULL);
  return result ? result : abandon_after(self, NULL);
}

static PyObject *block_exit(PyObject *self, PyObject *args) {
  PyObject *type, *error, *traceback;
  if (!PyArg_ParseTuple(args, "OOO", &type, &error, &traceback)) return NULL;
  return abandon_after(self, type == Py_None ? PyObject_CallMethodObjArgs(self, names._exit, NULL) : Py_NewRef(Py_None));
}

PyType_Spec block_spec = {
    "monarch_rdma._hot.Block", sizeof(PyObject), 0, Py_TPFLAGS_BASETYPE,
    (PyType_Slot[]){
        {Py_tp_methods, (PyMethodDef[]){{"__enter__", block_enter, METH_NOARGS}, {"__exit__", block_exit, METH_VARARGS}, {0}}},
        {0}}};
