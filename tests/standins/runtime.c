// Enough of the CUDA runtime, on the stand-in driver, for the real torch to make tensors, views and streams, to copy
// whole tensors, and to run its own allocator. It goes in LD_PRELOAD. No kernel can run.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "standin.h"

static __thread int device;

static CUresult enter(void) {
  CUcontext context;
  return cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, device) ?: cuCtxSetCurrent(context);
}

// The two APIs number their errors alike.
#define AS(call) { return (cudaError_t)(enter() ?: (call)); }
#define GIVES(assignments) AS(((assignments), 0))

static int absent(void) { return CUDA_ERROR_NOT_SUPPORTED; }

static int entry_point(const char *name, void **function, enum cudaDriverEntryPointQueryResult *result) {
  char newer[128];
  snprintf(newer, sizeof newer, "%s_v2", name);
  *function = dlsym(RTLD_DEFAULT, newer) ?: dlsym(RTLD_DEFAULT, name) ?: absent;
  if (result) *result = cudaDriverEntryPointSuccess;
  return 0;
}

static int locate(struct cudaPointerAttributes *a, const void *address) {
  *a = (struct cudaPointerAttributes){0};
  if (!cuPointerGetAttribute(&a->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (CUdeviceptr)address)) a->type = cudaMemoryTypeDevice;
  return 0;
}

cudaError_t cudaGetLastError(void) { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) GIVES(*version = CUDA_VERSION)
cudaError_t cudaGetDeviceCount(int *count) AS(cuDeviceGetCount(count))
cudaError_t cudaGetDevice(int *ordinal) GIVES(*ordinal = device)
cudaError_t cudaSetDevice(int ordinal) AS((device = ordinal, enter()))
cudaError_t cudaDeviceCanAccessPeer(int *can, int from, int to) GIVES(*can = 0)
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) GIVES((*least = 0, *greatest = -1))
cudaError_t cudaDeviceSynchronize(void) AS(cuCtxSynchronize())
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int ordinal)
    GIVES((*p = (struct cudaDeviceProp){.name = "Stand-in", .totalGlobalMem = GPU_MEMORY, .major = 9, .multiProcessorCount = 1}))
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) AS(entry_point(name, function, result))
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) GIVES(*free = *total = GPU_MEMORY)
cudaError_t cudaMalloc(void **address, size_t size) AS(cuMemAlloc((CUdeviceptr *)address, size))
cudaError_t cudaFree(void *address) AS(address ? cuCtxSynchronize() ?: cuMemFree((CUdeviceptr)address) : 0)
cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) AS(posix_memalign(address, 4096, size))
cudaError_t cudaFreeHost(void *address) GIVES(free(address))
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *a, const void *address) AS(locate(a, address))
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t s)
    AS(cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, size, s))
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *s, unsigned flags, int priority) AS(cuStreamCreate(s, flags))
cudaError_t cudaStreamQuery(cudaStream_t s) AS(cuStreamQuery(s))
cudaError_t cudaStreamSynchronize(cudaStream_t s) AS(cuStreamSynchronize(s))
cudaError_t cudaStreamIsCapturing(cudaStream_t s, enum cudaStreamCaptureStatus *status) GIVES(*status = cudaStreamCaptureStatusNone)
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, enum cudaStreamCaptureStatus *status, unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges, size_t *count)
    AS(cudaStreamIsCapturing(s, status))
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) AS(0)
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) AS(cuEventCreate(event, flags))
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t s) AS(cuEventRecord(event, s))
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t s, unsigned flags) AS(cuEventRecord(event, s))
cudaError_t cudaEventQuery(cudaEvent_t event) AS(cuEventQuery(event))
cudaError_t cudaEventSynchronize(cudaEvent_t event) AS(cuEventSynchronize(event))
cudaError_t cudaEventDestroy(cudaEvent_t event) AS(cuEventDestroy(event))

// This is libnvidia-ml too, which torch's expandable segments ask whether there is a fabric.
#define NVML(name, result) int name(void) { return result; }
enum { NVML_NOT_SUPPORTED = 3 };
NVML(nvmlInit_v2, 0)
NVML(nvmlDeviceGetHandleByPciBusId_v2, 0)
NVML(nvmlDeviceGetNvLinkRemoteDeviceType, NVML_NOT_SUPPORTED)
NVML(nvmlDeviceGetNvLinkRemotePciInfo_v2, NVML_NOT_SUPPORTED)
NVML(nvmlDeviceGetComputeRunningProcesses, NVML_NOT_SUPPORTED)
NVML(nvmlSystemGetCudaDriverVersion_v2, NVML_NOT_SUPPORTED)
