// A stand-in for libcuda, with two GPUs, that refuses what the documentation forbids.
//
// A GPU's addresses fault when the CPU touches them: the bytes are in a memfd that is mapped elsewhere.
// Queued work is done as late as it may be, when something waits for it. STANDIN_CUDA lists flaws:
// no-dma-buf, no-peermem and no-ipc refuse, bad-dma-buf, bad-ipc, bad-copy and bad-batch give the wrong bytes,
// unordered asks for a NIC's writes to be flushed, and cuda-12.0 and cuda-12.8 are older drivers.
// With coherent, a GPU is linked to the CPU as on Grace, and its dma-bufs can be mapped over PCIe instead.
// With fabric, memory that is made for sharing has only a fabric handle, as torch's has where there is a fabric.
#define _GNU_SOURCE
#include <cuda.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "standin.h"

enum { GPUS = 2, GRANULE = 2 << 20, MAX_PITCH = 1 << 24, MAX_MAPPINGS = 4096 };

struct block { // physical memory
  int file, device, users, exportable; // that is the types of handle
  size_t size;
  unsigned long long id;
  char *bytes;
};

struct mapping {
  CUdeviceptr base;
  size_t size;
  struct block *block;
  unsigned long long id;
  enum { ALLOCATED, POOLED, OPENED, MAPPED, ACCESSIBLE } kind;
};

struct work {
  struct work *next;
  CUdeviceptr to, from;
  size_t width, height, to_pitch, from_pitch;
  double not_before;
};

struct CUstream_st {
  struct work *first, *last;
  unsigned long queued, done;
  struct CUstream_st *next;
  CUstreamCaptureStatus capture;
};

struct CUevent_st {
  CUstream stream;
  unsigned long after;
};

struct CUctx_st {
  struct CUstream_st legacy;
};

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pid_t initialised;
static struct CUctx_st contexts[GPUS];
static CUstream streams;
static struct mapping mappings[MAX_MAPPINGS];
static int mapping_count;
static CUdeviceptr arena;      // every address of a GPU's, none of which the CPU may touch
static char reserved[1 << 18]; // by granule
static size_t reservation[sizeof reserved]; // the size of the one that each granule is in
static unsigned long long last_id;
static __thread CUcontext stack[8];
static __thread int depth;
long standin_flushes, standin_opened, standin_pinned, standin_copy_calls, standin_unmaps, standin_bytes_over_pcie;
long standin_held; // while a test has this set, no stall ends

static int flaw(const char *name) { return listed("STANDIN_CUDA", name); }
static int driver_version(void) { return flaw("cuda-12.0") ? 12000 : flaw("cuda-12.8") ? 12080 : 13000; }
static void unlock(int *unused) { pthread_mutex_unlock(&mutex); }
static int current(void) { return stack[depth - 1] - contexts; }

#define STARTED REFUSE(initialised != getpid(), CUDA_ERROR_NOT_INITIALIZED); \
  __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)
#define IN_CONTEXT STARTED; REFUSE(!depth, CUDA_ERROR_INVALID_CONTEXT)
#define VALID(condition) REFUSE(!(condition), CUDA_ERROR_INVALID_VALUE)
#define DEVICE(device) STARTED; REFUSE((unsigned)(device) >= GPUS, CUDA_ERROR_INVALID_DEVICE)

CUresult cuInit(unsigned flags) {
  VALID(!flags);
  REFUSE(initialised && initialised != getpid(), CUDA_ERROR_NOT_INITIALIZED);
  __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex);
  if (!arena) {
    void *start = mmap(NULL, (sizeof reserved + 1) * GRANULE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    MUST(start != MAP_FAILED);
    arena = roundup((CUdeviceptr)start, GRANULE), initialised = getpid();
  }
  return 0;
}

CUresult cuGetErrorString(CUresult error, const char **text) { *text = "the stand-in refused"; return 0; }
CUresult cuDriverGetVersion(int *version) { *version = driver_version(); return 0; }
CUresult cuDeviceGetCount(int *count) { STARTED; *count = GPUS; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { DEVICE(ordinal); *device = ordinal; return 0; }
CUresult cuDeviceGetName(char *name, int room, CUdevice device) { DEVICE(device); snprintf(name, room, "Stand-in"); return 0; }
CUresult cuDeviceTotalMem(size_t *size, CUdevice device) { DEVICE(device); *size = GPU_MEMORY; return 0; }
CUresult cuDeviceGetPCIBusId(char *id, int room, CUdevice device) { DEVICE(device); snprintf(id, room, "00FF:%02X:00.0", device); return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { DEVICE(device); *context = &contexts[device]; return 0; }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) { *flags = 0, *active = initialised != 0; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { STARTED; VALID(context && depth < 8); stack[depth++] = context; return 0; }
CUresult cuCtxPopCurrent(CUcontext *context) { IN_CONTEXT; *context = stack[--depth]; return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { STARTED; *context = depth ? stack[depth - 1] : NULL; return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { STARTED; depth += !depth; stack[depth - 1] = context; return 0; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { VALID(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED); return 0; }
CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) { IN_CONTEXT; standin_pinned++; return 0; }
CUresult cuMemHostUnregister(void *address) { IN_CONTEXT; VALID(standin_pinned--); return 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  DEVICE(device);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH: *value = MAX_PITCH; break;
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES: *value = flaw("coherent"); break;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: *value = !flaw("no-dma-buf"); break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING: *value = flaw("unordered") ? 0 : CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER; break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS: *value = flaw("unordered"); break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: *value = 1; break;
    default: *value = 0;
  }
  return 0;
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target, CUflushGPUDirectRDMAWritesScope scope) {
  IN_CONTEXT;
  REFUSE(!flaw("unordered"), CUDA_ERROR_NOT_SUPPORTED);
  standin_flushes++;
  return 0;
}

// Memory.

static struct mapping *find(CUdeviceptr address) {
  for (struct mapping *m = mappings; m < mappings + mapping_count; m++) {
    if (address - m->base < m->size) return m;
  }
  return NULL;
}

static int covered(CUdeviceptr address, size_t size) {
  for (CUdeviceptr end = address + size; address < end;) {
    struct mapping *m = find(address);
    if (!m || m->kind == MAPPED) return 0;
    address = m->base + m->size;
  }
  return 1;
}

static struct block *new_block(int file, size_t size, int device) {
  if (file < 0) MUST((file = memfd_create("gpu", MFD_CLOEXEC)) >= 0 && !ftruncate(file, size));
  struct block *b = malloc(sizeof *b);
  *b = (struct block){file, device, 1, 1, size, ++last_id, mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)};
  MUST(b->bytes != MAP_FAILED);
  return b;
}

static void release(struct block *b) {
  if (!--b->users) munmap(b->bytes, b->size), close(b->file), free(b);
}

// The lowest addresses that are free, so that they are reused as the driver's are.
static CUdeviceptr reserve(size_t size) {
  size_t count = size / GRANULE, first = 0;
  for (char *taken; (taken = memrchr(reserved + first, 1, count));) {
    first = taken + 1 - reserved;
    MUST(first + count <= sizeof reserved);
  }
  memset(reserved + first, 1, count);
  for (size_t i = 0; i < count; i++) reservation[first + i] = size;
  return arena + first * GRANULE;
}

static void unreserve(CUdeviceptr base, size_t size) { memset(reserved + (base - arena) / GRANULE, 0, size / GRANULE); }
static int on_host(CUdeviceptr address) { return (address - arena) / GRANULE >= sizeof reserved; }

static CUdeviceptr map(CUdeviceptr base, struct block *b, int kind) {
  MUST(mapping_count < MAX_MAPPINGS);
  mappings[mapping_count++] = (struct mapping){base, b->size, b, ++last_id, kind};
  return base;
}

static void unmap(struct mapping *m) {
  if (m->kind <= OPENED) unreserve(m->base, m->size);
  release(m->block);
  *m = mappings[--mapping_count];
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  IN_CONTEXT;
  VALID(size);
  size = (size + GRANULE - 1) / GRANULE * GRANULE;
  *address = map(reserve(size), new_block(-1, size, current()), ALLOCATED);
  return 0;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream s) {
  IN_CONTEXT;
  CUresult result = cuMemAlloc(address, size);
  if (!result) find(*address)->kind = POOLED;
  return result;
}

CUresult cuMemFree(CUdeviceptr address) {
  IN_CONTEXT;
  struct mapping *m = find(address);
  VALID(m && m->base == address && m->kind == ALLOCATED);
  MUST(!flock(m->block->file, LOCK_EX | LOCK_NB) && "freed while another process has it open");
  unmap(m);
  return 0;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
  IN_CONTEXT;
  struct mapping *m = find(address);
  REFUSE(!m, CUDA_ERROR_NOT_FOUND);
  *base = m->base, *size = m->size;
  return 0;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  STARTED;
  struct mapping *m = find(address);
  VALID(m);
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: *(unsigned long long *)value = m->id; break;
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID: *(unsigned long long *)value = m->block->id; break;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: *(char *)value = m->kind == ALLOCATED; break;
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: *(CUdeviceptr *)value = m->base; break;
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE: *(size_t *)value = m->size; break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)value = reservation[(address - arena) / GRANULE]; break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: *(void **)value = m->kind == POOLED ? contexts : NULL; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = m->block->device; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return 0;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *prop, CUmemAllocationGranularity_flags flags) {
  *size = GRANULE;
  return 0;
}

CUresult cuMemAddressReserve(CUdeviceptr *base, size_t size, size_t alignment, CUdeviceptr hint, unsigned long long flags) {
  STARTED;
  VALID(size && size % GRANULE == 0 && !flags);
  *base = reserve(size);
  return 0;
}

CUresult cuMemAddressFree(CUdeviceptr base, size_t size) { STARTED; VALID(!find(base)); unreserve(base, size); return 0; }
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { STARTED; release((struct block *)handle); return 0; }

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *prop, unsigned long long flags) {
  STARTED;
  VALID(size && size % GRANULE == 0);
  REFUSE(prop->requestedHandleTypes & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CUDA_ERROR_NOT_PERMITTED);
  struct block *b = new_block(-1, size, prop->location.id);
  b->exportable = prop->requestedHandleTypes && flaw("fabric") ? CU_MEM_HANDLE_TYPE_FABRIC : prop->requestedHandleTypes;
  *handle = (CUmemGenericAllocationHandle)b;
  return 0;
}

CUresult cuMemMap(CUdeviceptr base, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
  STARTED;
  struct block *b = (struct block *)handle;
  VALID(base % GRANULE == 0 && size == b->size && !offset && !flags && !find(base));
  b->users++, map(base, b, MAPPED);
  return 0;
}

static void wait_for_all(void);

CUresult cuMemUnmap(CUdeviceptr base, size_t size) {
  STARTED;
  standin_unmaps++;
  wait_for_all();
  for (CUdeviceptr end = base + size; base < end;) {
    struct mapping *m = find(base);
    VALID(m && m->base == base && m->kind >= MAPPED && base + m->size <= end);
    base += m->size, unmap(m);
  }
  return 0;
}

CUresult cuMemSetAccess(CUdeviceptr base, size_t size, const CUmemAccessDesc *access, size_t count) {
  STARTED;
  VALID(count && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  for (CUdeviceptr end = base + size; base < end;) {
    struct mapping *m = find(base);
    VALID(m && m->base == base && m->kind >= MAPPED && (unsigned)access->location.id < GPUS);
    m->kind = ACCESSIBLE, base += m->size;
  }
  return 0;
}

// Sharing with other processes.

struct ipc {
  int pid, file, device;
  size_t size;
};

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr base) {
  IN_CONTEXT;
  struct mapping *m = find(base);
  REFUSE(flaw("no-ipc"), CUDA_ERROR_NOT_SUPPORTED);
  VALID(m && m->base == base && m->kind == ALLOCATED);
  memcpy(handle, &(struct ipc){getpid(), m->block->file, m->block->device, m->size}, sizeof(struct ipc));
  return 0;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *base, CUipcMemHandle handle, unsigned flags) {
  IN_CONTEXT;
  struct ipc from;
  memcpy(&from, &handle, sizeof from);
  REFUSE(from.pid == getpid(), CUDA_ERROR_INVALID_CONTEXT);
  char path[64];
  sprintf(path, "/proc/%d/fd/%d", from.pid, from.file);
  VALID(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  int file = open(path, O_RDWR | O_CLOEXEC);
  VALID(file >= 0 && !flock(file, LOCK_SH));
  if (flaw("bad-ipc")) close(file), file = -1;
  *base = map(reserve(from.size), new_block(file, from.size, from.device), OPENED);
  standin_opened++;
  return 0;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr base) {
  IN_CONTEXT;
  struct mapping *m = find(base);
  VALID(m && m->base == base && m->kind == OPENED);
  unmap(m), standin_opened--;
  return 0;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
  STARTED;
  struct mapping *m = find((CUdeviceptr)address);
  VALID(m && m->kind >= MAPPED);
  m->block->users++, *handle = (CUmemGenericAllocationHandle)m->block;
  return 0;
}

CUresult cuMemExportToShareableHandle(void *file, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type, unsigned long long flags) {
  STARTED;
  struct block *b = (struct block *)handle;
  VALID(b->exportable & type && !flags);
  if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
    snprintf(file, sizeof(CUmemFabricHandle), "/proc/%d/fd/%d", getpid(), b->file);
  } else {
    *(int *)file = fcntl(b->file, F_DUPFD_CLOEXEC, 0);
  }
  return 0;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *file, CUmemAllocationHandleType type) {
  IN_CONTEXT;
  VALID(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || type == CU_MEM_HANDLE_TYPE_FABRIC);
  int ours = type == CU_MEM_HANDLE_TYPE_FABRIC ? open(file, O_RDWR | O_CLOEXEC) : fcntl((intptr_t)file, F_DUPFD_CLOEXEC, 0);
  off_t size = lseek(ours, 0, SEEK_END);
  VALID(size > 0);
  *handle = (CUmemGenericAllocationHandle)new_block(ours, size, current());
  return 0;
}

// Sharing with a NIC, which gets a window on the pages that are there now.

static char *window(CUdeviceptr start, size_t size, int wrong) {
  char *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (CUdeviceptr at = start; !wrong && at < start + size;) {
    struct mapping *m = find(at);
    size_t part = MIN(m->base + m->size, start + size) - at;
    MUST(mmap(pages + (at - start), part, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, m->block->file, at - m->base) != MAP_FAILED);
    at += part;
  }
  return pages;
}

CUresult cuMemGetHandleForAddressRange(void *file, CUdeviceptr address, size_t size, CUmemRangeHandleType type, unsigned long long flags) {
  IN_CONTEXT;
  REFUSE(flaw("no-dma-buf"), CUDA_ERROR_NOT_SUPPORTED);
  VALID(size && (address | size) % getpagesize() == 0 && covered(address, size) && type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
  REFUSE(flags && (flags != CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE || !flaw("coherent")), CUDA_ERROR_NOT_SUPPORTED);
  if (flags) standin_bytes_over_pcie += size;
  struct window w = {window(address, size, flaw("bad-dma-buf")), size};
  MUST(write(*(int *)file = memfd_create("dma-buf", MFD_CLOEXEC), &w, sizeof w) == sizeof w);
  return 0;
}

int standin_peer_memory(uintptr_t address, size_t size, struct window *w) {
  STARTED;
  VALID(!flaw("no-peermem") && covered(address, size));
  VALID(find(address) == find(address + size - 1)); // it takes one allocation
  *w = (struct window){window(address, size, 0), size};
  return 0;
}

// Streams.

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec / 1e9;
}

// Where an address's byte really is, and how many follow it there.
static char *resolve(CUdeviceptr address, size_t *size) {
  struct mapping *m = find(address);
  if (!m) return (char *)address; // the host's, or freed since, which faults
  *size = MIN(*size, m->base + m->size - address);
  return m->block->bytes + (address - m->base);
}

static void perform(struct work *w) {
  for (size_t row = 0; row < w->height; row++) {
    for (size_t at = 0, size; (size = w->width - at); at += size) {
      char *to = resolve(w->to + row * w->to_pitch + at, &size), *from = resolve(w->from + row * w->from_pitch + at, &size);
      memmove(to, from, size);
      if (size == 4096 && flaw("bad-copy")) ++*to;
    }
  }
}

static void wait_for(CUstream s, unsigned long count) {
  while (s->done < count) {
    struct work *w = s->first;
    if (w->not_before && (standin_held || now() < w->not_before)) {
      pthread_mutex_unlock(&mutex), usleep(1000), pthread_mutex_lock(&mutex);
    } else {
      perform(w), s->first = w->next, s->done++, free(w);
    }
  }
}

static CUstream named(CUstream s) { return (uintptr_t)s > 2 ? s : &contexts[current()].legacy; }

static CUresult queue(CUstream s, struct work work) {
  struct work *w = malloc(sizeof *w);
  *w = work, s = named(s), s->queued++;
  *(s->first ? &s->last->next : &s->first) = w, s->last = w;
  return 0;
}

CUresult standin_stall(CUstream s, double seconds) { IN_CONTEXT; return queue(s, (struct work){.not_before = now() + seconds}); }

// The documentation does not say what a copy does with addresses that are only reserved.
static int asleep(CUdeviceptr address) { return !on_host(address) && reserved[(address - arena) / GRANULE] && !find(address); }

static CUresult copy(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream s) {
  MUST(!asleep(to) && !asleep(from));
  VALID((on_host(to) || covered(to, size)) && (on_host(from) || covered(from, size)));
  return queue(s, (struct work){NULL, to, from, size, 1});
}

// The GPUs have no access to each other. So only a peer copy joins them, unless both sides are from cuMemAlloc.
static CUresult plain_copy(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream s) {
  struct mapping *a = find(to), *b = find(from);
  VALID(!a || !b || a->block->device == b->block->device || a->kind == OPENED || b->kind == OPENED || (a->kind == ALLOCATED && b->kind == ALLOCATED));
  return copy(to, from, size, s);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream s) {
  IN_CONTEXT;
  standin_copy_calls++;
  return plain_copy(to, from, size, s);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from, CUcontext from_context, size_t size, CUstream s) {
  IN_CONTEXT;
  VALID(find(to) && find(to)->block->device == to_context - contexts && find(from) && find(from)->block->device == from_context - contexts);
  return copy(to, from, size, s);
}

// A batch has no order, so this one goes backwards.
static CUresult batch(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, CUmemcpyAttributes *how, size_t *firsts, size_t kinds, CUstream s) {
  IN_CONTEXT;
  VALID((uintptr_t)s > 2 && kinds == 1 && count && !firsts[0] && how->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM && !how->flags);
  standin_copy_calls++;
  CUresult result = 0;
  while (count-- && !result) result = plain_copy(to[count], from[count], sizes[count] - flaw("bad-batch"), s);
  return result;
}

#undef cuMemcpyBatchAsync
CUresult cuMemcpyBatchAsync_v2(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, CUmemcpyAttributes *how, size_t *firsts,
                               size_t kinds, CUstream s) {
  MUST(driver_version() >= 13000);
  return batch(to, from, sizes, count, how, firsts, kinds, s);
}

CUresult cuMemcpyBatchAsync(CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count, CUmemcpyAttributes *how, size_t *firsts,
                            size_t kinds, size_t *failed, CUstream s) {
  MUST(driver_version() >= 12080);
  *failed = SIZE_MAX;
  return batch(to, from, sizes, count, how, firsts, kinds, s);
}

static int side(CUmemorytype type, const void *host, CUdeviceptr *address, size_t pitch, const CUDA_MEMCPY2D *c) {
  if (pitch < c->WidthInBytes || pitch > MAX_PITCH) return 0;
  if (type == CU_MEMORYTYPE_HOST) return on_host(*address = (CUdeviceptr)host);
  return type == CU_MEMORYTYPE_DEVICE && covered(*address, (c->Height - 1) * pitch + c->WidthInBytes);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *c, CUstream s) {
  IN_CONTEXT;
  struct work w = {NULL, c->dstDevice, c->srcDevice, c->WidthInBytes, c->Height, c->dstPitch, c->srcPitch};
  VALID(!c->srcXInBytes && !c->srcY && !c->dstXInBytes && !c->dstY && c->Height);
  VALID(side(c->dstMemoryType, c->dstHost, &w.to, c->dstPitch, c) && side(c->srcMemoryType, c->srcHost, &w.from, c->srcPitch, c));
  return queue(s, w);
}

CUresult cuStreamCreate(CUstream *s, unsigned flags) {
  IN_CONTEXT;
  VALID(flags == CU_STREAM_NON_BLOCKING); // the only kind that is modelled
  *s = calloc(1, sizeof **s), (*s)->next = streams, streams = *s;
  return 0;
}

// A capture records nothing here. It can only be spoilt.
CUresult cuStreamBeginCapture(CUstream s, CUstreamCaptureMode mode) { IN_CONTEXT; VALID((uintptr_t)s > 2); s->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE; return 0; }
CUresult cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus *status) { IN_CONTEXT; *status = named(s)->capture; return 0; }
CUresult cuGraphDestroy(CUgraph graph) { return 0; }

CUresult cuStreamEndCapture(CUstream s, CUgraph *graph) {
  IN_CONTEXT;
  int intact = s->capture == CU_STREAM_CAPTURE_STATUS_ACTIVE;
  s->capture = CU_STREAM_CAPTURE_STATUS_NONE;
  return intact ? 0 : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

#define NOT_CAPTURING(s) REFUSE(named(s)->capture, (named(s)->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED))

CUresult cuStreamQuery(CUstream s) { IN_CONTEXT; NOT_CAPTURING(s); return named(s)->first ? CUDA_ERROR_NOT_READY : 0; }
CUresult cuStreamSynchronize(CUstream s) { IN_CONTEXT; NOT_CAPTURING(s); wait_for(named(s), named(s)->queued); return 0; }

static void wait_for_all(void) {
  for (CUstream s = streams; s; s = s->next) wait_for(s, s->queued);
  if (depth) wait_for(named(NULL), named(NULL)->queued);
}

CUresult cuCtxSynchronize(void) { IN_CONTEXT; wait_for_all(); return 0; }

CUresult cuEventCreate(CUevent *event, unsigned flags) { IN_CONTEXT; *event = calloc(1, sizeof **event); return 0; }
CUresult cuEventRecord(CUevent event, CUstream s) { IN_CONTEXT; *event = (struct CUevent_st){named(s), named(s)->queued}; return 0; }
CUresult cuEventQuery(CUevent e) { STARTED; return e->stream && e->stream->done < e->after ? CUDA_ERROR_NOT_READY : 0; }
CUresult cuEventSynchronize(CUevent e) { STARTED; if (e->stream) wait_for(e->stream, e->after); return 0; }
CUresult cuEventDestroy(CUevent event) { STARTED; free(event); return 0; }
