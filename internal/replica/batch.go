package replica

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/session"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// A batch is blocks that are next to each other in a plan, and are brought together.
type batch struct {
	items       []item
	size        int64
	scratchSize int64 // of those that cannot be read straight into the store
	scratch     *scratch
}

func (b *batch) scratches() int { return int(min(b.scratchSize, 1)) }

// An item is one block on its way.
type item struct {
	*block
	index      int
	peer       *peer // nil if it comes from its owner
	patch      bool  // a patch will do
	hasScratch bool
	scratchAt  int64

	answer wire.Block
	hashed bool // the answer has the owner's hash
	// relayed is its patch, for other replicas. It is kept even if it did not fit here.
	relayed []byte
	// read is where it has been read to, or nil if that is the store.
	read []byte
}

// readsInPlace reports whether a block can be read straight into the store.
func (f *fill) readsInPlace(it *item) bool {
	switch {
	case it.scattered[f.target.where]:
		return false
	case it.peer == nil:
		return it.casts == casts{}
	}
	return it.casts.via == it.casts.to && f.target.memoryOf(it.move).Backing.Device() == nil // where it can be hashed
}

// narrowed reports whether the owner is to cast a block, and send it in its reply.
func (f *fill) narrowed(it *item) bool { return it.viaSize < it.fromSize && f.ranks[it.rank].byTCP }

// A lane is blocks that take one request, or that need none.
type lane struct {
	peer  *peer
	rank  int // whose owner is asked, or -1
	patch bool
}

func (f *fill) laneOf(it *item) lane {
	if it.peer != nil || !f.offer.hasTakers() && !it.patch && !f.narrowed(it) {
		return lane{it.peer, -1, it.patch}
	}
	return lane{nil, it.rank, false}
}

func (f *fill) take(ctx context.Context, b *batch) error {
	if b.scratchSize > 0 {
		b.scratch = takeScratch()
		defer b.scratch.give()
	}
	items := make([]*item, len(b.items))
	for i := range items {
		items[i] = &b.items[i]
	}
	return f.takeItems(ctx, b, items)
}

// takeItems cuts some blocks into requests, and runs those side by side.
func (f *fill) takeItems(ctx context.Context, b *batch, items []*item) error {
	type request struct {
		lane
		items []*item
		size  int64
	}
	var requests []*request
	open := map[lane]*request{}
	for _, it := range items {
		l := f.laneOf(it)
		r, limited := open[l], l.peer != nil || l.rank >= 0
		if r == nil || limited && (len(r.items) == wire.MaxBlocks || r.size+it.size() > wire.MaxBlockBytes) {
			r = &request{lane: l}
			open[l], requests = r, append(requests, r)
		}
		r.items, r.size = append(r.items, it), r.size+it.size()
	}
	if len(requests) == 1 {
		return f.takeLane(ctx, b, requests[0].lane, requests[0].items)
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, r := range requests {
		group.Go(func() (err error) {
			defer panics.Catch(&err)
			return f.takeLane(ctx, b, r.lane, r.items)
		})
	}
	return group.Wait()
}

// takeLane asks for some blocks, reads those that the answer does not carry, and puts them in the store.
func (f *fill) takeLane(ctx context.Context, b *batch, l lane, items []*item) error {
	reply, err := f.ask(ctx, l, items, b.size <= maxCarried)
	if err == nil {
		defer wire.FreeBody(reply.body)
		err = f.accept(ctx, l, &reply, items)
	}
	if err != nil {
		return l.peer.blame(ctx, err)
	}
	if err := f.read(ctx, b, l.peer, items); err != nil {
		return l.peer.blame(ctx, err)
	}
	var landed, again []*item
	for _, it := range items {
		if it.answer.Form == wire.Absent {
			it.peer, again = nil, append(again, it)
			continue
		}
		switch err := f.land(it); {
		case err == nil:
			landed = append(landed, it)
		case !errors.Is(err, errWrongBytes):
			return err
		case it.answer.Form == wire.Patch: // what was here was not the base
			it.patch, again = false, append(again, it)
		default:
			return l.peer.blame(ctx, err)
		}
	}
	if landed != nil {
		f.landed(landed)
	}
	if again == nil {
		return nil
	}
	return f.takeItems(ctx, b, again)
}

// An answer is a reply, with the body that its data are part of.
type answer struct {
	wire.Blocks
	body []byte
}

func parseAnswer(body []byte) (answer, error) {
	blocks, err := wire.ParseBlocks(body)
	return answer{blocks, body}, err
}

func (a *answer) checkCount(asked int) error {
	if len(a.All) != asked {
		return fmt.Errorf("%w: %d blocks in answer to %d", wire.ErrProtocol, len(a.All), asked)
	}
	return nil
}

// ask has the bytes of a small batch come in the reply, where that is allowed.
func (f *fill) ask(ctx context.Context, l lane, items []*item, small bool) (answer, error) {
	switch {
	case l.peer != nil:
		return f.askPeer(ctx, l, items, small)
	case l.rank >= 0:
		return f.askOwner(ctx, &f.ranks[l.rank], items, small)
	}
	f.noteStarved(false)
	return answer{Blocks: wire.Blocks{All: make([]wire.Block, len(items))}}, nil
}

// accept gives each item its part of a reply.
func (f *fill) accept(ctx context.Context, l lane, reply *answer, items []*item) error {
	if err := reply.checkCount(len(items)); err != nil {
		return err
	}
	var inline int64
	for i, it := range items {
		it.answer, it.read, inline = reply.All[i], nil, inline+int64(len(reply.All[i].Data))
		it.hashed = f.offer != nil && (l.peer != nil || l.rank >= 0)
		if !it.answerFits() {
			return fmt.Errorf("%w: a block in a form that was not asked for", wire.ErrProtocol)
		}
		if it.answer.Form == wire.Patch {
			it.relayed = it.answer.Data
		}
	}
	if inline > 0 {
		f.host.CountInline(ctx, inline)
		f.count(l.peer, inline)
	}
	return nil
}

func (it *item) answerFits() bool {
	switch a := &it.answer; a.Form {
	case wire.AsAsked:
		return it.peer == nil
	case wire.Located:
		return it.peer != nil && (len(a.Shape) == 0 || shard.Elements(a.Shape) == it.elements)
	case wire.Inline:
		return int64(len(a.Data)) == it.size()
	case wire.Patch:
		return it.patch
	}
	return it.peer != nil
}

func (f *fill) bufferOf(it *item) *wire.Handle {
	if snapshot := f.ranks[it.rank].snapshot; snapshot != nil {
		return snapshot
	}
	return it.buffer
}

// maxCarried is the most bytes that are better copied into a reply than read in a second round trip.
const maxCarried = 512 << 10

func (f *fill) askOwner(ctx context.Context, r *rank, items []*item, small bool) (answer, error) {
	carry := r.byTCP && small
	request := wire.Prepare{Hash: f.offer != nil, Blocks: make([]wire.OwnedBlock, len(items))}
	for i, it := range items {
		request.Blocks[i] = it.owned(f.bufferOf(it))
		request.Blocks[i].Inline = f.narrowed(it) || carry
		if it.patch {
			request.Blocks[i].Base = r.base
		}
	}
	began := time.Now()
	body, err := call(ctx, f.host.Blocks(r.owner), wire.PrepareMethod, request.Append(nil))
	if err != nil {
		return answer{}, err
	}
	f.noteStarved(false)
	f.noteRoundTrip(began)
	return parseAnswer(body)
}

func (f *fill) askPeer(ctx context.Context, l lane, items []*item, small bool) (answer, error) {
	request := wire.Take{Contact: l.peer.Contact.Range, Round: f.offer.round, Patches: l.patch, Inline: f.inline, IDs: make([]wire.BlockID, 0, len(items))}
	request.Carry = f.inline && small && l.peer.Contact.Owner.Site != f.offer.report.Host
	for _, it := range items {
		request.IDs = append(request.IDs, it.id)
	}
	for encoded, waited := request.Append(nil), false; ; waited = true {
		body, err := call(ctx, l.peer.client, wire.TakeMethod, encoded)
		if err != nil {
			return answer{}, err
		}
		reply, err := parseAnswer(body)
		if f.noteStarved(waited || reply.Waited); err != nil || len(reply.All) > 0 || !reply.Waited {
			return reply, err
		}
	}
}

func (f *fill) noteStarved(starved bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.starved = starved
}

func (f *fill) noteRoundTrip(began time.Time) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pace.RoundTrip(time.Since(began))
}

// call sends a request again if its stream is cut.
func call(ctx context.Context, client *link.Client, method wire.Method, body []byte) ([]byte, error) {
	for backoff := new(link.Backoff); ; {
		if err := backoff.Wait(ctx); err != nil {
			return nil, err
		}
		caller, err := client.Connect(ctx)
		var reply []byte
		if err == nil {
			reply, err = caller.Call(ctx, method, body)
		}
		if !errors.Is(err, link.ErrHungUp) {
			return reply, err
		}
	}
}

// peerPatience is how long a read from another replica may take, though that still answers requests.
const peerPatience = 10 * time.Second

// read moves the blocks whose answers say where they lie.
func (f *fill) read(ctx context.Context, b *batch, from *peer, items []*item) error {
	var reads []read
	var bytes int64
	for _, it := range items {
		if it.answer.Form != wire.AsAsked && it.answer.Form != wire.Located {
			continue
		}
		r := f.readOf(b, it)
		if bytes += it.elements * r.Remote.ItemSize; len(reads) == 0 || !reads[len(reads)-1].extend(&r) {
			reads = append(reads, r)
		}
	}
	if reads == nil {
		return nil
	}
	transfer := f.host.NewBatch()
	defer transfer.Release()
	for i := range reads {
		if err := transfer.Add(wire.Read, []shard.Copy{reads[i].Copy}, reads[i].memory); err != nil {
			return err
		}
	}
	if from != nil {
		var stop context.CancelFunc
		ctx, stop = context.WithTimeout(ctx, peerPatience)
		defer stop()
	}
	err := transfer.Run(ctx)
	if err == nil {
		f.count(from, bytes)
	}
	return err
}

type read struct {
	shard.Copy
	memory session.Memory
	piece  *piece
}

func layout(view stride.View, shape []int64, itemSize int64) shard.Layout {
	return shard.Layout{Offset: view.Offset, ItemSize: itemSize, Shape: shape, Strides: view.Strides}
}

func (f *fill) readOf(b *batch, it *item) read {
	r := read{piece: it.piece}
	r.Buffer, r.Remote = f.bufferOf(it), layout(it.view(inOwner), it.shape, it.fromSize)
	if a := &it.answer; a.Form == wire.Located {
		a.Buffer.Owner = it.peer.Contact.Owner
		if len(a.Shape) == 0 {
			a.Shape, a.Strides = it.shape, stride.Dense(it.shape, it.viaSize).Strides
		}
		r.Buffer, r.Remote = &a.Buffer, layout(stride.View{Offset: a.Offset, Strides: a.Strides}, a.Shape, it.viaSize)
	}
	shape, itemSize := r.Remote.Shape, r.Remote.ItemSize
	if f.readsInPlace(it) && slices.Equal(shape, it.shape) {
		r.memory, r.Local = f.target.memoryOf(it.move), layout(it.view(f.target.where), shape, itemSize)
		return r
	}
	r.Local = layout(stride.Dense(shape, itemSize), shape, itemSize)
	if it.hasScratch {
		r.memory, r.Local.Offset = b.scratch.Memory, it.scratchAt
	} else { // its source has changed, or has split its dimensions otherwise
		r.memory.Bytes = make([]byte, it.elements*itemSize)
	}
	it.read = r.memory.Bytes[r.Local.Offset:][:it.elements*itemSize]
	return r
}

// extend makes a read take in the next, if that goes on from it on both sides.
func (r *read) extend(next *read) bool {
	follows := func(a, b *shard.Layout) bool {
		return b.Offset == a.Offset+a.Shape[0]*a.Strides[0] && slices.Equal(a.Strides, b.Strides) && slices.Equal(a.Shape[1:], b.Shape[1:])
	}
	if r.piece != next.piece || r.Buffer.Range != next.Buffer.Range || transport.AddressOf(r.memory.Bytes) != transport.AddressOf(next.memory.Bytes) ||
		!follows(&r.Local, &next.Local) || !follows(&r.Remote, &next.Remote) {
		return false
	}
	shape := slices.Clone(r.Local.Shape)
	shape[0] += next.Local.Shape[0]
	r.Local.Shape, r.Remote.Shape = shape, shape
	return true
}
