// The functions taken from libcuda, as X(name, parameters, arguments). Each returns a CUresult.
#define CUDA_FUNCTIONS(X) \
  X(cuInit, (unsigned flags), (flags)) \
  X(cuDriverGetVersion, (int *version), (version)) \
  X(cuGetErrorString, (CUresult error, const char **text), (error, text)) \
  X(cuDeviceGet, (CUdevice *device, int ordinal), (device, ordinal)) \
  X(cuDeviceGetCount, (int *count), (count)) \
  X(cuDeviceGetName, (char *name, int room, CUdevice device), (name, room, device)) \
  X(cuDeviceGetPCIBusId, (char *id, int room, CUdevice device), (id, room, device)) \
  X(cuDeviceGetAttribute, (int *value, CUdevice_attribute attribute, CUdevice device), (value, attribute, device)) \
  X(cuDeviceTotalMem_v2, (size_t *size, CUdevice device), (size, device)) \
  X(cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice device), (context, device)) \
  X(cuCtxPushCurrent_v2, (CUcontext context), (context)) \
  X(cuCtxPopCurrent_v2, (CUcontext *context), (context)) \
  X(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *mode), (mode)) \
  X(cuStreamCreate, (CUstream *stream, unsigned flags), (stream, flags)) \
  X(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus *status), (stream, status)) \
  X(cuStreamQuery, (CUstream stream), (stream)) \
  X(cuStreamSynchronize, (CUstream stream), (stream)) \
  X(cuEventCreate, (CUevent *event, unsigned flags), (event, flags)) \
  X(cuEventRecord, (CUevent event, CUstream stream), (event, stream)) \
  X(cuEventSynchronize, (CUevent event), (event)) \
  X(cuEventDestroy_v2, (CUevent event), (event)) \
  X(cuMemAlloc_v2, (CUdeviceptr *address, size_t size), (address, size)) \
  X(cuMemFree_v2, (CUdeviceptr address), (address)) \
  X(cuMemHostRegister_v2, (void *address, size_t size, unsigned flags), (address, size, flags)) \
  X(cuMemHostUnregister, (void *address), (address)) \
  X(cuMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream), (to, from, size, stream)) \
  X(cuMemcpyPeerAsync, (CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t size, CUstream stream), (to, to_context, from, from_context, size, stream)) \
  X(cuMemcpy2DAsync_v2, (const struct CUDA_MEMCPY2D_st *copy, CUstream stream), (copy, stream)) \
  X(cuPointerGetAttribute, (void *value, CUpointer_attribute attribute, CUdeviceptr address), (value, attribute, address)) \
  X(cuMemGetAddressRange_v2, (CUdeviceptr *base, size_t *size, CUdeviceptr address), (base, size, address)) \
  X(cuIpcGetMemHandle, (struct CUipcMemHandle_st *handle, CUdeviceptr base), (handle, base)) \
  X(cuIpcOpenMemHandle_v2, (CUdeviceptr *base, struct CUipcMemHandle_st handle, unsigned flags), (base, handle, flags)) \
  X(cuIpcCloseMemHandle, (CUdeviceptr base), (base)) \
  X(cuMemRetainAllocationHandle, (CUmemGenericAllocationHandle *handle, void *address), (handle, address)) \
  X(cuMemRelease, (CUmemGenericAllocationHandle handle), (handle)) \
  X(cuMemExportToShareableHandle, (void *file, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type, unsigned long long flags), (file, handle, type, flags)) \
  X(cuMemImportFromShareableHandle, (CUmemGenericAllocationHandle *handle, void *file, CUmemAllocationHandleType type), (handle, file, type)) \
  X(cuMemAddressReserve, (CUdeviceptr *base, size_t size, size_t alignment, CUdeviceptr hint, unsigned long long flags), (base, size, alignment, hint, flags)) \
  X(cuMemAddressFree, (CUdeviceptr base, size_t size), (base, size)) \
  X(cuMemMap, (CUdeviceptr base, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags), (base, size, offset, handle, flags)) \
  X(cuMemUnmap, (CUdeviceptr base, size_t size), (base, size)) \
  X(cuMemSetAccess, (CUdeviceptr base, size_t size, const struct CUmemAccessDesc_st *access, size_t count), (base, size, access, count)) \
  X(cuMemGetHandleForAddressRange, (void *file, CUdeviceptr address, size_t size, CUmemRangeHandleType type, unsigned long long flags), (file, address, size, type, flags)) \
  X(cuFlushGPUDirectRDMAWrites, (CUflushGPUDirectRDMAWritesTarget target, CUflushGPUDirectRDMAWritesScope scope), (target, scope))

// The parameters of the batched copy, which came in CUDA 12.8 and changed in 13.
#define BATCH_COPIES CUdeviceptr *, CUdeviceptr *, size_t *, size_t, struct CUmemcpyAttributes_st *, size_t *, size_t
#define BATCH_12_8 (BATCH_COPIES, size_t *, CUstream)
#define BATCH_13 (BATCH_COPIES, CUstream)
