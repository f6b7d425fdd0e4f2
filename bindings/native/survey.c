// A survey of a state is bytes that are equal only if nothing in it has changed: keys, plain
// values, and where each tensor lies. It lets a read keep its plan, and an update its table.
#include "native.h"

#define MAX_SURVEY_DEPTH 32

typedef struct {
  char *bytes;
  size_t size, room;
  PyObject *tensors, *keepers; // lists, or NULL if they are not wanted
} Survey;

static bool note(Survey *s, char tag, const void *bytes, size_t size) {
  if (s->size + 1 + sizeof size + size > s->room) {
    s->room = 2 * (s->size + size) + 4096;
    char *grown = PyMem_Realloc(s->bytes, s->room);
    if (!grown) return false;
    s->bytes = grown;
  }
  s->bytes[s->size] = tag;
  memcpy(s->bytes + s->size + 1, &size, sizeof size);
  memcpy(s->bytes + s->size + 1 + sizeof size, bytes, size);
  s->size += 1 + sizeof size + size;
  return true;
}

static bool survey_tensor(Survey *s, PyObject *tensor) {
  Tensor described;
  if (!describe(tensor, &described)) return false;
  DLTensor t = described.layout;
  Location at = described.at;
  int64_t head[] = {at.address, t.device_type, t.device_id, t.code, t.bits};
  if (!note(s, 'T', head, sizeof head) || !note(s, 'T', t.shape, t.dims * 8) || !note(s, 'T', t.strides, t.dims * 8)) return false;
  if (!s->tensors) return true;
  if (!keep_storage(tensor, &at)) return false;
  bool kept = !PyList_Append(s->tensors, tensor) && !PyList_Append(s->keepers, at.keeper);
  Py_DECREF(at.keeper);
  return kept;
}

// PyArrayInterface, from the documentation of numpy's __array_struct__.
typedef struct {
  int two, dims;
  char kind;
  int item_size, flags;
  Py_ssize_t *shape, *strides;
  void *data;
} ArrayInterface;

static PyObject *ndarray;

PyObject *use_numpy(PyObject *module, PyObject *type) {
  if (!ndarray) ndarray = Py_NewRef(type);
  Py_RETURN_NONE;
}

static bool survey_array(Survey *s, PyObject *array) {
  PyObject *capsule = PyObject_GetAttr(array, names.__array_struct__), *export = NULL;
  ArrayInterface *a = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
  bool known = a && a->kind && strchr("biufc", a->kind) && // other kinds have more to their dtypes
               note(s, 'A', (int64_t[]){(int64_t)a->data, a->kind, a->item_size, a->flags}, 4 * 8) &&
               note(s, 'A', a->shape, a->dims * 8) && note(s, 'A', a->strides, a->dims * 8);
  if (known && s->keepers) known = (export = PyMemoryView_FromObject(array)) && !PyList_Append(s->keepers, export);
  Py_XDECREF(capsule), Py_XDECREF(export);
  return known;
}

static bool survey_value(Survey *s, PyObject *value, int depth);

static bool survey_items(Survey *s, char tag, PyObject *iterable, int depth) {
  PyObject *items = depth < MAX_SURVEY_DEPTH ? PySequence_Tuple(iterable) : NULL;
  Py_ssize_t count = items ? PyTuple_Size(items) : 0;
  bool known = items && note(s, tag, &count, sizeof count);
  for (Py_ssize_t i = 0; known && i < count; i++) known = survey_value(s, PyTuple_GetItem(items, i), depth + 1);
  Py_XDECREF(items);
  return known;
}

static PyObject *stand_in_for;

PyObject *use_stand_ins(PyObject *module, PyObject *function) {
  stand_in_for = Py_NewRef(function);
  Py_RETURN_NONE;
}

// survey_other takes a value of a type that only Python knows, by the tuple that stands in for it.
static bool survey_other(Survey *s, PyObject *value, int depth) {
  PyObject *parts = stand_in_for ? PyObject_CallFunctionObjArgs(stand_in_for, value, NULL) : NULL;
  bool known = parts && parts != Py_None && survey_items(s, 'o', parts, depth);
  Py_XDECREF(parts);
  return known && !(s->tensors && is_tensor_subclass(value) && PyList_Append(s->tensors, value));
}

static bool survey_value(Survey *s, PyObject *value, int depth) {
  Py_ssize_t size;
  if (is_tensor(value)) return survey_tensor(s, value);
  if ((PyObject *)Py_TYPE(value) == ndarray) return survey_array(s, value);
  if (PyUnicode_CheckExact(value)) {
    const char *text = PyUnicode_AsUTF8AndSize(value, &size);
    return text && note(s, 's', text, size);
  }
  if (PyLong_CheckExact(value)) return note(s, 'i', &(long long){PyLong_AsLongLong(value)}, 8) && !PyErr_Occurred();
  if (PyFloat_CheckExact(value)) return note(s, 'f', &(double){PyFloat_AsDouble(value)}, 8);
  if (value == Py_None || PyBool_Check(value)) return note(s, 'c', &value, sizeof value);
  if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) return survey_items(s, PyList_Check(value) ? 'l' : 't', value, depth);
  if (!PyDict_Check(value)) return survey_other(s, value, depth);
  if (depth == MAX_SURVEY_DEPTH) return false;
  PyObject *key, *item;
  bool known = note(s, 'd', &(Py_ssize_t){PyDict_Size(value)}, sizeof size);
  for (Py_ssize_t at = 0; known && PyDict_Next(value, &at, &key, &item);) {
    Py_INCREF(key), Py_INCREF(item);
    known = survey_value(s, key, depth + 1) && survey_value(s, item, depth + 1);
    Py_DECREF(key), Py_DECREF(item);
  }
  return known;
}

PyObject *survey(PyObject *module, PyObject *args) {
  Survey s = {0};
  PyObject *state, *result;
  if (!PyArg_ParseTuple(args, "O|O!O!", &state, &PyList_Type, &s.tensors, &PyList_Type, &s.keepers)) return NULL;
  if (survey_value(&s, state, 0) || declined()) {
    result = PyBytes_FromStringAndSize(s.bytes, s.size);
  } else {
    result = PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
  }
  PyMem_Free(s.bytes);
  return result;
}
