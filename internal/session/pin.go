package session

import (
	"time"

	"monarch_rdma/internal/gate"
	"monarch_rdma/internal/wire"
)

// maxSilence is how long a reader may go without renewing its place, and still keep a copy that is wanted.
const maxSilence = 2 * time.Second

// pin is a reader's place among a rank's snapshots. It is safe for concurrent use.
type pin struct {
	snapshots *Snapshots
	place     *gate.Pin
	silence   *time.Timer
	heard     time.Time // guarded by snapshots.mu
}

func (s *Snapshots) read(least wire.Stamp) *pin {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := &pin{snapshots: s, place: s.shelf.Read(least), heard: time.Now()}
	p.silence = time.AfterFunc(maxSilence, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		p.place.SetSilent(time.Since(p.heard) >= maxSilence)
		s.advance()
	})
	return p
}

func (p *pin) renew() {
	p.snapshots.mu.Lock()
	defer p.snapshots.mu.Unlock()
	p.heard = time.Now()
	p.place.SetSilent(false)
	p.silence.Reset(maxSilence)
}

func (p *pin) Settled() <-chan struct{} { return p.place.Settled() }

func (p *pin) State() wire.GateState { return p.pinned().GateState }

// Leave gives the place up. The result says whether it was still inside.
func (p *pin) Leave() wire.GateState {
	s := p.snapshots
	s.mu.Lock()
	defer s.mu.Unlock()
	p.silence.Stop()
	state := p.place.State()
	p.place.Leave()
	s.advance()
	return state
}

func (p *pin) pinned() wire.Pinned {
	s := p.snapshots
	s.mu.Lock()
	defer s.mu.Unlock()
	index, inside := p.place.Copy()
	if !inside {
		return wire.Pinned{GateState: s.served.describe(p.place.State())}
	}
	e := s.editions[index]
	pinned := wire.Pinned{GateState: e.describe(p.place.State()), Buffer: e.buffer.Range, Offers: e.buffer.Offers}
	for _, i := range s.shelf.Older(index) {
		if older := s.editions[i]; older.layout == e.layout {
			pinned.Older = append(pinned.Older, wire.OlderSnapshot{Stamp: older.stamp, Buffer: older.buffer.Range})
		}
	}
	return pinned
}

// edition returns what the reader is inside, or nil.
func (p *pin) edition() *edition {
	p.snapshots.mu.Lock()
	defer p.snapshots.mu.Unlock()
	if index, inside := p.place.Copy(); inside {
		return p.snapshots.editions[index]
	}
	return nil
}

// hash is [Rank.hash] for the reader's copy. It means nothing unless the reader is still inside afterwards.
func (p *pin) hash(entry int64) (uint64, wire.Status) {
	e := p.edition()
	if e == nil {
		return 0, wire.OK
	}
	if sum, known := e.hashes.Load(entry); known {
		return sum.(uint64), wire.OK
	}
	sum, status := p.snapshots.rank.hashIn(e.layout.table.Entries, entry, &e.buffer.Range)
	if status == wire.OK && p.edition() == e {
		e.hashes.Store(entry, sum)
	}
	return sum, status
}
