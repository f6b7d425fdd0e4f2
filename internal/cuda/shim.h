#pragma once
#include <stdbool.h>

#include "abi.h"
#include "functions.h"

// Each function of the driver, as call_NAME.
#define DECLARE(name, parameters, arguments) CUresult call_##name parameters;
CUDA_FUNCTIONS(DECLARE)

// Returns NULL, or why the driver cannot be used.
const char *load_driver(void);

// Queues copies in one call. It fails if the driver lacks that, or refuses any of them.
bool copy_batch(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, CUstream stream);

// The driver takes these two numbers as pointers, which Go may not make of them.
static inline CUresult retain_handle(CUmemGenericAllocationHandle *handle, CUdeviceptr address) {
  return call_cuMemRetainAllocationHandle(handle, (void *)address);
}

static inline CUresult import_handle(CUmemGenericAllocationHandle *handle, intptr_t file) {
  return call_cuMemImportFromShareableHandle(handle, (void *)file, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
}
