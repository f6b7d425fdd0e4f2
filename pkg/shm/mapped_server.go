package shm

import (
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/memfd"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// MappedServer is the owner's side for buffers in segments. Holders need no
// permission to trace the owner: they show a key and are given the segment. So this
// directory, which any of them may see, has ids and nothing else.
type MappedServer struct {
	*leases
	regions   *region.Table
	hugePages func() bool
	using     map[wire.BufferID]*Segment // guarded by segments.mu
}

// NewMappedServer serves those of the regions that offer wire.Mapped. hugePages says whether it may
// move a segment to those, once a holder maps it.
func NewMappedServer(regions *region.Table, hugePages func() bool) (*MappedServer, error) {
	l, err := newLeases()
	return &MappedServer{l, regions, hugePages, map[wire.BufferID]*Segment{}}, err
}

// Close frees the server, once its regions are released and its streams ended.
func (s *MappedServer) Close() { s.directory.close() }

// Publish implements [region.Exporter].
func (s *MappedServer) Publish(r *region.Region) error {
	if r.Offers&wire.Mapped == 0 {
		return nil
	}
	e, err := s.directory.entry(r.ID.Slot())
	if err != nil {
		return fmt.Errorf("growing the table of buffers: %w", err)
	}
	segments.mu.Lock()
	defer segments.mu.Unlock()
	segment := segmentOf(r.Data)
	if segment == nil {
		return errors.New("the shared memory has been freed")
	}
	segment.users++
	s.using[r.ID] = segment
	e.id.Store(uint64(r.ID))
	return nil
}

// Revoke implements [region.Exporter].
func (s *MappedServer) Revoke(batch []*region.Revocation) { s.revoke(batch, wire.Mapped) }

// Released implements [region.Releaser]. Other routes use the memory until then.
func (s *MappedServer) Released(r *region.Region) {
	if r.Offers&wire.Mapped == 0 {
		return
	}
	segments.mu.Lock()
	defer segments.mu.Unlock()
	if segment := s.using[r.ID]; segment != nil {
		delete(s.using, r.ID)
		segment.release()
	}
}

// Service hands out segments.
func (s *MappedServer) Service() link.Service {
	return link.Service{Eviction: link.Optional, Serve: func(stream *link.Stream) {
		if !stream.Unix {
			return
		}
		session := &mappedSession{server: s, stream: stream, given: map[*Segment]struct{}{}}
		defer session.end()
		s.admit(stream, func() {
			for session.answer() == nil {
				continue
			}
		})
	}}
}

// mappedSession is the owner's end of one holder's stream.
type mappedSession struct {
	server  *MappedServer
	stream  *link.Stream
	writing sync.Mutex
	given   map[*Segment]struct{} // guarded by segments.mu
}

func (s *mappedSession) answer() error {
	request, err := wire.ReadMessage(s.stream)
	if err != nil {
		return err
	}
	if wire.Method(request.Code) != wire.MapMethod || len(request.Body) != wire.RangeSize {
		return wire.ErrProtocol
	}
	want := wire.ParseRange(request.Body)
	// Lock before finding the segment, so that a message that it was freed follows this reply.
	s.writing.Lock()
	defer s.writing.Unlock()
	placement, file, status := s.place(&wire.Range{ID: want.ID, Key: want.Key})
	_, err = s.stream.Write((&wire.Message{Code: uint8(status), ID: request.ID, Body: placement.Append(nil)}).Append(nil))
	if status == wire.OK {
		defer fd.Close(file)
		err = errors.Join(err, s.stream.SendFD(file))
	}
	return err
}

// place finds a buffer, and opens its segment for no more than the buffer allows.
func (s *mappedSession) place(want *wire.Range) (_ wire.Placement, file int, _ wire.Status) {
	r, status := s.server.regions.Acquire(want, wire.Read, wire.Mapped)
	if r == nil {
		return wire.Placement{}, -1, status
	}
	defer r.Release()
	segments.mu.Lock()
	defer segments.mu.Unlock()
	segment := s.server.using[r.ID]
	var err error
	if r.Access&wire.Writable == 0 {
		file, err = memfd.ReadOnly(segment.file)
	} else {
		file, err = fd.Open(func() (int, error) { return unix.FcntlInt(uintptr(segment.file), unix.F_DUPFD_CLOEXEC, 0) })
	}
	if err != nil {
		return wire.Placement{}, -1, wire.RouteOff
	}
	segment.collapse(s.server.hugePages)
	s.given[segment], segment.holders[s] = struct{}{}, struct{}{}
	return wire.Placement{
		Segment: segment.id, SegmentSize: uint64(len(segment.Bytes)), Access: r.Access,
		Offset: uint64(transport.AddressOf(r.Data) - transport.AddressOf(segment.Bytes)), Size: uint64(len(r.Data)),
	}, file, wire.OK
}

// tellFreed has the holder unmap a segment. The caller holds segments.mu.
func (s *mappedSession) tellFreed(segment *Segment) {
	delete(s.given, segment)
	panics.Go(func() {
		s.writing.Lock()
		defer s.writing.Unlock()
		_, _ = s.stream.Write((&wire.Message{Code: wire.SegmentFreed, ID: segment.id}).Append(nil)) // a failure ends the session
	})
}

func (s *mappedSession) end() {
	segments.mu.Lock()
	defer segments.mu.Unlock()
	for segment := range s.given {
		delete(segment.holders, s)
	}
}
