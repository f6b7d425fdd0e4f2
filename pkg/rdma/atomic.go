package rdma

import (
	"context"
	"slices"

	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/usermem"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/shm"
)

// FetchAdd adds an atomic addition to the first 8 bytes of the buffer, which
// have to be aligned. The old value goes to the first 8 bytes of dst, in the
// machine's byte order. An atomic is applied at most once, and is atomic among
// all holders on all routes.
func (a *Action) FetchAdd(src Buffer, dst []byte, add int64, options ...Option) error {
	return a.addAtomic(&src.handle, dst, wire.Atomic{Operand: add}, options)
}

// CompareAndSwap is [Action.FetchAdd] for an atomic that stores swap if the old
// value equals compare.
func (a *Action) CompareAndSwap(src Buffer, dst []byte, compare, swap int64, options ...Option) error {
	return a.addAtomic(&src.handle, dst, wire.Atomic{Swaps: true, Operand: swap, Compare: compare}, options)
}

// atomics is those of an action that go to one owner.
type atomics struct {
	peer *peer
	all  []atomicOp
}

// atomicsKey names one owner's place in an action's atomics, or in its signals.
type atomicsKey struct {
	list *[]atomics
	peer *peer
}

type atomicOp struct {
	wire.Atomic
	offers wire.Routes
	dst    []byte       // nil for a signal
	gpu    *cuda.Device // dst's
	index  int
}

func (op *atomicOp) name() string {
	switch {
	case op.dst == nil:
		return "signal"
	case op.Swaps:
		return "compare_and_swap"
	}
	return "fetch_add"
}

func (a *Action) addAtomic(h *wire.Handle, dst []byte, op wire.Atomic, options []Option) error {
	backing, err := backingOf(dst, options)
	switch {
	case err != nil:
		return err
	case h.Owner == nil:
		return errZeroBuffer
	case h.Access&wire.Writable == 0:
		return invalid("cannot do an atomic on a read-only buffer")
	case h.Size < counter.WordSize || len(dst) < counter.WordSize:
		return invalid("an atomic needs 8 bytes on each side, but the buffer has %d and the destination %d", h.Size, len(dst))
	case (uint64(h.Access.Skew())+h.Offset)%counter.WordSize != 0:
		return invalid("an atomic needs memory that is 8-byte aligned, and this buffer starts %d bytes past that",
			(uint64(h.Access.Skew())+h.Offset)%counter.WordSize)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	dst = dst[:counter.WordSize]
	if err := a.claims.claim(spanOf(dst), true); err != nil {
		return err
	}
	a.appendAtomic(&a.atomics, h, dst, backing.Device(), op)
	return nil
}

// appendAtomic is called with a.mu held.
func (a *Action) appendAtomic(to *[]atomics, h *wire.Handle, dst []byte, gpu *cuda.Device, op wire.Atomic) {
	p := a.manager.peer(h.Owner)
	at := 0 // the first owner is not in the index, so that most actions need none
	if len(*to) == 0 {
		*to = append(*to, atomics{peer: p})
	} else if (*to)[0].peer != p {
		at = a.placeOf(atomicsKey{to, p})
	}
	op.Word = h.Range
	op.Word.Size = counter.WordSize
	(*to)[at].all = append((*to)[at].all, atomicOp{op, h.Offers, dst, gpu, a.count})
	a.count++
}

// placeOf finds or adds an owner that is not the first of its list. The caller holds a.mu.
func (a *Action) placeOf(key atomicsKey) int {
	if a.atomicsIndex == nil {
		a.atomicsIndex = map[atomicsKey]int{}
	}
	at, ok := a.atomicsIndex[key]
	if !ok {
		at, *key.list = len(*key.list), append(*key.list, atomics{peer: key.peer})
		a.atomicsIndex[key] = at
	}
	return at
}

// runAtomics applies at once what this process can, and sends the rest. After an
// abort it only records their failures. The caller has a hold.
func (t *Transfer) runAtomics(g atomics, allowed wire.Routes) {
	var rest []atomicOp
	for i := range g.all {
		if op := &g.all[i]; len(g.all) > 1024 || t.aborted() || !t.applyHere(g.peer, op, allowed) {
			rest = append(rest, *op)
		}
	}
	switch {
	case len(rest) == 0:
	case len(rest) <= wire.MaxAtomics && !t.aborted() && mappable(rest, allowed) == nil:
		t.leave(g.peer, t.beginAtomics(g.peer, rest, allowed))
	default:
		t.spawn(func(ctx context.Context) []Failure {
			t.sendAtomics(ctx, g.peer, rest, allowed)
			return nil
		})
	}
}

func mappable(ops []atomicOp, allowed wire.Routes) (words []transport.Op) {
	for _, op := range ops {
		if op.offers&allowed&wire.Mapped != 0 {
			words = append(words, transport.Op{Remote: op.Word})
		}
	}
	return words
}

// applyHere does an atomic with this process's CPU, if the memory is its own or mapped.
func (t *Transfer) applyHere(p *peer, op *atomicOp, allowed wire.Routes) bool {
	if op.gpu == nil && !usermem.Usable(op.dst, true) { // found out now, before there is an old value to lose
		t.settleAtomic(p, op, 0, 0, transport.ErrLocalMemory)
		return true
	}
	if s := t.manager.server.Load(); s != nil && s.listener.Owner().Instance == p.Owner.Instance && p.Fenced() {
		old, status := s.counters.Apply(&op.Atomic)
		t.settleAtomic(p, op, wire.Memory, old, status.Err())
		return true
	}
	_, conn := p.best(choice{offers: op.offers & wire.Mapped, allowed: allowed})
	mapped, ok := conn.(*shm.Mapped)
	var old int64
	if ok && mapped.WithMemory(&op.Word, func(word []byte) {
		if ok = transport.AddressOf(word)%counter.WordSize == 0; ok {
			old = counter.Apply(word, &op.Atomic)
		}
	}) && ok {
		t.settleAtomic(p, op, wire.Memory, old, nil)
		return true
	}
	return false
}

func (t *Transfer) sendAtomics(ctx context.Context, p *peer, ops []atomicOp, allowed wire.Routes) {
	if words := mappable(ops, allowed); words != nil && ctx.Err() == nil { // whatever goes wrong here, the owner's CPU will do
		if _, conn, err := p.connect(ctx, choice{offers: wire.Mapped, allowed: allowed}); err == nil {
			conn.(*shm.Mapped).Fetch(ctx, words)
		}
	}
	ops = slices.DeleteFunc(ops, func(op atomicOp) bool { return ctx.Err() == nil && t.applyHere(p, &op, allowed) })
	for batch := range slices.Chunk(ops, wire.MaxAtomics) {
		if cause := context.Cause(ctx); cause != nil { // beginAtomics would send it regardless
			for i := range batch {
				t.settleAtomic(p, &batch[i], 0, 0, cause)
			}
			continue
		}
		e := t.beginAtomics(p, batch, allowed)
		e.Finish(ctx, e.settle)
	}
}

// beginAtomics sends one request if it can do so at once.
func (t *Transfer) beginAtomics(p *peer, ops []atomicOp, allowed wire.Routes) *errand {
	route := wire.TCP
	if p.SameSite() && allowed&sameHost != 0 {
		route = wire.Memory
	}
	all := make([]wire.Atomic, len(ops))
	for i := range ops {
		all[i] = ops[i].Atomic
	}
	p.adopt() // an earlier request would be in the way
	return &errand{p.counters.Begin(all), func(i int, old int64, err error) { t.settleAtomic(p, &ops[i], route, old, err) }}
}

func (t *Transfer) settleAtomic(p *peer, op *atomicOp, route wire.Routes, old int64, err error) {
	if err == nil && op.dst != nil {
		err = counter.Store(op.dst, op.gpu, old)
	}
	if err == nil {
		t.count(route, 1, counter.WordSize)
		return
	}
	failure := t.manager.failure(op.name(), p.Owner, err)
	failure.Index = op.index
	t.hold()
	t.release(failure)
}
