package rdma

import (
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
)

func TestBlockTransferIsASmallAllocation(t *testing.T) {
	assert.LessOrEqual(t, unsafe.Sizeof(blockTransfer{}), uintptr(512))
}
