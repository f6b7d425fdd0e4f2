package atomics

import (
	"context"
	"slices"

	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/route"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/usermem"
	"monarch_rdma/internal/wire"
)

// maxInCall is the most atomics that are applied within the call that starts them.
const maxInCall = 1024

// run is one transfer's atomics on one owner. Its methods are called under a hold.
type run struct {
	*Client
	transfer *transfer.Transfer
	allowed  wire.Routes
}

// start applies at once what this process can, and sends the rest.
func (r run) start(ops []Op) {
	var rest []Op
	for i := range ops {
		if op := &ops[i]; len(ops) > maxInCall || r.transfer.Aborted() || !r.applyHere(op) {
			rest = append(rest, *op)
		}
	}
	switch {
	case len(rest) == 0:
	case len(rest) <= wire.MaxAtomics && !r.transfer.Aborted() && r.mappable(rest) == nil:
		r.newRequest(rest).leaveForWaiter()
	default:
		r.inBackground(rest)
	}
}

// mappable returns the words that this process could map.
func (r run) mappable(ops []Op) (words []transport.Op) {
	for i := range ops {
		if ops[i].Offers&r.allowed&wire.Mapped != 0 {
			words = append(words, transport.Op{Remote: ops[i].Word})
		}
	}
	return words
}

// applyHere does an atomic with this process's CPU, if the word is in its own or in mapped
// memory. It reports whether the atomic has been settled.
func (r run) applyHere(op *Op) bool {
	// Check the destination first: once the atomic is applied, its old value cannot be had again.
	if op.GPU == nil && !usermem.Usable(op.Old, true) {
		r.settle(op, 0, 0, transport.ErrLocalMemory)
		return true
	}
	if server := r.own(); server != nil && r.routes.Peer.Fenced() {
		old, status := server.Apply(&op.Atomic)
		r.settle(op, wire.Memory, old, status.Err())
		return true
	}
	mapper := r.mapper(op, r.allowed)
	if mapper == nil {
		return false
	}
	old, applied := mapper.Atomic(op.Atomic)
	if applied {
		r.settle(op, wire.Memory, old, nil)
	}
	return applied
}

// mapper returns the connection that could map an atomic's word, or nil.
func (c *Client) mapper(op *Op, allowed wire.Routes) transport.Mapper {
	_, conn := c.routes.Best(route.Choice{Offers: op.Offers & wire.Mapped, Allowed: allowed})
	mapper, _ := conn.(transport.Mapper)
	return mapper
}

// inBackground maps what can be mapped and applies those atomics here, and sends the others.
func (r run) inBackground(ops []Op) {
	r.transfer.Spawn(func(ctx context.Context) []fault.Failure {
		// Errors in mapping do not matter: the owner applies whatever is not mapped.
		if words := r.mappable(ops); words != nil && ctx.Err() == nil {
			_, conn, _ := r.routes.Connect(ctx, route.Choice{Offers: wire.Mapped, Allowed: r.allowed})
			if mapper, ok := conn.(transport.Mapper); ok {
				mapper.Fetch(ctx, words)
			}
		}
		rest := slices.DeleteFunc(ops, func(op Op) bool { return ctx.Err() == nil && r.applyHere(&op) })
		for chunk := range slices.Chunk(rest, wire.MaxAtomics) {
			cause := context.Cause(ctx) // checked here, since newRequest sends regardless
			if cause == nil {
				r.newRequest(chunk).finish(ctx)
				continue
			}
			for i := range chunk {
				r.settle(&chunk[i], 0, 0, cause)
			}
		}
		return nil
	})
}

// settle stores an atomic's old value, or records its failure.
func (r run) settle(op *Op, over wire.Routes, old int64, err error) {
	if err == nil && op.Old != nil {
		if err = counter.Store(op.Old, op.GPU, old); err == nil {
			r.transfer.Progress().Done.Add(counter.WordSize)
		}
	}
	if err == nil {
		r.transfer.Count(over, 1, counter.WordSize)
		return
	}
	r.transfer.Hold()
	r.transfer.Release(r.transfer.Failure(op.Index, op.name(), r.routes.Peer.Owner, err))
}
