package rdma

import (
	"fmt"
	"slices"

	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/wire"
)

// Array is a tensor in this process's memory.
type Array struct {
	Data   []byte // that all its elements lie in
	DType  string // as torch and numpy name it, such as "float32"
	Layout Layout // with no Index
	// If Whole is not nil, the array is the box at Origin of a tensor of that shape, which
	// is sharded over several processes.
	Whole, Origin []int64
	Backing       Backing // the allocation that Data lies in, if that is known
}

// NewArray describes data as a tensor whose last dimension is contiguous, with no gaps.
func NewArray(data []byte, dtype string, itemSize int64, shape ...int64) Array {
	strides, stride := make([]int64, len(shape)), itemSize
	for d := range slices.Backward(shape) {
		strides[d], stride = stride, stride*shape[d]
	}
	return Array{Data: data, DType: dtype, Layout: Layout{ItemSize: itemSize, Shape: shape, Strides: strides}}
}

func (a *Array) local() *shard.Local {
	return &shard.Local{DType: a.DType, Layout: shard.Layout(a.Layout), Whole: a.Whole, Origin: a.Origin}
}

// Tensor is a handle to a tensor of any shape, whose elements may lie in several owners.
// Like a [Buffer], it is the permission. It is the same as Python's TensorBuffer.
type Tensor struct{ tensor wire.Tensor }

var errZeroTensor = invalid("the Tensor is a zero value")

// ExposeTensor is [Manager.Expose] for an array. Drop its [Tensor.Buffers] to revoke it.
func (m *Manager) ExposeTensor(a Array, options ...ExposeOption) (Tensor, error) {
	if len(a.Data) == 0 { // it has no bytes, but its handle still needs an owner and a life
		a.Data, options = make([]byte, 1), append(slices.Clone(options), OnGPU(GPU{}))
	}
	// Checked before it is exposed, so that a mistake leaves nothing behind.
	tensor, err := a.local().Exposed(wire.Handle{Range: wire.Range{Size: uint64(len(a.Data))}, Owner: new(wire.Owner)})
	if err != nil {
		return Tensor{}, err
	}
	b, err := m.Expose(a.Data, options...)
	if err != nil {
		return Tensor{}, err
	}
	tensor.Shards[0].Buffer = b.handle
	return Tensor{tensor}, nil
}

// ParseTensor reads a handle written by [Tensor.MarshalBinary] or by Python's
// TensorBuffer.to_bytes. It connects nothing.
func ParseTensor(data []byte) (Tensor, error) {
	tensor, err := wire.ParseTensor(data)
	if err == nil && shard.Overlap(tensor.Shards) {
		err = invalid("the handle's shards overlap without being the same")
	}
	if err != nil {
		return Tensor{}, err
	}
	return Tensor{tensor}, nil
}

// UnmarshalBinary is [ParseTensor].
func (t *Tensor) UnmarshalBinary(data []byte) (err error) {
	*t, err = ParseTensor(data)
	return err
}

// MarshalBinary returns the handle's bytes.
func (t Tensor) MarshalBinary() ([]byte, error) {
	if t.tensor.Shards == nil {
		return nil, errZeroTensor
	}
	return t.tensor.Append(nil), nil
}

// DType is as an [Array]'s.
func (t Tensor) DType() string { return t.tensor.DType }

// ItemSize is an element's length in bytes.
func (t Tensor) ItemSize() int64 { return t.tensor.ItemSize }

// FromNumpy reports whether a Python owner exposed it as a numpy array.
func (t Tensor) FromNumpy() bool { return t.tensor.Numpy }

// Shape is that of the whole tensor.
func (t Tensor) Shape() []int64 { return slices.Clone(t.tensor.Shape) }

// Buffers returns those that its elements lie in.
func (t Tensor) Buffers() []Buffer {
	buffers := make([]Buffer, len(t.tensor.Shards))
	for i := range buffers {
		buffers[i] = Buffer{t.tensor.Shards[i].Buffer}
	}
	return buffers
}

// Format prints a description without the keys, whatever the verb.
func (t Tensor) Format(f fmt.State, _ rune) {
	_, _ = fmt.Fprintf(f, "tensor of %s%v in %d shards", wire.Printable(t.DType()), t.tensor.Shape, len(t.tensor.Shards))
}

// Slice returns a handle to the steps from start up to stop along one dimension.
// It shares the tensor's life and permission.
func (t Tensor) Slice(dim int, start, stop int64) (Tensor, error) {
	shape := t.tensor.Shape
	if dim < 0 || dim >= len(shape) || start < 0 || start > stop || stop > shape[dim] {
		return Tensor{}, invalid("the range [%d:%d] along dim %d is out of range for a tensor of shape %v", start, stop, dim, shape)
	}
	picks := shard.Box(make([]int64, len(shape)), shape)
	picks[dim].Start, picks[dim].Count = start, stop-start
	view, err := shard.View(&t.tensor, picks)
	return Tensor{view}, err
}

// Indexes pairs steps along one dimension of an array and a tensor. A nil list is every
// step in order, and negative numbers count from the end.
type Indexes struct {
	Dim           int
	Local, Remote []int64
}

// ReadArray adds a read of a tensor into an array of the same shape and dtype, or into its
// box of that shape. With indexes, it gathers only those steps. Each shard that is read
// counts as an operation. On an error the action is as it was.
func (a *Action) ReadArray(dst Array, src Tensor, indexes *Indexes) error {
	return a.addArray(wire.Read, &src.tensor, &dst, indexes)
}

// WriteArray is the reverse of [Action.ReadArray]. It writes every replica of a shard.
func (a *Action) WriteArray(dst Tensor, src Array, indexes *Indexes) error {
	return a.addArray(wire.Write, &dst.tensor, &src, indexes)
}

func (a *Action) addArray(kind wire.Kind, remote *wire.Tensor, local *Array, indexes *Indexes) (err error) {
	var copies []shard.Copy
	switch choice := a.manager.choice(); {
	case remote.Shards == nil:
		err = errZeroTensor
	case indexes == nil:
		copies, err = shard.Copies(kind, remote, local.local(), choice)
	default:
		copies, err = shard.IndexedCopies(kind, remote, local.local(), shard.Indexes(*indexes), choice)
	}
	if err != nil {
		return err
	}
	return a.addCopies(kind, copies, local.Data, []Option{Within(local.Backing)})
}

// choice says which of a tensor's replicas this process reads.
func (m *Manager) choice() shard.Choice {
	return shard.Choice{Seed: m.seed, Near: func(owner *wire.Owner) bool { return m.link(owner).SameSite() }}
}
