package region

import (
	crand "crypto/rand"
	"math/rand/v2"
	"sync"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/wire"
)

// MaxRegions is how many buffers one owner can have live at once.
const MaxRegions = 1 << 24

// An Exporter gives holders access to regions, as each transport's server does.
type Exporter interface {
	// Publish is called before the region's handle exists.
	Publish(r *Region) error
	// Revoke closes the regions to new operations, and postpones those that still
	// have some in flight. It does not wait: it is called again for any region that
	// has been postponed, by whichever exporter.
	Revoke(batch []*Revocation)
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

	heldUp      []*Revocation // that poll has not yet seen
	newlyHeldUp chan struct{}
	polling     bool
}

type slot struct {
	region *Region
	uses   uint32
}

// NewTable returns an empty table.
func NewTable() *Table {
	var seed [32]byte
	_, _ = crand.Read(seed[:]) // never fails
	return &Table{keys: rand.NewChaCha8(seed), newlyHeldUp: make(chan struct{}, 1)}
}

// Export adds an exporter. All are added before the first Expose.
func (t *Table) Export(e Exporter) { t.exporters = append(t.exporters, e) }

// Expose opens data to holders. onRelease, if not nil, is called once nothing
// can touch data again.
func (t *Table) Expose(data []byte, gpu *cuda.Device, access wire.Access, offers wire.Routes, onRelease func(wire.BufferID)) (*Region, error) {
	r := &Region{Data: data, GPU: gpu, Access: access, Offers: offers, onRelease: onRelease}
	r.remappable = gpu != nil && gpu.Pages(data) != cuda.Fixed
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
	case r.remappable && r.GPU.Pages(r.Data[want.Offset:][:want.Size]) == cuda.Unmapped:
		return nil, wire.GPUFailed
	case !r.acquire():
		return nil, wire.Unknown
	}
	return r, wire.OK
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
