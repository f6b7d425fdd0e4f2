package cuda

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"monarch_rdma/internal/abitest"
)

func TestDeclarationsMatchTheRealHeader(t *testing.T) {
	abitest.Need(t, "#include <cuda.h>", "cuda.h is not on CPATH: scripts/test finds torch's")
	// A name that the header turns into another is of an older ABI.
	const signatures = `#include <cuda.h>
#include "functions.h"
#define TEXT(name) #name
#define CHECK(name, parameters, arguments) \
  _Static_assert(__builtin_types_compatible_p(__typeof__(name), CUresult parameters), #name); \
  _Static_assert(sizeof(#name) == sizeof(TEXT(name)), #name " has a newer version");
CUDA_FUNCTIONS(CHECK)
#if CUDA_VERSION >= 13000
CHECK(cuMemcpyBatchAsync_v2, BATCH_13, )
#endif
_Static_assert(sizeof(CUresult) + sizeof(CUdevice) + sizeof(CUpointer_attribute) + sizeof(CUstreamCaptureMode) + sizeof(CUstreamCaptureStatus) == 20, "numbers");
_Static_assert(sizeof(CUdeviceptr) + sizeof(CUmemGenericAllocationHandle) + sizeof(CUcontext) + sizeof(CUstream) == 32, "handles");`
	assert.Greater(t, abitest.Compare(t, signatures), 50)
}
