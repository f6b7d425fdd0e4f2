// Describes a torch tensor in a tenth of the time that its Python methods take.
//
// DLPack gives the layout. What it leaves out comes from functions that libtorch exports. If this
// torch lacks any of them, no tensor is known here, and _local/flat.py does the same checks.
#include "native.h"

#include <dlfcn.h>
#include <unistd.h>

// From DLPack's dlpack.h, as DLTensor is.
typedef struct {
  uint32_t major, minor;
  void *older, *unused[3];
  int (*describe)(void *tensor, DLTensor *out);
} DLPackExchange;

enum { DL_CPU = 1, DL_CUDA = 2 };

static struct {
  PyObject *tensor, *parameter, *cdata, *untyped_storage, *resizable;
  descrgetfunc get; // of cdata
  int (*describe)(void *tensor, DLTensor *out);
  // These take an at::Tensor. None throws for one that DLPack has described.
  bool (*is_neg)(void *), (*is_conj)(void *), (*is_inference)(void *);
  void (*bump_version)(void *); // not for an inference tensor
  int32_t (*storage_size)(void *, int64_t *bytes), (*storage_offset)(void *, int64_t *elements);
} torch;

static long long heap_start; // or zero

PyObject *use_torch(PyObject *module, PyObject *args) {
  PyObject *tensor, *parameter, *storage, *capsule;
  if (!PyArg_ParseTuple(args, "OOOOL", &tensor, &parameter, &storage, &capsule, &heap_start)) return NULL;
  void *library = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
  if (!library || !PyCapsule_IsValid(capsule, "dlpack_exchange_api")) Py_RETURN_NONE;
  DLPackExchange *exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  if (exchange->major == 1 && (torch.describe = exchange->describe) &&
      (torch.is_neg = dlsym(library, "_ZN2at6native6is_negERKNS_6TensorE")) &&
      (torch.is_conj = dlsym(library, "_ZN2at6native7is_conjERKNS_6TensorE")) &&
      (torch.is_inference = dlsym(library, "_ZN2at6native12is_inferenceERKNS_6TensorE")) &&
      (torch.bump_version = dlsym(library, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE")) &&
      (torch.storage_size = dlsym(library, "aoti_torch_get_storage_size")) &&
      (torch.storage_offset = dlsym(library, "aoti_torch_get_storage_offset")) &&
      (torch.cdata = PyObject_GetAttrString(tensor, "_cdata")) &&
      (torch.get = PyType_GetSlot(Py_TYPE(torch.cdata), Py_tp_descr_get)) &&
      (torch.untyped_storage = PyObject_GetAttrString(tensor, "untyped_storage")) &&
      (torch.resizable = PyObject_GetAttrString(storage, "resizable"))) {
    torch.tensor = Py_NewRef(tensor), torch.parameter = Py_NewRef(parameter);
  }
  PyErr_Clear();
  Py_RETURN_NONE;
}

bool is_tensor(PyObject *object) {
  return (PyObject *)Py_TYPE(object) == torch.tensor || (PyObject *)Py_TYPE(object) == torch.parameter;
}

bool is_tensor_subclass(PyObject *object) { return torch.tensor && PyType_IsSubtype(Py_TYPE(object), (PyTypeObject *)torch.tensor); }

// declined clears an error that Python's own checks will meet again. Ctrl-C is not one.
bool declined(void) {
  if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
  return false;
}

// describe reports whether a tensor passes every check. DLPack itself refuses sparse, nested,
// quantized and meta tensors, but not those that are lazily negated or conjugated.
bool describe(PyObject *tensor, Tensor *t) {
  PyObject *cdata = torch.get(torch.cdata, tensor, NULL);
  t->impl = cdata ? PyLong_AsVoidPtr(cdata) : NULL;
  for (int line = 0; line < 3; line++) __builtin_prefetch((char *)t->impl + 64 * line);
  Py_XDECREF(cdata);
  DLTensor *l = &t->layout;
  if (!t->impl || torch.describe(tensor, l)) return declined();
  if (l->lanes != 1 || l->bits % 8 || (l->device_type != DL_CPU && l->device_type != DL_CUDA) || (l->dims && !l->strides)) return false;
  int64_t item = l->bits / 8, last = 0, room, offset;
  if (torch.is_neg(&t->impl) || torch.is_conj(&t->impl)) return false;
  if (torch.storage_size(&t->impl, &room) || torch.storage_offset(&t->impl, &offset)) return false;
  bool empty = false;
  for (int d = 0; d < l->dims; d++) empty |= !l->shape[d], last += (l->shape[d] - 1) * l->strides[d];
  int64_t address = (int64_t)(l->data + l->byte_offset);
  t->at = (Location){address, empty ? 0 : (last + 1) * item, address - offset * item};
  return empty || (t->at.base > 0 && offset * item + t->at.size <= room); // the storage may have shrunk
}

// describe_on_cpu is describe for any object, which has to be a tensor on the CPU and not empty.
bool describe_on_cpu(PyObject *object, Tensor *t) {
  return is_tensor(object) && describe(object, t) && t->layout.device_type == DL_CPU && t->at.size;
}

// describe_flat also wants it 1-D and contiguous.
bool describe_flat(PyObject *object, Tensor *t) {
  DLTensor *l = &t->layout;
  return describe_on_cpu(object, t) && l->dims == 1 && (l->strides[0] == 1 || l->shape[0] == 1);
}

bool keep_storage(PyObject *tensor, Location *at) {
  return (at->keeper = PyObject_CallFunctionObjArgs(torch.untyped_storage, tensor, NULL)) || declined();
}

// is_on_heap reports whether a tensor's memory is surely an allocator's, and so no mapping of a file.
// It lies below the program break, as small ones do; or torch could resize it, and so has allocated it.
bool is_on_heap(PyObject *tensor, Tensor *t) {
  if (heap_start && heap_start <= t->at.address && t->at.address + t->at.size <= (int64_t)sbrk(0)) return true;
  Location at;
  if (!keep_storage(tensor, &at)) return false;
  PyObject *answer = PyObject_CallFunctionObjArgs(torch.resizable, at.keeper, NULL);
  Py_XDECREF(answer), Py_DECREF(at.keeper);
  return answer ? answer == Py_True : declined();
}

// mark_written bumps the version counter, as copy_ does.
void mark_written(Tensor *t) {
  if (!torch.is_inference(&t->impl)) torch.bump_version(&t->impl);
}
