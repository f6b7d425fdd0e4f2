package replica

import (
	"errors"
	"slices"

	"github.com/zeebo/xxh3"

	"monarch_rdma/internal/delta"
	"monarch_rdma/internal/elements"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/usermem"
	"monarch_rdma/internal/wire"
)

var errWrongBytes = errors.New("a block does not have the owner's hash")

// land puts a block that has arrived into the store. One that has come by way of another replica is checked.
// One that is straight from its owner is right if the replica is still inside the gate when it leaves.
func (f *fill) land(it *item) error {
	bytes := it.read
	switch {
	case it.answer.Form == wire.Patch:
		return f.landPatch(it)
	case it.answer.Form == wire.Inline:
		bytes = it.answer.Data
	case bytes == nil && it.peer == nil:
		return nil
	case bytes == nil:
		if bytes, ok := f.target.inPlace(it.block); ok {
			return touch(bytes, it.check)
		}
		return f.target.withCopy(it.block, it.check)
	case it.peer == nil:
		return f.landUncast(it)
	}
	if it.hashed {
		if err := it.check(bytes); err != nil {
			return err
		}
	}
	return it.copy(f.target.view(it.block), it.dense(bytes))
}

func (it *item) check(bytes []byte) error {
	if xxh3.Hash(bytes) != it.answer.Hash {
		return errWrongBytes
	}
	return nil
}

// landUncast is for a block that has been read in the owner's dtype.
func (f *fill) landUncast(it *item) error {
	from := elements.Dense(it.read, it.shape, it.fromSize, it.casts.from)
	if c := it.casts; c.via != c.from && c.via != c.to {
		s := takeScratch()
		defer s.give()
		between := it.dense(s.Bytes)
		if err := it.copy(between, from); err != nil {
			return err
		}
		from = between
	}
	return it.copy(f.target.view(it.block), from)
}

// landPatch checks the result and not the patch, so it notices a base that has been changed.
func (f *fill) landPatch(it *item) error {
	patch := func(bytes []byte) error {
		if delta.Apply(bytes, it.answer.Data, int(it.viaSize)) != nil {
			return errWrongBytes
		}
		return it.check(bytes)
	}
	if bytes, ok := f.target.inPlace(it.block); ok && f.base == f.target {
		return touch(bytes, patch)
	}
	return f.base.withCopy(it.block, func(bytes []byte) error {
		if err := patch(bytes); err != nil {
			return err
		}
		return it.copy(f.target.view(it.block), it.dense(bytes))
	})
}

// touch calls f with a user's memory, which has just been read into or has passed [store.usable].
func touch(bytes []byte, f func([]byte) error) (err error) {
	if usermem.TouchUsable(func() { err = f(bytes) }) != nil {
		return transport.ErrLocalMemory
	}
	return err
}

// usable asks the kernel about both ends of each memory that the CPU may patch.
func (s *store) usable() bool {
	return !slices.ContainsFunc(s.memories, func(m session.Memory) bool { return m.Backing.Device() == nil && !usermem.Usable(m.Bytes, true) })
}

// withCopy calls f with a copy of one of the store's blocks, as it travels.
func (s *store) withCopy(b *block, f func([]byte) error) error {
	own := takeScratch()
	defer own.give()
	bytes := own.Bytes[:b.size()]
	if err := b.copy(b.dense(bytes), s.view(b)); err != nil {
		return err
	}
	return f(bytes)
}
