package region

import (
	"math"
	"slices"
	"time"

	"monarch_rdma/internal/panics"
)

// slowPoll is the longest time between two looks at a drop that is held up.
const slowPoll = 100 * time.Millisecond

// Revocation is a drop that has begun.
type Revocation struct {
	*Region
	released chan struct{}
	began    time.Time // zero during the first round

	// What the exporters have found in this round.
	busy  bool
	found []int

	// Guarded by Table.mu.
	holders   []int // found in the last round
	observers map[*func()]struct{}
}

// Waited returns how long the drop has been held up.
func (r *Revocation) Waited() time.Duration {
	if r.began.IsZero() {
		return 0
	}
	return time.Since(r.began)
}

// Postpone says that the region's memory may still be in use.
func (r *Revocation) Postpone() { r.busy = true }

// HeldBy is Postpone for a known process. Its pid is zero if it is in another pid namespace.
func (r *Revocation) HeldBy(pid int) {
	r.busy = true
	if last := len(r.found) - 1; last < 0 || r.found[last] != pid {
		r.found = append(r.found, pid)
	}
}

// Drop revokes a region. The channel is closed once nothing can touch its
// memory again: usually before Drop returns, and never while a frozen holder
// is in the middle of a copy. Dropping again gives the same channel.
func (t *Table) Drop(r *Region) <-chan struct{} {
	t.DropAll([]*Region{r})
	return r.Released()
}

// DropAll is Drop for many regions, and looks at each holder once for all of them.
func (t *Table) DropAll(regions []*Region) {
	batch := make([]*Revocation, 0, len(regions))
	t.mu.Lock()
	for _, r := range regions {
		if r.revocation == nil {
			r.revocation = &Revocation{Region: r, released: make(chan struct{})}
			r.state.Or(revokedBit)
			batch = append(batch, r.revocation)
		}
	}
	t.mu.Unlock()
	if batch = t.releaseQuiet(batch); len(batch) > 0 {
		t.pollLater(batch)
	}
}

// Released returns the channel of [Table.Drop], to a caller that has dropped the region.
func (r *Region) Released() <-chan struct{} { return r.revocation.released }

// AfterRelease has f called, perhaps now, once a region that the caller has dropped
// is released; unless cancel comes first and says so. f must not block.
func (t *Table) AfterRelease(r *Region, f func()) (cancel func() bool) {
	t.mu.Lock()
	drop, live := r.revocation, t.slots[r.ID.Slot()].region == r
	if live {
		if drop.observers == nil {
			drop.observers = map[*func()]struct{}{}
		}
		drop.observers[&f] = struct{}{}
	}
	t.mu.Unlock()
	if !live {
		f()
	}
	return func() bool {
		t.mu.Lock()
		defer t.mu.Unlock()
		_, waiting := drop.observers[&f]
		delete(drop.observers, &f)
		return waiting
	}
}

// Holders returns the pids of the processes that hold up a region's drop, in ascending order.
func (t *Table) Holders(r *Region) []int {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if r.revocation == nil {
		return nil
	}
	return r.revocation.holders
}

// releaseQuiet is one round: it releases the regions that nothing can touch, and returns the rest.
func (t *Table) releaseQuiet(batch []*Revocation) []*Revocation {
	if len(batch) == 0 {
		return nil
	}
	// Leases first: one that ends after an exporter has answered may have
	// given that exporter something new to revoke.
	for _, r := range batch {
		r.busy, r.found = r.Leased(), nil
	}
	for _, e := range t.exporters {
		e.Revoke(batch)
	}
	return slices.DeleteFunc(batch, func(r *Revocation) bool {
		if !r.busy {
			t.release(r)
			return true
		}
		slices.Sort(r.found)
		t.mu.Lock()
		defer t.mu.Unlock()
		r.holders = slices.Compact(r.found)
		return false
	})
}

func (t *Table) release(r *Revocation) {
	for _, e := range t.exporters {
		if releaser, ok := e.(Releaser); ok {
			releaser.Released(r.Region)
		}
	}
	r.notify()
	t.mu.Lock()
	s := &t.slots[r.ID.Slot()]
	s.region = nil
	t.count--
	if s.uses < math.MaxUint32 {
		t.free = append(t.free, r.ID.Slot())
	}
	observers := r.observers
	r.observers, r.holders = nil, nil
	t.mu.Unlock()
	close(r.released)
	for f := range observers {
		(*f)()
	}
}

// notify calls the user's onRelease, whose panic must not stop other drops.
func (r *Region) notify() {
	var logged error
	defer panics.Catch(&logged)
	if r.onRelease != nil {
		r.onRelease(r.ID)
	}
}

// pollLater hands drops that are held up to the one goroutine that polls them all.
func (t *Table) pollLater(batch []*Revocation) {
	now := time.Now()
	for _, r := range batch {
		r.began = now
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.heldUp = append(t.heldUp, batch...)
	if !t.polling {
		t.polling = true
		panics.Go(t.poll)
	}
	select {
	case t.newlyHeldUp <- struct{}{}:
	default:
	}
}

// poll runs while any drop is held up. It has to poll, because a holder on a one-sided
// route ends its lease with a plain store, which wakes nobody. Recent drops are looked
// at often, and those that have been stuck for a while every slowPoll.
func (t *Table) poll() {
	var recent, stuck []*Revocation // oldest first
	var stuckPolled time.Time
	for {
		t.mu.Lock()
		recent, t.heldUp = append(recent, t.heldUp...), nil
		if len(recent)+len(stuck) == 0 {
			t.polling = false
			t.mu.Unlock()
			return
		}
		t.mu.Unlock()

		recent = t.releaseQuiet(recent)
		for len(recent) > 0 && recent[0].Waited() > 4*slowPoll {
			stuck, recent = append(stuck, recent[0]), recent[1:]
		}
		if time.Since(stuckPolled) >= slowPoll {
			stuck, stuckPolled = t.releaseQuiet(stuck), time.Now()
		}
		pause := slowPoll
		if len(recent) > 0 {
			pause = min(20*time.Microsecond+recent[len(recent)-1].Waited()/4, slowPoll)
		} else if len(stuck) == 0 {
			continue
		}
		select {
		case <-time.After(pause):
		case <-t.newlyHeldUp:
		}
	}
}
