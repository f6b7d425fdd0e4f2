// Stands in for Python.h, so that what gopy and pybindgen generate compiles
// against the stable ABI. The definitions below serve only boilerplate that the
// module never calls.
#pragma once
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030a0000
#include "real/Python.h"
#include <stdlib.h>
#include <string.h>

#define PyMethod_Check(object) 0
typedef void PyAsyncMethods;

typedef struct {
  double real, imag;
} unused_complex;

static inline unused_complex PyComplex_AsCComplex(PyObject *object) {
  return (unused_complex){PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object)};
}
