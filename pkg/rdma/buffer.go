package rdma

import (
	"fmt"

	"monarch_rdma/internal/plan"
	"monarch_rdma/internal/wire"
)

// Buffer is a handle to memory that some process exposes. It is a small value,
// and holding it is the permission: guard its bytes as you would a password.
type Buffer struct{ handle wire.Handle }

// ParseBuffer reads a handle written by [Buffer.MarshalBinary] or by Python's
// RDMABuffer.to_bytes. It connects nothing.
func ParseBuffer(data []byte) (b Buffer, err error) {
	if err := b.handle.Parse(data); err != nil {
		return Buffer{}, err
	}
	return b, nil
}

// UnmarshalBinary is [ParseBuffer].
func (b *Buffer) UnmarshalBinary(data []byte) (err error) {
	if err = b.handle.Parse(data); err != nil {
		*b = Buffer{}
	}
	return err
}

// AppendBinary appends the handle's bytes.
func (b Buffer) AppendBinary(data []byte) ([]byte, error) {
	if b.handle.Owner == nil {
		return data, errZeroBuffer
	}
	return b.handle.Append(data), nil
}

// MarshalBinary returns the handle's bytes.
func (b Buffer) MarshalBinary() ([]byte, error) { return b.AppendBinary(make([]byte, 0, 192)) }

var errZeroBuffer = plan.ErrZeroBuffer

// Size is the buffer's length in bytes.
func (b Buffer) Size() int { return int(b.handle.Size) }

// ID tells the buffer from every other that its owner ever has. Slices share it.
func (b Buffer) ID() uint64 { return uint64(b.handle.ID) }

// Owner names the owning process as host:pid:instance.
func (b Buffer) Owner() string {
	if b.handle.Owner == nil {
		return "nobody"
	}
	return b.handle.Owner.String()
}

// ReadOnly reports whether the owner refuses writes.
func (b Buffer) ReadOnly() bool { return b.handle.Access&wire.Writable == 0 }

// Format prints a description without the key, whatever the verb.
func (b Buffer) Format(f fmt.State, _ rune) {
	_, _ = fmt.Fprintf(f, "buffer of %d bytes on %s", b.Size(), b.Owner())
}

// Slice returns a handle to the bytes from start up to stop, which shares the
// buffer's life and permission. It is a convenience and not a boundary: it
// carries the whole buffer's key.
func (b Buffer) Slice(start, stop int) (Buffer, error) {
	switch {
	case start < 0 || stop > b.Size() || start > stop:
		return Buffer{}, invalid("the range [%d:%d] is out of range for a buffer of %d bytes", start, stop, b.Size())
	case start == stop:
		return Buffer{}, invalid("the range [%d:%d] is empty, and a buffer cannot have size 0", start, stop)
	}
	b.handle.Offset += uint64(start)
	b.handle.Size = uint64(stop - start)
	b.handle.Access |= wire.View
	return b, nil
}
