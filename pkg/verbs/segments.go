package verbs

import (
	"sync"
	"time"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/transport"
)

// A registration keeps a GPU's memory from going back to the driver, and nothing
// tells when torch frees a segment. But it cannot while a tensor lives there. So
// once one has gone, its segments are watched: those that are freed are let go at
// once, and those that nothing has used since after a while. A remappable segment
// can go under a live tensor, so it is watched after each use, but briefly.
const (
	watchEvery         = 100 * time.Millisecond
	watchFor           = 30 * time.Second
	watchRemappableFor = 2 * time.Second
)

// segments holds the registrations of local GPU memory, a segment at a time. The
// driver says at each use which segment an address is in, so a freed one is never found.
type segments struct {
	mu      sync.Mutex
	all     map[cuda.Segment]*transport.Backing
	watched map[cuda.Segment]time.Time // until when
	timer   *time.Timer
}

// BySegment returns operations on a GPU's memory as ones that each lie in one segment.
func (h *Host) BySegment(ops []transport.Op) (parts []transport.Op) {
	s := &h.segments
	var segment cuda.Segment
	var backing *transport.Backing
	for _, op := range ops {
		tensor := op.Backing
		for len(op.Local) > 0 {
			address := uint64(transport.AddressOf(op.Local))
			if !segment.Contains(address) {
				found, err := tensor.GPU.SegmentAt(address)
				if err != nil { // a registration of its own will say what is wrong
					break
				}
				segment, backing = found, s.use(found, tensor.GPU)
			}
			part := op
			part.Remote.Size = min(op.Remote.Size, segment.Base+segment.Size-address)
			part.Local, part.Backing = op.Local[:part.Remote.Size], backing
			parts, op = append(parts, part), op.After(part.Remote.Size)
		}
		if len(op.Local) > 0 {
			op.Backing = &transport.Backing{GPU: tensor.GPU}
			op.Backing.Release()
			parts = append(parts, op)
		}
		s.watchAfter(tensor)
	}
	return parts
}

func (s *segments) use(segment cuda.Segment, gpu *cuda.Device) *transport.Backing {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.all == nil {
		s.all, s.watched = map[cuda.Segment]*transport.Backing{}, map[cuda.Segment]time.Time{}
	}
	if s.all[segment] == nil {
		s.all[segment] = &transport.Backing{Address: uintptr(segment.Base), Size: segment.Size, GPU: gpu}
	}
	if segment.Remappable() {
		s.watch(segment)
	} else {
		delete(s.watched, segment)
	}
	return s.all[segment]
}

// watch is called with mu held.
func (s *segments) watch(segment cuda.Segment) {
	period := watchFor
	if segment.Remappable() {
		period = watchRemappableFor
	}
	s.watched[segment] = time.Now().Add(period)
	if s.timer == nil {
		s.timer = time.AfterFunc(watchEvery, s.sweep)
	}
}

// watchAfter has a tensor's segments watched once it has gone.
func (s *segments) watchAfter(tensor *transport.Backing) {
	watch := func() error {
		s.mu.Lock()
		defer s.mu.Unlock()
		for segment := range s.all {
			if segment.Contains(uint64(tensor.Address)) || segment.Base-uint64(tensor.Address) < tensor.Size {
				s.watch(segment)
			}
		}
		return nil
	}
	if !tensor.Use() {
		_ = watch()
		return
	}
	defer tensor.Done()
	if _, known := tensor.Find(s, false); !known {
		tensor.Add(transport.Registration{Device: s, Close: watch})
	}
}

func (s *segments) sweep() {
	s.mu.Lock()
	gpus := map[cuda.Segment]*cuda.Device{}
	for segment := range s.watched {
		gpus[segment] = s.all[segment].GPU
	}
	s.mu.Unlock()
	for segment, gpu := range gpus {
		now, err := gpu.SegmentAt(segment.Base)
		s.mu.Lock()
		until, watched := s.watched[segment]
		backing := s.all[segment]
		ended := watched && (err != nil || now != segment || time.Now().After(until))
		if ended {
			delete(s.all, segment)
			delete(s.watched, segment)
		}
		s.mu.Unlock()
		if ended {
			backing.Release()
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.timer = nil; len(s.watched) > 0 {
		s.timer = time.AfterFunc(watchEvery, s.sweep)
	}
}

func (s *segments) close() {
	s.mu.Lock()
	all := s.all
	s.all, s.watched = nil, nil
	s.mu.Unlock()
	for _, backing := range all {
		backing.Release()
	}
}
