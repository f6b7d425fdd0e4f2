package replica

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/chain"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/wire"
)

// maxRelayed is how many bytes of patches a replica keeps for those behind it. One that is
// further behind takes its patches from the owner.
const maxRelayed = 16 << 20

// An offer is the blocks of one round that a replica has so far, for other replicas.
//
// Nothing keeps them as they are: the user may change them, and the next fill overwrites
// them. A replica that takes one checks it against the owner's hash.
type offer struct {
	host    Host
	round   uint64
	ranks   []rank      // the first one's owner keeps the round
	report  wire.Report // what stays the same in each
	plan    *plan
	where   int
	exposed *exposed

	taken atomic.Bool // another replica has asked for blocks

	mu       sync.Mutex
	blocks   []offered
	unhashed []int // the blocks that have landed with no hash, and whose hashes have not been asked for
	hashers  int   // goroutines that are asking
	patched  []int // the blocks whose patches are kept, oldest first
	kept     int
	changed  chan struct{} // closed by the next change, or nil if nobody waits
	ended    bool
}

type offered struct {
	ready bool // it has landed, and its hash is known
	// hasPatch is set if it came as a patch. That is nil once it has been let go.
	hasPatch bool
	hash     uint64
	patch    []byte
}

func (o *offer) add(items []*item) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.ended {
		return
	}
	for _, it := range items {
		o.blocks[it.index] = offered{ready: it.hashed, hasPatch: it.relayed != nil, hash: it.answer.Hash}
		if !it.hashed {
			o.unhashed = append(o.unhashed, it.index)
		}
		if it.relayed != nil { // copied, or it would keep its whole reply alive
			o.blocks[it.index].patch, o.patched, o.kept = slices.Clone(it.relayed), append(o.patched, it.index), o.kept+len(it.relayed)
		}
	}
	for ; o.kept > maxRelayed; o.patched = o.patched[1:] {
		oldest := &o.blocks[o.patched[0]]
		o.kept, oldest.patch = o.kept-len(oldest.patch), nil
	}
	o.startHashers()
	o.wake()
}

// wake is called with mu held.
func (o *offer) wake() {
	if o.changed != nil {
		close(o.changed)
		o.changed = nil
	}
}

func (o *offer) end() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.ended, o.blocks, o.patched, o.unhashed = true, nil, nil, nil
	o.wake()
}

// await returns some blocks once all are ready, or none if that takes long. It reports false if the offer has ended.
func (o *offer) await(ctx context.Context, indexes []int) (blocks []offered, waited, ok bool) {
	var expired <-chan time.Time
	for {
		o.mu.Lock()
		for !o.ended && len(blocks) < len(indexes) && o.blocks[indexes[len(blocks)]].ready {
			blocks = append(blocks, o.blocks[indexes[len(blocks)]])
		}
		if o.changed == nil {
			o.changed = make(chan struct{})
		}
		ended, changed := o.ended, o.changed
		o.mu.Unlock()
		if ended || len(blocks) == len(indexes) {
			return blocks, waited, !ended
		}
		if !waited {
			waited, expired = true, time.After(chain.Interval)
		}
		select {
		case <-changed:
		case <-expired:
			return nil, true, true
		case <-ctx.Done():
			return nil, true, false
		}
	}
}

// answer is the reply to a [wire.Take].
func (o *offer) answer(ctx context.Context, s *Server, request *wire.Take) (wire.Status, []byte) {
	indexes, size := make([]int, len(request.IDs)), int64(0)
	for i, id := range request.IDs {
		index, ok := o.plan.byID[id]
		if !ok {
			return wire.BadRequest, nil
		}
		indexes[i], size = index, size+o.plan.blocks[index].size()
	}
	if len(indexes) > wire.MaxBlocks || size > wire.MaxBlockBytes {
		return wire.BadRequest, nil
	}
	o.noteTaker()
	landed, waited, ok := o.await(ctx, indexes)
	if !ok {
		return wire.Unknown, nil
	}
	reply := wire.Blocks{Waited: waited, All: make([]wire.Block, len(landed))}
	defer func() {
		for i := range reply.All {
			if reply.All[i].Form == wire.Inline {
				wire.FreeBody(reply.All[i].Data)
			}
		}
	}()
	for i, have := range landed {
		b, answer := &o.plan.blocks[indexes[i]], &reply.All[i]
		answer.Hash = have.hash
		switch patch := request.Patches && have.hasPatch; {
		case patch && have.patch != nil:
			answer.Form, answer.Data = wire.Patch, have.patch
		case patch, !b.casts.reversible(), b.casts.via != b.casts.to && (!request.Inline || !s.mayInline()):
			answer.Form = wire.Absent
		default:
			if status := o.locate(s, b, request.Carry && s.mayInline(), answer); status != wire.OK {
				return status, nil
			}
		}
	}
	return wire.OK, reply.Encode()
}

// locate says where a block lies. With carry, or if it is held in another dtype than it
// travels in, it goes in the answer instead.
func (o *offer) locate(s *Server, b *block, carry bool, answer *wire.Block) wire.Status {
	memory := 0
	if o.where == inState {
		memory = b.Target
	}
	buffer, ok := o.exposed.buffer(memory)
	if !ok {
		return wire.Unknown
	}
	view := wire.BlockView{Offset: b.offsets[o.where], Shape: b.shape, Strides: b.strides[o.where]}
	if carry || b.casts.via != b.casts.to {
		answer.Form, answer.Data = wire.Inline, wire.NewBody(int(b.size()))
		held := wire.OwnedBlock{BlockView: view, ItemSize: b.toSize, From: uint8(b.casts.to), To: uint8(b.casts.via)}
		return s.withBlock(&buffer.Range, &held, answer.Data, func(bytes []byte) { copy(answer.Data, bytes) })
	}
	if isDense(&view, b.toSize) {
		view.Shape, view.Strides = nil, nil
	}
	answer.Form, answer.Buffer, answer.BlockView = wire.Located, buffer, view
	return wire.OK
}

func isDense(v *wire.BlockView, itemSize int64) bool {
	for d, n := range slices.Backward(v.Shape) {
		if n > 1 && v.Strides[d] != itemSize {
			return false
		}
		itemSize *= n
	}
	return true
}

// exposed is a store's memories as read-only buffers, each made when it is first asked for.
// They last from round to round, so that a device registers each once.
type exposed struct {
	mu       sync.Mutex
	host     Host
	memories []session.Memory // nil once it has been withdrawn
	buffers  map[int]wire.Handle
}

func (e *exposed) buffer(memory int) (wire.Handle, bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.memories == nil {
		return wire.Handle{}, false
	}
	buffer, ok := e.buffers[memory]
	if !ok {
		var err error
		if buffer, err = e.host.Expose(e.memories[memory].Bytes, e.memories[memory].Backing.Device()); err != nil {
			return buffer, false
		}
		e.buffers[memory] = buffer
	}
	return buffer, true
}

// withdraw returns the buffers, and makes no more.
func (e *exposed) withdraw() (buffers []wire.BufferID) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, buffer := range e.buffers {
		buffers = append(buffers, buffer.ID)
	}
	e.memories, e.buffers = nil, nil
	return buffers
}
