#include "shim.h"

#include <dlfcn.h>

#define DEFINE(name, parameters, arguments)   \
  static CUresult(*loaded_##name) parameters; \
  CUresult call_##name parameters { return loaded_##name arguments; }
CUDA_FUNCTIONS(DEFINE)

const char *load_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return "libcuda.so.1 cannot be loaded (install NVIDIA's driver)";
#define LOAD(name, parameters, arguments) \
  if (!(loaded_##name = dlsym(library, #name))) return "libcuda has no " #name " (a driver for CUDA 12 or later is needed)";
  CUDA_FUNCTIONS(LOAD)
  return NULL;
}
