package session

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/gate"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/wire"
)

// maxHold is how long new readers are held for a pending version. See [gate.Shelf.Overdue].
const maxHold = 3 * time.Second

// Snapshots serves copies of a rank's tensors in their place. The rank's gate still orders and
// numbers its updates, but readers go to a [gate.Shelf].
type Snapshots struct {
	rank *Rank
	host Host
	show func(version int64)

	// These belong to the fill under way.
	stores      []store
	listed      *region.Region // that the newest table names, until it is dropped
	generations int64

	freeing sync.WaitGroup // of stores that have been discarded
	closing sync.Once
	freed   atomic.Bool

	mu        sync.Mutex
	shelf     *gate.Shelf
	originals *originals
	editions  []*edition // by copy; nil unless it is intact
	served    *edition   // the last, even if it is no longer intact
	updates   int        // that have been asked for, and have not ended
	updating  bool       // one of them has begun
	filling   *filling
	hold      *time.Timer // while a version is pending
}

// edition is what a copy holds.
type edition struct {
	stamp   wire.Stamp
	layout  *layout
	outline wire.Outline
	buffer  wire.Handle
	hashes  sync.Map // of uint64, by entry
}

// filling is a fill under way.
type filling struct {
	update *SnapshotUpdate // that waits for it, or nil in the background
	abort  context.CancelCauseFunc
	done   chan struct{}
	err    error
}

// AddSnapshots is [Server.Add] for a rank that serves up to n copies. It returns once the first has been made.
// Whatever comes of it, the copies are freed by a drop of the versions.
func (s *Server) AddSnapshots(ctx context.Context, versions *region.Region, version int64, n int, host Host,
	all []Original, outline string,
) (*Rank, error) {
	first, err := layOut(all)
	if err != nil {
		return nil, err
	}
	r := &Rank{Gate: gate.New(version, func(int64) {}), regions: s.regions, versions: versions}
	if err := r.SetOutline(outline); err != nil {
		return nil, err
	}
	snapshots := &Snapshots{
		rank: r, host: host, show: func(version int64) { s.counters.Set(versions, version) },
		stores: make([]store, n), editions: make([]*edition, n), shelf: gate.NewShelf(n, r.Gate.State().Committed), originals: first,
	}
	r.Snapshots = snapshots
	s.insert(r)
	snapshots.mu.Lock()
	f := snapshots.startFill(nil)
	snapshots.mu.Unlock()
	if f == nil {
		return nil, wire.Unknown.Err()
	}
	return r, f.wait(ctx)
}

// SetOriginals replaces the live tensors, during an update. If only their places have
// changed, the table stays the same.
func (s *Snapshots) SetOriginals(all []Original) error {
	fresh, err := layOut(all)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.updating {
		return fault.Errorf(fault.Invalid, "the tensors of a model can be replaced only during an update")
	}
	if s.originals.layout.same(fresh.layout) {
		fresh.layout = s.originals.layout
	}
	s.originals = fresh
	return nil
}

// startFill starts copying the pending version, if there is one and a copy is free. The caller holds mu.
func (s *Snapshots) startFill(update *SnapshotUpdate) *filling {
	index, stamp, ok := s.shelf.Claim()
	if !ok {
		return nil
	}
	ctx, abort := context.WithCancelCause(context.Background())
	f, from := &filling{update: update, abort: abort, done: make(chan struct{})}, s.originals
	e := &edition{stamp: stamp, layout: from.layout, outline: s.rank.liveOutline()}
	s.filling, s.editions[index] = f, nil
	panics.Go(func() {
		defer close(f.done)
		defer abort(nil)
		f.err = s.fill(ctx, &s.stores[index], from)
		e.buffer = s.stores[index].buffer
		s.endFill(f, index, e)
	})
	return f
}

var errSuperseded = errors.New("a later update has been asked for")

func (s *Snapshots) endFill(f *filling, index int, e *edition) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.filling = nil
	switch {
	case errors.Is(f.err, errSuperseded):
		s.shelf.Abort()
	case f.err == nil:
		s.editions[index], s.served = e, e
		s.shelf.Publish()
		s.show(e.stamp.Version)
	default:
		s.shelf.Fail()
		f.err = fmt.Errorf("cannot make a snapshot of version %d: %w", e.stamp.Version, f.err)
		if f.update == nil && s.served != nil && !s.rank.Gate.Closed() {
			s.host.Warn(f.err.Error())
		}
	}
	if f.update != nil {
		f.update.end(f.err == nil)
	}
	s.advance()
}

// wait returns the fill's outcome. If ctx ends first, it is aborted.
func (f *filling) wait(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { f.abort(context.Cause(ctx)) })()
	<-f.done
	return f.err
}

// advance follows anything that may have freed a copy, or changed what is pending. The caller holds mu.
func (s *Snapshots) advance() {
	if s.updates == 0 {
		s.startFill(nil)
	}
	switch pending := s.shelf.Pending(); {
	case pending && s.hold == nil:
		var hold *time.Timer
		hold = time.AfterFunc(maxHold, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			if s.hold == hold {
				s.shelf.Overdue()
			}
		})
		s.hold = hold
	case !pending && s.hold != nil:
		s.hold.Stop()
		s.hold = nil
	}
}

// close stops all reading and filling, and reports whether the memory has been freed. It does not wait.
func (s *Snapshots) close() (freed bool) {
	s.closing.Do(func() {
		s.mu.Lock()
		s.shelf.Close()
		f := s.filling
		var served []*region.Region
		for i, e := range s.editions {
			if e != nil {
				served = append(served, s.stores[i].regions...)
			}
		}
		s.mu.Unlock()
		s.rank.retire(served)
		panics.Go(func() {
			if f != nil {
				f.abort(wire.Unknown.Err())
				<-f.done
			}
			for i := range s.stores {
				s.revoke(&s.stores[i])
			}
			for i := range s.stores {
				s.freeing.Go(s.stores[i].free)
			}
			s.freeing.Wait()
			s.freed.Store(true)
		})
	})
	return s.freed.Load()
}

// state returns what is being served.
func (s *Snapshots) state() wire.GateState {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.served.describe(s.shelf.State())
}

func (e *edition) describe(state wire.GateState) wire.GateState {
	state.Table, state.Outline = e.layout.table.Generation, e.outline.Generation
	return state
}

// Documents returns the table and the outline that are being served.
func (s *Snapshots) Documents() (wire.Table, wire.Outline) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.served.layout.table, s.served.outline
}

// document returns the table or outline that a holder asks for, if any copy still has it.
func (s *Snapshots) document(f *wire.Fetch) (text string, ok bool) {
	s.mu.Lock()
	editions := append([]*edition{s.served}, s.editions...)
	s.mu.Unlock()
	for _, e := range editions {
		switch {
		case e == nil:
		case f.Outline && e.outline.Generation == f.Generation:
			return e.outline.Text, true
		case !f.Outline && e.layout.table.Generation == f.Generation:
			return e.layout.encoded(), true
		}
	}
	return "", false
}
