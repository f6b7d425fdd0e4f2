// Package gate keeps the readers of a model apart from its updates, and numbers the
// updates. It does no I/O and has no clock.
//
// The two sides take turns. An update waits for the readers inside and stops new ones,
// and those are all let in before the next update, so neither side starves.
package gate

import (
	"container/list"
	"sync"

	"monarch_rdma/internal/wire"
)

// Gate is one rank's. It is safe for concurrent use.
type Gate struct {
	onCommit func(version int64)

	mu        sync.Mutex
	committed wire.Stamp
	// current is committed, and the failures since. While the two differ, the tensors
	// are torn, and nobody reads until an update succeeds.
	current wire.Stamp
	closed  bool
	readers map[*Place]struct{} // inside
	queued  map[*Place]struct{} // readers
	writer  *Place              // inside
	writers list.List           // of *Place, queued in order
}

// Update says what kind a writer is making.
type Update struct {
	Remote   bool // by a holder, rather than by the owner in place
	Numbered bool // the owner has given it Version
	Version  int64
}

// Place is one reader's or writer's, from its request until it leaves or is put out.
type Place struct {
	gate    *Gate
	least   wire.Stamp
	update  Update
	settled chan struct{}

	// Guarded by gate.mu.
	inLine  *list.Element // of a queued writer
	waiting bool
	started bool
}

// New returns an open gate at that version. onCommit hears of each later one, in order,
// and must not call the gate.
func New(version int64, onCommit func(version int64)) *Gate {
	first := wire.Stamp{Version: version, Mark: wire.Mark{Step: version}}
	return &Gate{onCommit: onCommit, committed: first, current: first, readers: map[*Place]struct{}{}, queued: map[*Place]struct{}{}}
}

// Read takes a place for a reader, who is let in once the stamp has reached least.
func (g *Gate) Read(least wire.Stamp) *Place {
	p := &Place{gate: g, least: least, settled: make(chan struct{}), waiting: true}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		p.settle()
		return p
	}
	g.queued[p] = struct{}{}
	if g.writer == nil && g.writers.Len() == 0 {
		g.admitReader(p)
	}
	return p
}

// Write takes a place for a writer.
func (g *Gate) Write(update Update) *Place {
	p := &Place{gate: g, update: update, settled: make(chan struct{}), waiting: true}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		p.settle()
		return p
	}
	p.inLine = g.writers.PushBack(p)
	g.admitWriter()
	return p
}

// Close turns away everyone who waits, and everyone who comes later.
func (g *Gate) Close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
	for p := range g.queued {
		p.settle()
	}
	for e := g.writers.Front(); e != nil; e = e.Next() {
		e.Value.(*Place).settle()
	}
}

// Closed reports whether Close has been called.
func (g *Gate) Closed() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.closed
}

// State returns the gate's stamps.
func (g *Gate) State() wire.GateState {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.state(nil)
}

func (g *Gate) state(p *Place) wire.GateState {
	s := wire.GateState{Committed: g.committed, Next: g.current}
	_, reading := g.readers[p]
	s.Inside = reading || p != nil && g.writer == p
	switch {
	case s.Inside:
	case g.writer != nil:
		s.Next = g.after(g.writer.update)
	case g.writers.Len() > 0:
		s.Next = g.after(g.writers.Front().Value.(*Place).update)
	case g.torn():
		s.Next = g.after(Update{})
	}
	return s
}

func (g *Gate) torn() bool { return g.current != g.committed }

// after returns the stamp that an update would leave if it succeeded now.
func (g *Gate) after(u Update) wire.Stamp {
	s := g.current
	s.Version++
	switch {
	case u.Remote:
		s.Writes++
	case u.Numbered:
		s = wire.Stamp{Version: u.Version, Mark: wire.Mark{Step: u.Version}, Numbered: true}
	default:
		s.Mark = wire.Mark{Step: s.Step + 1}
	}
	return s
}

func (g *Gate) admitReader(p *Place) {
	if !g.closed && !g.torn() && g.committed.Reaches(p.least) {
		delete(g.queued, p)
		g.readers[p] = struct{}{}
		p.settle()
	}
}

func (g *Gate) admitWriter() {
	if !g.closed && g.writer == nil && len(g.readers) == 0 && g.writers.Len() > 0 {
		g.writer = g.writers.Remove(g.writers.Front()).(*Place)
		g.writer.inLine = nil
		g.writer.settle()
	}
}

func (p *Place) settle() {
	if p.waiting {
		p.waiting = false
		close(p.settled)
	}
}

// Settled is closed once the place no longer waits: it has been let in, has left, or the gate has closed.
func (p *Place) Settled() <-chan struct{} { return p.settled }

// State returns the gate's stamps, and whether the place is inside.
func (p *Place) State() wire.GateState {
	p.gate.mu.Lock()
	defer p.gate.mu.Unlock()
	return p.gate.state(p)
}

// EvictReaders puts out the readers that keep this writer waiting. They find out as they leave.
func (p *Place) EvictReaders() {
	g := p.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	if p.inLine != nil {
		clear(g.readers)
		g.admitWriter()
	}
}

// Start says that a writer is about to change the tensors. From then on, leaving without
// a commit tears them. It reports false if the writer is not inside, or its version does not rise.
func (p *Place) Start() bool {
	g := p.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	p.started = g.writer == p && (!p.update.Numbered || p.update.Version > g.committed.Version)
	return p.started
}

// Outcome returns the stamp that a writer who is inside would commit.
func (p *Place) Outcome() wire.Stamp {
	p.gate.mu.Lock()
	defer p.gate.mu.Unlock()
	return p.gate.after(p.update)
}

// Commit ends an update that has started. For a holder's update, writes is the new
// [wire.Mark.Writes], or zero for the next. Any other place just leaves.
func (p *Place) Commit(writes int64) wire.GateState { return p.leave(true, writes) }

// Leave gives the place up. The result says whether it was still inside.
func (p *Place) Leave() wire.GateState { return p.leave(false, 0) }

func (p *Place) leave(commit bool, writes int64) wire.GateState {
	g := p.gate
	g.mu.Lock()
	defer g.mu.Unlock()
	state, wasWriter := g.state(p), g.writer == p || p.inLine != nil
	p.settle()
	delete(g.readers, p)
	delete(g.queued, p)
	if p.inLine != nil {
		g.writers.Remove(p.inLine)
		p.inLine = nil
	}
	readersTurn := g.writer == p
	if g.writer == p {
		g.writer = nil
		if p.started {
			g.record(p.update, commit, writes)
			state.Committed, state.Next = g.committed, g.current
		}
	}
	if readersTurn || wasWriter && g.writer == nil && g.writers.Len() == 0 {
		for reader := range g.queued {
			g.admitReader(reader)
		}
	}
	g.admitWriter()
	return state
}

// record numbers an update that has started. One of the owner's that fails still counts as
// a step, because the other ranks have run theirs.
func (g *Gate) record(u Update, succeeded bool, writes int64) {
	next := g.after(u)
	if !succeeded {
		if g.current.Missed++; !u.Remote {
			g.current.Mark = next.Mark
		}
		return
	}
	if u.Remote && writes > 0 {
		next.Writes = writes
	}
	g.committed, g.current = next, next
	g.onCommit(next.Version)
}
