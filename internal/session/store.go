package session

import (
	"context"

	"monarch_rdma/internal/elements"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/wire"
)

// A Host is what snapshots need of the process that they are in.
type Host interface {
	// Allocate returns memory that holders on this host can map.
	Allocate(size int) (Segment, error)
	// Expose opens memory to holders, for reading.
	Expose([]byte) (wire.Handle, error)
	// Warn logs a problem that has no caller to go to.
	Warn(message string)
}

// A Segment is the memory of one copy.
type Segment interface {
	Bytes() []byte
	// Discard gives its pages back, even if other processes have it mapped. It then reads as zeros.
	Discard()
	Free()
}

// store is the memory of one copy. Only the fill that has claimed it changes it.
type store struct {
	segment Segment
	layout  *layout
	buffer  wire.Handle
	regions []*region.Region // all that have been exposed over it
	unpin   func()           // nil until some original is on a GPU
}

// fill copies the originals into a store, which it first replaces if that has another layout.
// One fill runs at a time, without the lock.
func (s *Snapshots) fill(ctx context.Context, st *store, from *originals) (err error) {
	defer panics.Catch(&err)
	if s.listed != nil { // whose holders must never get the bytes of a version that has passed
		s.rank.retire([]*region.Region{s.listed})
		s.listed = nil
	}
	if st.layout != from.layout {
		s.discard(st)
		if err := s.allocate(st, from.layout); err != nil {
			s.discard(st)
			return err
		}
	}
	if from.gpu != nil && st.unpin == nil {
		if st.unpin, err = from.gpu.Pin(st.segment.Bytes()); err != nil {
			st.unpin = func() {}
			s.host.Warn("cannot pin the memory of a snapshot, so copies from the GPU will be slower: " + err.Error())
		}
	}
	for i := range from.jobs {
		from.jobs[i].To.Memory = st.segment.Bytes()
	}
	return elements.CopyAll(ctx, from.jobs)
}

func (s *Snapshots) allocate(st *store, l *layout) error {
	segment, err := s.host.Allocate(int(l.size))
	if err != nil {
		return err
	}
	st.segment, st.layout = segment, l
	if st.buffer, _, err = s.expose(st); err != nil || l.table.Generation != 0 {
		return err
	}
	listed, r, err := s.expose(st)
	if err == nil {
		s.generations++
		s.listed = r
		l.complete(s.generations, listed)
	}
	return err
}

func (s *Snapshots) expose(st *store) (wire.Handle, *region.Region, error) {
	buffer, err := s.host.Expose(st.segment.Bytes())
	if err != nil {
		return buffer, nil, err
	}
	r := s.rank.regions.Find(buffer.ID)
	if r == nil { // the process is closing
		return buffer, nil, wire.Unknown.Err()
	}
	st.regions = append(st.regions, r)
	return buffer, r, nil
}

// discard empties a store that nobody is inside. Its pages go at once, so that a holder who
// is frozen in the middle of a copy cannot make memory grow.
func (s *Snapshots) discard(st *store) {
	old := *st
	if *st = (store{}); old.segment == nil {
		return
	}
	s.revoke(&old)
	old.segment.Discard()
	s.freeing.Add(1)
	panics.Go(func() {
		defer s.freeing.Done()
		old.free()
	})
}

func (s *Snapshots) revoke(st *store) {
	s.rank.retire(st.regions)
	if st.unpin != nil {
		st.unpin()
	}
}

// free waits until nothing can touch a store that has been revoked.
func (st *store) free() {
	for _, r := range st.regions {
		<-r.Released()
	}
	if st.segment != nil {
		st.segment.Discard()
		st.segment.Free()
	}
}
