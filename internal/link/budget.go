package link

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/wire"
)

// Eviction says what an owner that is short of descriptors may do with a service's streams.
type Eviction uint8

// The policies.
const (
	// Kept streams are always admitted, and never taken back.
	Kept Eviction = iota
	// Optional streams are never taken back. A new one may be turned away, and its
	// holder then goes by another route.
	Optional
	// Redialled streams may be closed at any time, since their holders dial again.
	// Their service calls [Stream.Busy] and [Stream.Idle].
	Redialled
)

const (
	// maxIdle is how long a stream may be idle when there is room.
	maxIdle = time.Minute
	// crowdedIdle is how long it may be when there is not.
	crowdedIdle = 100 * time.Millisecond
	// minTurn is how long a stream has to send its first request, and how long it may
	// stay busy while others wait for room. So every dial gets some work done.
	minTurn = time.Second
	// maxFirstRequest is minTurn for a stream that is still busy with its first request.
	maxFirstRequest = 10 * time.Second
)

// budget keeps a listener's streams to a share of the process's limit on descriptors.
//
//	above 1/2  idle streams are closed, the longest idle first
//	above 3/4  busy ones too, from the holders that have most, and new ones wait for that
//
// Optional streams get 5/8 at most, and Redialled ones can always have 1/8. So there is
// always a way in for a drop.
type budget struct {
	timer *time.Timer // set only while some stream is idle
	armed atomic.Bool

	mu        sync.Mutex
	open      map[*Stream]struct{} // nil once closed
	redialled map[*Stream]struct{} // but for those being closed
	closing   int
	optional  int
	due       time.Time // of the timer
}

// usage is what a budget knows of one stream.
type usage struct {
	budget    *budget      // nil unless the stream is Redialled
	idleSince atomic.Int64 // by clock, or zero while busy
	served    atomic.Bool  // it has got a request done
	admitted  time.Duration

	optional, reclaimed bool // guarded by budget.mu
}

var clockStart = time.Now().Add(-time.Nanosecond)

// clock is monotonic, and never zero.
func clock() time.Duration { return time.Since(clockStart) }

// Busy says, on the owner's end, that a request has come.
func (s *Stream) Busy() { s.idleSince.Store(0) }

// Idle says that every request has been answered.
func (s *Stream) Idle() {
	s.served.Store(true)
	s.idleSince.Store(int64(clock()))
	if b := s.budget; b != nil && !b.armed.Load() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.schedule(maxIdle)
	}
}

func newBudget() *budget {
	b := &budget{open: map[*Stream]struct{}{}, redialled: map[*Stream]struct{}{}}
	b.timer = time.AfterFunc(maxIdle, func() { b.reclaim(false) })
	b.timer.Stop()
	return b
}

// add counts a new connection. It reports false after close.
func (b *budget) add(s *Stream) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.open != nil {
		b.open[s] = struct{}{}
	}
	return b.open != nil
}

// admit reports whether there is room for a stream that has said what it is for.
func (b *budget) admit(s *Stream, eviction Eviction) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch eviction {
	case Optional:
		if b.optional >= fd.Limit()/8*5 {
			return false
		}
		s.optional = true
		b.optional++
	case Redialled:
		s.budget, s.admitted = b, clock()
		s.idleSince.Store(int64(s.admitted))
		b.redialled[s] = struct{}{}
	}
	if len(b.redialled) > 0 {
		b.schedule(maxIdle)
	}
	return true
}

func (b *budget) remove(s *Stream) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.open, s)
	delete(b.redialled, s)
	if s.optional {
		b.optional--
	}
	if s.reclaimed {
		b.closing--
	}
}

// close shuts every stream down.
func (b *budget) close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for s := range b.open {
		s.Shutdown()
	}
	b.open = nil
	b.timer.Stop()
}

// excess returns how many streams are above a mark and may be closed. The caller holds mu.
func (b *budget) excess(mark, limit int) int {
	return min(len(b.open)-b.closing-mark, len(b.redialled)-limit/8)
}

// full reports whether new connections have to wait for reclaim.
func (b *budget) full() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	limit := fd.Limit()
	return b.excess(limit/4*3, limit) > 0
}

// schedule has reclaim run within the given time, or soon if streams are crowded.
// The caller holds mu.
func (b *budget) schedule(within time.Duration) {
	if limit := fd.Limit(); b.excess(limit/2, limit) > 0 {
		within = crowdedIdle
	}
	if due := time.Now().Add(within); b.open != nil && (!b.armed.Load() || due.Before(b.due)) {
		b.due = due
		b.armed.Store(true)
		b.timer.Reset(within)
	}
}

// reclaim closes the streams that are not worth their descriptors. If the process is
// exhausted, whatever has used its descriptors up, those are all the idle ones.
func (b *budget) reclaim(exhausted bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.armed.Store(false) // first, so that a stream which goes idle unseen sets the timer itself
	limit := fd.Limit()
	// Going some way below a mark spreads the cost of the search over many streams.
	slack, crowded := limit/16, b.excess(limit/2, limit) > 0
	before := b.closing
	b.closeIdle(func(s *Stream, idle time.Duration) bool {
		spare := idle >= minTurn || idle >= crowdedIdle && s.served.Load()
		return idle >= maxIdle || spare && (exhausted || crowded && b.excess(limit/2-slack, limit) > 0)
	})
	if b.excess(limit/4*3, limit) > 0 {
		b.closeBusy(b.excess(limit/4*3-slack, limit))
	} else if exhausted && b.closing == before {
		b.closeBusy(1)
	}
}

// closeIdle offers each idle stream to unwanted, the longest idle first, and sets the
// timer for those that stay.
func (b *budget) closeIdle(unwanted func(*Stream, time.Duration) bool) {
	type candidate struct {
		*Stream
		idle time.Duration
	}
	var all []candidate
	now := clock()
	for s := range b.redialled {
		if since := s.idleSince.Load(); since != 0 {
			all = append(all, candidate{s, now - time.Duration(since)})
		}
	}
	slices.SortFunc(all, func(a, b candidate) int { return cmp.Compare(b.idle, a.idle) })
	var longest *candidate // of those that stay
	for _, c := range all {
		if unwanted(c.Stream, c.idle) {
			b.take(c.Stream)
		} else if longest == nil {
			longest = &c
		}
	}
	if longest != nil {
		b.schedule(maxIdle - longest.idle + minTurn) // a little late, to catch a holder's streams together
	}
}

// closeBusy closes up to count streams that have had their turn. Every holder's second
// stream goes before anyone's first, and so on; among equals, the oldest goes first.
func (b *budget) closeBusy(count int) {
	all := slices.SortedFunc(maps.Keys(b.redialled), func(a, b *Stream) int { return cmp.Compare(b.admitted, a.admitted) })
	held, rank := map[wire.HolderID]int{}, map[*Stream]int{}
	for _, s := range all {
		held[s.Holder]++
		rank[s] = held[s.Holder]
	}
	slices.SortStableFunc(all, func(a, b *Stream) int { return cmp.Compare(rank[a], rank[b]) })
	for _, s := range slices.Backward(all) {
		if age := clock() - s.admitted; count > 0 && (age >= maxFirstRequest || age >= minTurn && s.served.Load()) {
			b.take(s)
			count--
		}
	}
}

// take closes a stream.
func (b *budget) take(s *Stream) {
	delete(b.redialled, s)
	s.reclaimed = true
	b.closing++
	s.Shutdown()
}
