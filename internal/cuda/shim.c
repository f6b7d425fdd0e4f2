#include "shim.h"

#include <dlfcn.h>

#define DEFINE(name, parameters, arguments)   \
  static CUresult(*loaded_##name) parameters; \
  CUresult call_##name parameters { return loaded_##name arguments; }
CUDA_FUNCTIONS(DEFINE)

static CUresult(*batch_12_8) BATCH_12_8, (*batch_13) BATCH_13;

const char *load_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return "libcuda.so.1 cannot be loaded (install NVIDIA's driver)";
#define LOAD(name, parameters, arguments) \
  if (!(loaded_##name = dlsym(library, #name))) return "libcuda has no " #name " (a driver for CUDA 12 or later is needed)";
  CUDA_FUNCTIONS(LOAD)
  int version = 0;
  call_cuDriverGetVersion(&version);
  if (version >= 13000) {
    batch_13 = dlsym(library, "cuMemcpyBatchAsync_v2");
  } else if (version >= 12080) {
    batch_12_8 = dlsym(library, "cuMemcpyBatchAsync");
  }
  return NULL;
}

bool copy_batch(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, CUstream stream) {
  struct CUmemcpyAttributes_st attributes = {CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
  size_t first = 0, failed;
  if (batch_13) return !batch_13(to, from, sizes, count, &attributes, &first, 1, stream);
  return batch_12_8 && !batch_12_8(to, from, sizes, count, &attributes, &first, 1, &failed, stream);
}
