package session

import (
	"maps"
	"sync"
	"time"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/region"
)

// visitors is the holders' places at an owner's gates. It has a lock of its own, since a
// stream's is held while its writer is being fenced.
type visitors struct {
	mu  sync.Mutex
	all map[position]visitor
}

type visitor struct {
	stream *link.Stream
	rank   *Rank
	writes bool
	began  time.Time
}

func (v *visitors) add(p position, stream *link.Stream, rank *Rank, writes bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.all == nil {
		v.all = map[position]visitor{}
	}
	v.all[p] = visitor{stream, rank, writes, time.Now()}
}

func (v *visitors) remove(p position) {
	v.mu.Lock()
	defer v.mu.Unlock()
	delete(v.all, p)
}

// Visits implements [region.Witness]. It leaves out those who wait at a gate, or have been put out.
func (s *Server) Visits() (all []region.Visit) {
	s.visitors.mu.Lock()
	places := maps.Clone(s.visitors.all)
	s.visitors.mu.Unlock()
	sizes := map[*Rank]int64{}
	for p, v := range places {
		if !p.State().Inside {
			continue
		}
		visit := region.Visit{Holder: v.stream.Holder, Peer: v.stream.Caller(), Operation: "model read", Age: time.Since(v.began)}
		if v.writes {
			visit.Operation = "model write"
		}
		if pinned, ok := p.(*pin); !ok {
			if sizes[v.rank] == 0 {
				sizes[v.rank] = v.rank.size()
			}
			visit.Bytes = sizes[v.rank]
		} else if e := pinned.edition(); e != nil {
			visit.Bytes = e.layout.size
		}
		all = append(all, visit)
	}
	return all
}

// size returns that of the rank's buffers together.
func (r *Rank) size() (bytes int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, buffer := range r.buffers {
		bytes += int64(len(buffer.Data))
	}
	return bytes
}
