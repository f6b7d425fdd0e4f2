// The part of the CUDA driver's ABI that this package uses, so that building needs
// no toolkit. abi_test.go compares every line with the real header, and relies on
// this file's shape: one member or constant to a line.
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef unsigned CUresult, CUdevice_attribute, CUpointer_attribute, CUstreamCaptureMode, CUstreamCaptureStatus, CUmemRangeHandleType;
typedef unsigned CUmemAllocationHandleType, CUflushGPUDirectRDMAWritesTarget, CUflushGPUDirectRDMAWritesScope;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr, CUmemGenericAllocationHandle;
typedef uintptr_t CUcontext, CUstream, CUevent; // opaque, and not always addresses

enum {
  CUDA_ERROR_NOT_READY = 600,
  CU_DEVICE_ATTRIBUTE_MAX_PITCH = 11,
  CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES = 100,
  CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS = 117,
  CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING = 118,
  CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124,
  CU_EVENT_BLOCKING_SYNC = 1,
  CU_EVENT_DISABLE_TIMING = 2,
  CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST = 1,
  CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX = 0,
  CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES = 200,
  CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER = 100,
  CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1,
  CU_MEMCPY_SRC_ACCESS_ORDER_STREAM = 1,
  CU_MEMHOSTREGISTER_PORTABLE = 1,
  CU_MEMORYTYPE_HOST = 1,
  CU_MEMORYTYPE_DEVICE = 2,
  CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3,
  CU_MEM_HANDLE_TYPE_FABRIC = 8,
  CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1,
  CU_MEM_LOCATION_TYPE_DEVICE = 1,
  CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE = 1,
  CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
  CU_POINTER_ATTRIBUTE_BUFFER_ID = 7,
  CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10,
  CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
  CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE = 17,
  CU_POINTER_ATTRIBUTE_MAPPING_SIZE = 18,
  CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR = 19,
  CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID = 20,
  CU_STREAM_CAPTURE_MODE_RELAXED = 2,
  CU_STREAM_CAPTURE_STATUS_NONE = 0,
  CU_STREAM_NON_BLOCKING = 1,
};

struct CUipcMemHandle_st {
  char reserved[64];
};

struct CUmemAccessDesc_st {
  unsigned kind; // as location.type
  int id; // as location.id
  unsigned flags;
};

struct CUmemcpyAttributes_st {
  unsigned srcAccessOrder;
  unsigned _skip[5];
};

struct CUDA_MEMCPY2D_st {
  size_t _skip1[2];
  unsigned srcMemoryType;
  uintptr_t srcHost;
  CUdeviceptr srcDevice;
  size_t _skip2;
  size_t srcPitch;
  size_t _skip3[2];
  unsigned dstMemoryType;
  uintptr_t dstHost;
  CUdeviceptr dstDevice;
  size_t _skip4;
  size_t dstPitch;
  size_t WidthInBytes;
  size_t Height;
};
