package rdma

import (
	"monarch_rdma/internal/claim"
	"monarch_rdma/internal/plan"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/wire"
)

// Layout says where a tensor's elements lie within some memory, in bytes.
type Layout struct {
	Offset   int64 // of the element whose indexes are all zero
	ItemSize int64
	Shape    []int64
	Strides  []int64 // any of which may be negative, or in a source zero

	// Index, if not nil, picks and orders the steps along dimension Dim.
	Dim   int
	Index []int64
}

// ReadTensor adds a read from a layout within the buffer to one within dst,
// which has to have the same shape. It claims only the bytes that it writes.
func (a *Action) ReadTensor(dst []byte, to Layout, src Buffer, from Layout, options ...Option) error {
	return a.addCopies(wire.Read, []shard.Copy{{Buffer: &src.handle, Local: shard.Layout(to), Remote: shard.Layout(from)}}, dst, options)
}

// WriteTensor is the reverse of [Action.ReadTensor].
func (a *Action) WriteTensor(dst Buffer, to Layout, src []byte, from Layout, options ...Option) error {
	return a.addCopies(wire.Write, []shard.Copy{{Buffer: &dst.handle, Local: shard.Layout(from), Remote: shard.Layout(to)}}, src, options)
}

// addCopies adds an operation for each of the copies of one local tensor, or refuses them all.
func (a *Action) addCopies(kind wire.Kind, copies []shard.Copy, local []byte, options []Option) error {
	backing, err := backingOf(local, options)
	if err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	blocks := make([]plan.Bound, len(copies))
	for i := range copies {
		c := &copies[i]
		block := plan.Block{Index: a.count + i, Kind: kind, Memory: local, Backing: backing, Layout: (*plan.Layout)(&c.Local)}
		if err := a.manager.bind(&blocks[i], &block, plan.Source{Buffer: c.Buffer, Layout: (*plan.Layout)(&c.Remote)}); err != nil {
			return err
		}
	}
	if err := a.claimTensor(blocks, kind == wire.Read); err != nil {
		return err
	}
	for i := range blocks {
		a.addBlock(copies[i].Buffer.Owner, &blocks[i])
	}
	return nil
}

// claimTensor claims the elements of all the blocks, or of none. The caller holds a.mu.
func (a *Action) claimTensor(blocks []plan.Bound, writing bool) error {
	if writing && len(blocks) > 1 { // they must not race with each other either
		among := claim.NewSet()
		for i := range blocks {
			if err := among.ClaimAll(blocks[i].Footprints(), true); err != nil {
				return err
			}
		}
	}
	return a.claims.ClaimLazily(func() (all []stride.Footprint) {
		for i := range blocks {
			all = append(all, blocks[i].Footprints()...)
		}
		return all
	}, writing)
}
