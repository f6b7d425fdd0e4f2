package verbs

import (
	"slices"
	"sync"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/wire"
)

// earlyQueue is the buffers that wait to be registered before any holder has asked.
type earlyQueue struct {
	mu      sync.Mutex
	waiting []earlyBuffer
	working bool
}

// earlyBuffer does not keep the memory alive.
type earlyBuffer struct {
	wire.Range
	gpu *cuda.Device
}

// Publish implements [region.Exporter]. If the options ask for it, a buffer that is large
// enough to be striped is registered in the background.
func (s *Server) Publish(r *region.Region) error {
	o := s.host.options()
	if !o.RegisterEarly || r.Offers&wire.Verbs == 0 || uint64(len(r.Data)) < 2*o.MinStripe {
		return nil
	}
	q := &s.early
	q.mu.Lock()
	defer q.mu.Unlock()
	q.waiting = append(q.waiting, earlyBuffer{wire.Range{ID: r.ID, Key: r.Key, Size: uint64(len(r.Data))}, r.GPU})
	if !q.working {
		q.working = true
		panics.Go(func() {
			for batch := q.take(); len(batch) > 0; batch = q.take() {
				s.registerEarly(batch)
			}
		})
	}
	return nil
}

func (q *earlyQueue) take() (batch []earlyBuffer) {
	q.mu.Lock()
	defer q.mu.Unlock()
	batch, q.waiting, q.working = q.waiting, nil, len(q.waiting) > 0
	return batch
}

// registerEarly registers buffers with their nearest NICs. A failure is left for a holder to meet.
func (s *Server) registerEarly(batch []earlyBuffer) {
	type task struct {
		window wire.Range
		nic    *nic
	}
	var tasks []task
	h, nearest := s.host, map[*cuda.Device][]wire.NIC{}
	for _, b := range batch {
		if _, ranked := nearest[b.gpu]; !ranked {
			usable, _ := h.usable(h.options(), b.gpu)
			nearest[b.gpu] = slices.DeleteFunc(usable, func(n wire.NIC) bool { return n.Tier > 0 })
		}
		for offset := uint64(0); offset < b.Size; offset += h.window {
			for _, n := range nearest[b.gpu] {
				tasks = append(tasks, task{wire.Range{ID: b.ID, Key: b.Key, Offset: offset, Size: h.window}, h.nics[n.Index]})
			}
		}
	}
	h.registrar.each(h.open, len(tasks), func(i int) (err error) {
		// Where a device holds only so much, half is left for holders to share out.
		if d := tasks[i].nic.device; d.Capacity() == 0 || d.Pinned() < d.Capacity()/2 {
			_, err = s.grantWindow(tasks[i].window, tasks[i].nic)
		}
		return err
	})
}
