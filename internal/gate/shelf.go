package gate

import (
	"slices"

	"monarch_rdma/internal/wire"
)

// Shelf decides, for a rank that serves snapshots, which copy a reader is let into and which
// is overwritten next. Its caller does the copying, tells the time, and serializes all calls.
//
// Readers are only ever let into the newest copy, so they never go backwards. A version is
// pending from its commit until it has been copied. New readers are held meanwhile, so that
// the copies drain.
type Shelf struct {
	copies  []shelved
	newest  int // -1 while the last version that was served is being overwritten, or is lost
	served  wire.Stamp
	fills   int // that have succeeded
	filling int // -1 for none
	queued  map[*Pin]struct{}
	closed  bool

	updating bool
	pending  bool
	overdue  bool
	upcoming wire.Stamp // of the update under way, or else of the pending version
}

// shelved is what is known of one copy.
type shelved struct {
	allocated bool
	fill      int // its place in the order of fills, or zero unless it is intact
	wasRead   bool
	readers   map[*Pin]struct{}
}

// Pin is a reader's place at a shelf.
type Pin struct {
	shelf   *Shelf
	least   wire.Stamp
	settled chan struct{}
	copy    int // -1 unless it is inside
	stamp   wire.Stamp
	silent  bool
}

// NewShelf returns one with room for n copies, whose first version is pending.
func NewShelf(n int, first wire.Stamp) *Shelf {
	return &Shelf{
		copies: make([]shelved, n), newest: -1, filling: -1, queued: map[*Pin]struct{}{},
		served: first, upcoming: first, pending: true,
	}
}

// Read takes a place for a reader, who is let in once the newest copy has reached least.
func (s *Shelf) Read(least wire.Stamp) *Pin {
	p := &Pin{shelf: s, least: least, settled: make(chan struct{}), copy: -1}
	s.queued[p] = struct{}{}
	s.admit(p)
	return p
}

func (s *Shelf) holdsReaders() bool {
	return s.newest < 0 || s.pending && !s.overdue
}

func (s *Shelf) admit(p *Pin) {
	switch {
	case s.closed:
	case s.holdsReaders() || !s.served.Reaches(p.least):
		return
	default:
		c := &s.copies[s.newest]
		c.readers[p], c.wasRead = struct{}{}, true
		p.copy, p.stamp = s.newest, s.served
	}
	p.dequeue()
}

func (s *Shelf) admitAll() {
	for p := range s.queued {
		s.admit(p)
	}
}

// Close turns away everyone who waits or comes later, and ends all filling.
func (s *Shelf) Close() {
	s.closed = true
	s.admitAll()
}

// State returns the stamp that is being served, and the one that a new reader would get.
func (s *Shelf) State() wire.GateState {
	state := wire.GateState{Committed: s.served, Next: s.served}
	if s.holdsReaders() && (s.pending || s.updating) {
		state.Next = s.upcoming
	}
	return state
}

// Begin says that the live tensors are about to change, towards that stamp. A version that is
// still pending is skipped.
func (s *Shelf) Begin(next wire.Stamp) { s.updating, s.upcoming = true, next }

// Commit makes the update's version pending.
func (s *Shelf) Commit() { s.updating, s.pending = false, true }

// Fail says that the live tensors hold no version, or that theirs cannot be copied. Readers go
// back to the newest copy, if that is intact.
func (s *Shelf) Fail() {
	s.updating, s.pending, s.overdue, s.filling = false, false, false, -1
	s.admitAll()
}

// Pending reports whether a version has yet to be served.
func (s *Shelf) Pending() bool { return s.pending }

// Overdue says that readers have been held for long enough. They get the newest copy again, so
// that slow readers cannot stall quick ones. An only copy has to go on draining.
func (s *Shelf) Overdue() {
	s.overdue = s.pending && len(s.copies) > 1
	s.admitAll()
}

// What it costs to overwrite a copy, from the least.
const (
	holdsNothing = iota
	neverRead
	notAllocated
	noReaders
	silentReaders
	lastRead // the base of deltas, and all that there is to serve
	lastReadBySilent
	inUse
)

func (s *Shelf) cost(i int) int {
	c := &s.copies[i]
	for p := range c.readers {
		if !p.silent {
			return inUse
		}
	}
	switch {
	case !c.allocated:
		return notAllocated
	case c.fill == 0:
		return holdsNothing
	case !c.wasRead:
		return neverRead
	case i == s.newest && len(c.readers) == 0:
		return lastRead
	case i == s.newest:
		return lastReadBySilent
	case len(c.readers) == 0:
		return noReaders
	}
	return silentReaders
}

// Claim picks a copy to fill with the pending version, if there are both, and puts its silent
// readers out. The caller has to follow it with Publish, Abort or Fail.
func (s *Shelf) Claim() (index int, stamp wire.Stamp, ok bool) {
	if s.closed || !s.pending || s.updating || s.filling >= 0 {
		return 0, stamp, false
	}
	least := inUse
	for i := range s.copies {
		if cost := s.cost(i); cost < least || cost == least && s.copies[i].fill < s.copies[index].fill {
			index, least = i, cost
		}
	}
	if least == inUse {
		return 0, stamp, false
	}
	for p := range s.copies[index].readers {
		p.copy = -1
	}
	s.copies[index], s.filling = shelved{allocated: true, readers: map[*Pin]struct{}{}}, index
	if s.newest == index {
		s.newest = -1
	}
	return index, s.upcoming, true
}

// Abort gives up a fill. Its version is still pending.
func (s *Shelf) Abort() { s.filling = -1 }

// Publish serves the copy that has been filled.
func (s *Shelf) Publish() {
	s.fills++
	s.copies[s.filling].fill = s.fills
	s.newest, s.served, s.filling = s.filling, s.upcoming, -1
	s.pending, s.overdue = false, false
	s.admitAll()
}

// Serving reports whether the last version that was served is intact.
func (s *Shelf) Serving() bool { return s.newest >= 0 }

// Older returns the intact copies that were filled before that one, newest first.
func (s *Shelf) Older(index int) (older []int) {
	for i := range s.copies {
		if fill := s.copies[i].fill; fill > 0 && fill < s.copies[index].fill {
			older = append(older, i)
		}
	}
	slices.SortFunc(older, func(a, b int) int { return s.copies[b].fill - s.copies[a].fill })
	return older
}

func (p *Pin) dequeue() {
	if _, waiting := p.shelf.queued[p]; waiting {
		delete(p.shelf.queued, p)
		close(p.settled)
	}
}

// Settled is closed once the reader no longer waits. It is safe for concurrent use.
func (p *Pin) Settled() <-chan struct{} { return p.settled }

// Copy returns the one that the reader is inside.
func (p *Pin) Copy() (index int, inside bool) { return p.copy, p.copy >= 0 }

// State returns the stamp of the reader's copy, or if it is inside none the shelf's state.
func (p *Pin) State() wire.GateState {
	if p.copy < 0 {
		return p.shelf.State()
	}
	return wire.GateState{Committed: p.stamp, Next: p.stamp, Inside: true}
}

// SetSilent says whether the reader has stopped renewing its place, so that it can be put out.
func (p *Pin) SetSilent(silent bool) { p.silent = silent }

// Leave gives the place up.
func (p *Pin) Leave() {
	p.dequeue()
	if p.copy >= 0 {
		delete(p.shelf.copies[p.copy].readers, p)
		p.copy = -1
	}
}
