package region

import (
	crand "crypto/rand"
	"math"
	"math/rand/v2"
	"sync"
	"time"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/guard"
	"monarch_rdma/internal/wire"
)

// MaxRegions is how many buffers one owner can have live at once.
const MaxRegions = 1 << 24

// An Exporter is a transport's way of letting holders at regions.
type Exporter interface {
	// Publish is called before the region's handle exists.
	Publish(r *Region) error
	// Revoke closes the region to new operations, and reports whether those
	// in flight have all ended. It does not wait: until it says so it is called
	// again, with the time since the first call.
	Revoke(r *Region, waited time.Duration) (quiet bool)
}

// A Releaser is an Exporter that has to hear when no route touches a region any more.
type Releaser interface{ Released(r *Region) }

// Table holds the regions of one owner.
type Table struct {
	exporters []Exporter

	mu    sync.RWMutex
	slots []slot
	free  []uint32
	count int
	keys  *rand.ChaCha8 // cryptographically strong, and needs no system call
}

type slot struct {
	region *Region
	uses   uint32
}

// NewTable returns an empty table.
func NewTable() *Table {
	var seed [32]byte
	_, _ = crand.Read(seed[:]) // never fails
	return &Table{keys: rand.NewChaCha8(seed)}
}

// Export adds an exporter. All are added before the first Expose.
func (t *Table) Export(e Exporter) { t.exporters = append(t.exporters, e) }

// Expose opens data to holders. onRelease, if not nil, is called once nothing
// can touch data again.
func (t *Table) Expose(data []byte, gpu *cuda.Device, access wire.Access, offers wire.Routes, onRelease func(wire.BufferID)) (*Region, error) {
	r := &Region{Data: data, GPU: gpu, Access: access, Offers: offers, onRelease: onRelease}
	if !t.insert(r) {
		return nil, fault.Errorf(fault.Failed, "this process already has %d live buffers, the limit: drop some", MaxRegions)
	}
	for _, e := range t.exporters {
		if err := e.Publish(r); err != nil {
			r.onRelease = nil
			t.Drop(r)
			return nil, err
		}
	}
	return r, nil
}

func (t *Table) insert(r *Region) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	index := uint32(len(t.slots))
	if last := len(t.free) - 1; last >= 0 {
		index, t.free = t.free[last], t.free[:last]
	} else if index == MaxRegions {
		return false
	} else {
		t.slots = append(t.slots, slot{})
	}
	s := &t.slots[index]
	s.region, s.uses = r, s.uses+1
	t.count++
	r.ID = wire.NewBufferID(index, s.uses)
	_, _ = t.keys.Read(r.Key[:]) // never fails
	return true
}

// Find returns the region with that id, or nil once it has been released.
// It checks no key and takes no lease.
func (t *Table) Find(id wire.BufferID) *Region {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if int(id.Slot()) < len(t.slots) {
		if r := t.slots[id.Slot()].region; r != nil && r.ID == id {
			return r
		}
	}
	return nil
}

// Acquire checks an operation that came over a route, or over none. If the status is OK,
// the region's memory stays valid until [Region.Release].
func (t *Table) Acquire(want *wire.Range, kind wire.Kind, route wire.Routes) (*Region, wire.Status) {
	r := t.Find(want.ID)
	switch {
	case r == nil || !r.Key.Equal(&want.Key):
		return nil, wire.Unknown
	case route != 0 && r.Offers&route == 0:
		return nil, wire.RouteOff
	case !want.Within(uint64(len(r.Data))):
		return nil, wire.OutOfBounds
	case kind == wire.Write && r.Access&wire.Writable == 0:
		return nil, wire.ReadOnly
	case !r.acquire():
		return nil, wire.Unknown
	}
	return r, wire.OK
}

// Drop revokes a region. The channel is closed once nothing can touch its
// memory again: usually before Drop returns, and never while a frozen holder
// is in the middle of a copy. Dropping again gives the same channel.
func (t *Table) Drop(r *Region) <-chan struct{} {
	t.mu.Lock()
	first := r.released == nil
	if first {
		r.released = make(chan struct{})
		r.state.Or(revokedBit)
	}
	t.mu.Unlock()
	if first && !t.tryRelease(r, 0) {
		guard.Go(func() { t.releaseWhenQuiet(r) })
	}
	return r.released
}

// releaseWhenQuiet polls, because a holder on a one-sided route ends its lease
// with a plain store, which wakes nobody.
func (t *Table) releaseWhenQuiet(r *Region) {
	start := time.Now()
	for !t.tryRelease(r, time.Since(start)) {
		time.Sleep(min(20*time.Microsecond+time.Since(start)/4, 100*time.Millisecond))
	}
}

func (t *Table) tryRelease(r *Region, waited time.Duration) bool {
	// Leases first: one that ends after an exporter has answered may have
	// given that exporter something new to revoke.
	quiet := !r.Leased()
	for _, e := range t.exporters {
		quiet = e.Revoke(r, waited) && quiet
	}
	if !quiet {
		return false
	}
	for _, e := range t.exporters {
		if releaser, ok := e.(Releaser); ok {
			releaser.Released(r)
		}
	}
	if r.onRelease != nil {
		r.onRelease(r.ID)
	}
	t.mu.Lock()
	s := &t.slots[r.ID.Slot()]
	s.region = nil
	t.count--
	if s.uses < math.MaxUint32 {
		t.free = append(t.free, r.ID.Slot())
	}
	t.mu.Unlock()
	close(r.released)
	return true
}

// Live returns the regions that have not been released.
func (t *Table) Live() []*Region {
	t.mu.RLock()
	defer t.mu.RUnlock()
	var live []*Region
	for _, s := range t.slots {
		if s.region != nil {
			live = append(live, s.region)
		}
	}
	return live
}

// Count returns how many regions have not been released.
func (t *Table) Count() int {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.count
}
