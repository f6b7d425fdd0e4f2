// Package elements copies between two strided views in this process, each on the
// host or on a GPU, and casts on the way.
package elements

import (
	"monarch_rdma/internal/cast"
	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/stride"
)

// View says where each element lies, and what it is.
type View struct {
	Memory   []byte
	GPU      *cuda.Device // nil on the host
	Offset   int64        // of the first element
	Strides  []int64      // in bytes. They may be negative, and a source's may be zero.
	ItemSize int64
	Type     cast.Type
}

// Dense returns the view of row-major elements on the host.
func Dense(memory []byte, shape []int64, itemSize int64, t cast.Type) View {
	return View{Memory: memory, Strides: stride.Dense(shape, itemSize).Strides, ItemSize: itemSize, Type: t}
}

// Contiguous returns the elements' bytes, if they lie on the host as in a [Dense] view.
func (v *View) Contiguous(shape []int64) ([]byte, bool) {
	if v.GPU != nil {
		return nil, false
	}
	return v.flat(shape)
}

// flat is Contiguous for a GPU too.
func (v *View) flat(shape []int64) ([]byte, bool) {
	size, dense := v.ItemSize, true
	for d := len(shape) - 1; d >= 0; d-- {
		dense = dense && (shape[d] == 1 || v.Strides[d] == size)
		size *= shape[d]
	}
	if size == 0 || !dense {
		return nil, size == 0
	}
	return v.Memory[v.Offset : v.Offset+size], true
}

func (v *View) layout() stride.View { return stride.View{Offset: v.Offset, Strides: v.Strides} }

// span returns the memory from the lowest element to the highest.
func (v *View) span(shape []int64) []byte {
	layout := v.layout()
	low, high, _ := layout.Bounds(shape, v.ItemSize)
	return v.Memory[low:high]
}
