// Package tcp is the route that always exists. Payload moves between socket
// and tensor with no copy in between, in frames that gather up to a thousand
// ranges and are pipelined over several streams.
//
//	read:   header, ranges            ->  header, statuses, payload, statuses
//	write:  header, ranges, payload   ->  header, statuses
//
// A write may have a notice before its payload, and its reply then has one more status.
// A read's reply leaves out the ranges that were refused, and its last statuses
// tell of memory that failed while it was being sent.
//
// The relay is the same frames over a ring in shared memory, for a host whose
// kernel refuses direct copies.
//
// Programs use this package through package rdma.
package tcp

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/sock"
	"monarch_rdma/internal/wire"
)

const (
	// dropGrace is how long a frame may hold up a drop before its stream is cut.
	// The holder sends the frame's other ranges again.
	dropGrace = 50 * time.Millisecond
	// spinTime is how long an owner stays awake after a short frame, for the next.
	spinTime = 50 * time.Microsecond
)

// Server is the owner's side.
type Server struct {
	regions *region.Table
	route   wire.Routes
	allowed func() bool
	notices Notices

	mu       sync.Mutex
	sessions map[*session]struct{}
}

// NewServer serves the regions by [wire.TCP] or [wire.Relay], for as long as allowed says so.
func NewServer(regions *region.Table, route wire.Routes, allowed func() bool, notices Notices) *Server {
	return &Server{regions: regions, route: route, allowed: allowed, notices: notices, sessions: map[*session]struct{}{}}
}

// Publish implements [region.Exporter].
func (s *Server) Publish(*region.Region) error { return nil }

// Revoke implements [region.Exporter]. Frames hold leases, which the table
// waits for; this only ends those of a holder that has stalled.
func (s *Server) Revoke(batch []*region.Revocation) {
	var overdue map[*region.Region]bool
	for _, r := range batch {
		if r.Leased() && r.Waited() > dropGrace {
			if overdue == nil {
				overdue = map[*region.Region]bool{}
			}
			overdue[r.Region] = true
		}
	}
	if overdue == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for session := range s.sessions {
		if session.holdsAny(overdue) {
			session.stream.Shutdown()
		}
	}
}

// Visits implements [region.Witness]. Each is one frame.
func (s *Server) Visits() (all []region.Visit) {
	s.mu.Lock()
	sessions := slices.Collect(maps.Keys(s.sessions))
	s.mu.Unlock()
	for _, session := range sessions {
		if visit, inside := session.visit(); inside {
			visit.Peer = session.stream.Caller()
			all = append(all, visit)
		}
	}
	return all
}

// Service answers frames.
func (s *Server) Service() link.Service {
	return link.Service{Serve: s.serve, Fenced: true, Eviction: link.Redialled}
}

func (s *Server) serve(stream *link.Stream) {
	defer stream.Close()
	if s.route == wire.Relay && (!stream.Unix || stream.OfferRing() != nil) {
		return
	}
	session := &session{Server: s, stream: stream}
	s.mu.Lock()
	s.sessions[session] = struct{}{}
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.sessions, session)
	}()
	for sequence := uint64(0); ; sequence++ {
		if session.answer(sequence) != nil {
			return
		}
	}
}

// session is the owner's end of one stream.
type session struct {
	*Server
	stream *link.Stream

	arrived int // bytes of the next request that are known to be there
	vector  sock.Vector
	header  [wire.HeaderSize]byte
	encoded []byte
	ranges  []wire.Range
	before  []byte // the status of each range before its payload moved
	after   []byte

	heldMu sync.Mutex
	held   []*region.Region // for each range, or nil if it was refused
	// Of the frame that holds them:
	kind  wire.Kind
	size  uint64
	began time.Duration // since clockStart
}

var clockStart = time.Now()

func (s *session) answer(sequence uint64) error {
	header, err := s.readRequest(sequence)
	if err != nil {
		return err
	}
	s.stream.Busy()
	defer s.release()
	var size uint64
	switch {
	case header.Notice:
		size, err = s.answerWithNotice()
	case header.Kind == wire.Read:
		size, err = s.acquire(wire.Read), s.sendPayload()
	default:
		if size, err = s.acquire(wire.Write), s.receivePayload(); err == nil {
			err = s.acknowledge()
		}
	}
	s.release()
	s.stream.Idle()
	if err == nil && size <= loneSize {
		if size <= smallSize {
			noteSmallFrame()
		}
		s.arrived = s.stream.Expect(spinTime)
	}
	afterFrame(size)
	return err
}

func (s *session) readRequest(sequence uint64) (header wire.Header, err error) {
	early := 0 // every frame has a range, and taking that with the header saves a system call
	if s.arrived >= wire.HeaderSize+wire.RangeSize {
		early = wire.RangeSize
	}
	s.arrived, s.encoded = 0, resize(s.encoded, early)
	if err := s.receive(s.header[:], s.encoded); err != nil {
		return header, err
	}
	if header, err = wire.ParseHeader(s.header[:]); err != nil {
		return header, err
	}
	if header.Epoch != s.stream.Epoch || header.Sequence != sequence {
		return header, fmt.Errorf("%w: a frame out of turn", wire.ErrProtocol)
	}
	s.encoded = slices.Grow(s.encoded, header.Count*wire.RangeSize-early)[:header.Count*wire.RangeSize]
	if err := s.receive(s.encoded[early:]); err != nil {
		return header, err
	}
	s.ranges, err = wire.ParseRanges(s.ranges[:0], s.encoded)
	return header, err
}

func (s *session) receive(parts ...[]byte) error {
	s.vector.Reset()
	for _, part := range parts {
		s.vector.Add(part)
	}
	return s.stream.Receive(&s.vector)
}

// acquire checks and leases each range, and returns their size in all.
func (s *session) acquire(kind wire.Kind) (size uint64) {
	allowed := s.allowed()
	s.before = s.before[:0]
	s.heldMu.Lock()
	defer s.heldMu.Unlock()
	for i := range s.ranges {
		r, status := (*region.Region)(nil), wire.RouteOff
		if allowed {
			r, status = s.regions.Acquire(&s.ranges[i], kind, s.route)
		}
		s.held, s.before = append(s.held, r), append(s.before, byte(status))
		size += s.ranges[i].Size
	}
	s.after = append(s.after[:0], s.before...)
	s.kind, s.size, s.began = kind, size, time.Since(clockStart)
	return size
}

func (s *session) release() {
	s.vector.Reset()
	s.heldMu.Lock()
	defer s.heldMu.Unlock()
	for _, r := range s.held {
		if r != nil {
			r.Release()
		}
	}
	clear(s.held)
	s.held = s.held[:0]
}

func (s *session) holdsAny(regions map[*region.Region]bool) bool {
	s.heldMu.Lock()
	defer s.heldMu.Unlock()
	return slices.ContainsFunc(s.held, func(r *region.Region) bool { return regions[r] })
}

func (s *session) visit() (_ region.Visit, inside bool) {
	s.heldMu.Lock()
	defer s.heldMu.Unlock()
	return region.Visit{
		Holder: s.stream.Holder, Operation: s.kind.String(), Route: s.route, Bytes: int64(s.size), Age: time.Since(clockStart) - s.began,
	}, slices.ContainsFunc(s.held, func(r *region.Region) bool { return r != nil })
}

func (s *session) memory(i int) []byte {
	if s.held[i] == nil {
		return nil
	}
	return s.held[i].Data[s.ranges[i].Offset:][:s.ranges[i].Size]
}

func (s *session) sendPayload() error {
	s.vector.Reset()
	s.vector.Add(s.header[:])
	s.vector.Add(s.before)
	for i := range s.ranges {
		s.vector.Add(s.memory(i))
	}
	s.vector.Add(s.after)
	for {
		if err := s.stream.Send(&s.vector); !errors.Is(err, sock.ErrFault) {
			return err
		}
		part, left := s.vector.Skip()
		s.after[part-2] = byte(wire.BadMemory)
		if err := s.stream.Pad(left); err != nil {
			return err
		}
	}
}

func (s *session) receivePayload() error {
	s.vector.Reset()
	for i, r := range s.held {
		if r == nil {
			s.vector.AddHole(s.ranges[i].Size)
		} else {
			s.vector.Add(s.memory(i))
		}
	}
	err := receiveAround(s.stream, &s.vector, func(part int) {
		if s.held[part] != nil {
			s.after[part] = byte(wire.BadMemory)
		}
	})
	s.release()
	return err
}

func (s *session) acknowledge() error {
	s.vector.Reset()
	s.vector.Add(s.header[:])
	s.vector.Add(s.after)
	return s.stream.Send(&s.vector)
}

// receiveAround fills v, and discards what was meant for a part that faults.
func receiveAround(stream *link.Stream, v *sock.Vector, faulted func(part int)) error {
	for {
		if err := stream.Receive(v); !errors.Is(err, sock.ErrFault) {
			return err
		}
		part, left := v.Skip()
		faulted(part)
		if err := stream.Discard(left); err != nil {
			return err
		}
	}
}

func resize(b []byte, size int) []byte { return slices.Grow(b[:0], size)[:size] }
