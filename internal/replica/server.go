package replica

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// maxOpen is how many requests of one stream are worked on at once.
const maxOpen = 64

// Server is a process's block service. For its models it prepares blocks, says who copies from
// whom, and keeps a roster. For its replicas it gives out the blocks that they have.
type Server struct {
	regions *region.Table
	// mayInline reports whether payload may leave in a reply, which is to say by TCP.
	mayInline func() bool
	log       func(level slog.Level, format string, args ...any)
	working   chan struct{} // has one for each request that is using a core

	mu      sync.Mutex
	offers  map[wire.BufferID]*offer  // by contact
	rounds  map[wire.BufferID]*rounds // by gate
	rosters map[wire.BufferID]*roster // likewise
}

// NewServer returns one that has to be an exporter of the table.
func NewServer(regions *region.Table, mayInline func() bool, log func(slog.Level, string, ...any)) *Server {
	return &Server{
		regions: regions, mayInline: mayInline, log: log, working: make(chan struct{}, transport.Cores),
		offers: map[wire.BufferID]*offer{}, rounds: map[wire.BufferID]*rounds{}, rosters: map[wire.BufferID]*roster{},
	}
}

// Service is the block service.
func (s *Server) Service() link.Service {
	return link.Service{Eviction: link.Redialled, Serve: func(stream *link.Stream) {
		var mu sync.Mutex
		open := 0
		count := func(change int) {
			mu.Lock()
			defer mu.Unlock()
			if open += change; open > 0 {
				stream.Busy()
			} else {
				stream.Idle()
			}
		}
		end := new(streamEnd)
		methods := map[wire.Method]link.Method{
			wire.PrepareMethod: s.prepare, wire.ReportMethod: s.report, wire.QuitMethod: s.quit,
			wire.TakeMethod: s.take, wire.OverlapMethod: s.overlap, wire.CheckInMethod: s.checkIn(end), wire.RosterMethod: s.listReplicas,
		}
		for code, method := range methods {
			methods[code] = func(ctx context.Context, body []byte) (wire.Status, []byte) {
				count(1)
				defer count(-1)
				return method(ctx, body)
			}
		}
		link.Answer(stream, methods, maxOpen, wire.MaxBody)
		if !stream.Reclaimed() {
			end.Store(new(time.Now()))
		}
	}}
}

// Publish implements [region.Exporter].
func (s *Server) Publish(*region.Region) error { return nil }

// Revoke implements [region.Exporter].
func (s *Server) Revoke([]*region.Revocation) {}

// Released implements [region.Releaser].
func (s *Server) Released(r *region.Region) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.rounds, r.ID)
	delete(s.rosters, r.ID)
	delete(s.offers, r.ID)
}

func (s *Server) drop(buffers []wire.BufferID) (released []<-chan struct{}) {
	var all []*region.Region
	for _, id := range buffers {
		if r := s.regions.Find(id); r != nil {
			all = append(all, r)
		}
	}
	s.regions.DropAll(all)
	for _, r := range all {
		released = append(released, r.Released())
	}
	return released
}

func (s *Server) setOffer(contact wire.BufferID, o *offer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.offers[contact] = o; o == nil {
		delete(s.offers, contact)
	}
}

// withKey calls f under mu, if the buffer is live and that is its key.
func (s *Server) withKey(buffer *wire.Range, f func()) {
	if r, _ := s.regions.Acquire(buffer, wire.Read, 0); r != nil {
		defer r.Release()
		s.mu.Lock()
		defer s.mu.Unlock()
		f()
	}
}

func (s *Server) findOffer(body []byte) (o *offer, request wire.Take, _ wire.Status) {
	request, err := wire.ParseTake(body)
	if err != nil {
		return nil, request, wire.BadRequest
	}
	s.withKey(&request.Contact, func() { o = s.offers[request.Contact.ID] })
	if o == nil || o.round != request.Round {
		return nil, request, wire.Unknown
	}
	return o, request, wire.OK
}

func (s *Server) take(ctx context.Context, body []byte) (wire.Status, []byte) {
	o, request, status := s.findOffer(body)
	if o == nil {
		return status, nil
	}
	return o.answer(ctx, s, &request)
}

func (s *Server) overlap(_ context.Context, body []byte) (wire.Status, []byte) {
	o, request, status := s.findOffer(body)
	if o == nil {
		return status, nil
	}
	has := make([]byte, len(request.IDs))
	for i, id := range request.IDs {
		if _, ok := o.plan.byID[id]; ok {
			has[i] = 1
		}
	}
	return wire.OK, has
}
