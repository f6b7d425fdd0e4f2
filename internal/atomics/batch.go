// Package atomics runs a holder's atomics and signals within a transfer. It applies each with
// this process's CPU if the word is in its own or in mapped memory, and otherwise sends it to the
// owner's [counter.Server].
package atomics

import (
	"encoding/binary"
	"slices"

	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/usermem"
	"monarch_rdma/internal/wire"
)

// Op is one atomic.
type Op struct {
	wire.Atomic
	Index  int // its place in the user's action
	Offers wire.Routes
	Old    []byte       // where the old value goes, or nil for a signal
	GPU    *cuda.Device // that Old is on, or nil
}

func (op *Op) name() string {
	switch {
	case op.Old == nil:
		return "signal"
	case op.Swaps:
		return "compare_and_swap"
	}
	return "fetch_add"
}

// Batch is atomics sorted by owner, which can be run any number of times. The zero value is
// empty, and the user supplies the lock.
type Batch struct {
	groups []group
	places map[*Client]int // of all groups but the first, so that the usual batch needs no map
}

type group struct {
	client *Client
	ops    []Op // only ever appended to
}

// Add adds an atomic on the first word of a buffer, which is that client's owner's.
func (b *Batch) Add(client *Client, buffer *wire.Handle, op Op) {
	op.Word, op.Offers = buffer.Range, buffer.Offers
	op.Word.Size = counter.WordSize
	g := b.group(client)
	g.ops = append(g.ops, op)
}

func (b *Batch) group(client *Client) *group {
	if len(b.groups) == 0 {
		b.groups = append(b.groups, group{client: client})
	}
	if b.groups[0].client == client {
		return &b.groups[0]
	}
	place, ok := b.places[client]
	if !ok {
		if b.places == nil {
			b.places = map[*Client]int{}
		}
		place = len(b.groups)
		b.groups, b.places[client] = append(b.groups, group{client: client}), place
	}
	return &b.groups[place]
}

// Empty reports whether nothing has been added.
func (b Batch) Empty() bool { return len(b.groups) == 0 }

// Size returns that of its words together.
func (b Batch) Size() (size int64) {
	for i := range b.groups {
		size += int64(len(b.groups[i].ops)) * counter.WordSize
	}
	return size
}

// Snapshot returns a batch that later additions to this one do not change. It can only be run.
func (b Batch) Snapshot() Batch { return Batch{groups: slices.Clone(b.groups)} }

// Try applies a batch of one atomic within the call, if its word is mapped here. It reports
// whether it has. An error means that it has, but could not store the old value.
func (b Batch) Try(allowed wire.Routes) (applied bool, err error) {
	if len(b.groups) != 1 || len(b.groups[0].ops) != 1 {
		return false, nil
	}
	op := &b.groups[0].ops[0]
	mapper := b.groups[0].client.mapper(op, allowed)
	if mapper == nil || op.GPU != nil || !usermem.Usable(op.Old, true) {
		return false, nil
	}
	old, applied := mapper.Atomic(op.Atomic)
	if applied && usermem.TouchUsable(func() { binary.NativeEndian.PutUint64(op.Old, uint64(old)) }) != nil {
		err = transport.ErrLocalMemory
	}
	return applied, err
}

// Start starts every atomic as work of t, and never waits for an owner. If t has been aborted,
// they fail and nothing is sent. The caller has a hold on t.
func (b Batch) Start(t *transfer.Transfer, allowed wire.Routes) {
	for _, g := range b.groups {
		run{g.client, t, allowed}.start(g.ops)
	}
}
