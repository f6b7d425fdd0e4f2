// Faster forms of the two functions that pybindgen's wrappers spend their time
// in. CPython's interpret a format with many options; ours have a letter for each
// argument, and are always called by position.
#pragma once
#include <Python.h>
#include <stdarg.h>

static inline int parse_positional(PyObject *args, PyObject *keywords, const char *format, char **names, ...) {
  Py_ssize_t count = strlen(format);
  if (keywords || Py_SIZE(args) != count) {
    PyErr_Format(PyExc_TypeError, "expected %zd positional arguments", count);
    return 0;
  }
  va_list targets;
  va_start(targets, names);
  int ok = 1;
  for (Py_ssize_t i = 0; ok && i < count; i++) {
    PyObject *value = PyTuple_GetItem(args, i);
    if (format[i] == 'L') {
      ok = (*va_arg(targets, long *) = PyLong_AsLong(value)) != -1 || !PyErr_Occurred();
    } else if (format[i] == 'd') {
      ok = (*va_arg(targets, double *) = PyFloat_AsDouble(value)) != -1 || !PyErr_Occurred();
    } else {
      ok = PyArg_Parse(value, (char[]){format[i], 0}, va_arg(targets, void *));
    }
  }
  va_end(targets);
  return ok;
}

_Static_assert(sizeof(long) == sizeof(long long), "only 64-bit systems are supported");

#undef PyArg_ParseTupleAndKeywords
#define PyArg_ParseTupleAndKeywords parse_positional
#undef Py_BuildValue
#define Py_BuildValue(format, value) \
  _Generic(value, char *: PyUnicode_FromString, double: PyFloat_FromDouble, default: PyLong_FromLong)(value)
