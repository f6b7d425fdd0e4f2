// Package inbox is messages from holders to an owner, written once for all routes.
//
// An owner keeps nothing for a sender that finds no room: it refuses the message, and the sender
// waits on its control stream and then sends it again. So a full inbox holds up no stream.
package inbox

import (
	"sync"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/once"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/wire"
)

// Server is the owner's side. Each inbox is a region, which gives it its key and its drop.
type Server struct {
	regions   *region.Table
	delivered *once.Record

	mu    sync.Mutex
	boxes map[wire.BufferID]*Box
}

// NewServer has no inboxes yet.
func NewServer(regions *region.Table, delivered *once.Record) *Server {
	return &Server{regions: regions, delivered: delivered, boxes: map[wire.BufferID]*Box{}}
}

// Add makes a region an inbox, unless it has been dropped.
func (s *Server) Add(inbox *wire.Range) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r, _ := s.regions.Acquire(inbox, wire.Read, 0); r != nil {
		s.boxes[r.ID] = &Box{key: r.Key}
		r.Release()
	}
}

// Find returns nil for an inbox that has been dropped, or for a wrong key.
func (s *Server) Find(inbox *wire.Range) *Box {
	s.mu.Lock()
	defer s.mu.Unlock()
	if b := s.boxes[inbox.ID]; b != nil && b.key.Equal(&inbox.Key) {
		return b
	}
	return nil
}

// Publish implements [region.Exporter].
func (s *Server) Publish(*region.Region) error { return nil }

// Revoke implements [region.Exporter]. It discards the messages, and fails whoever is waiting.
func (s *Server) Revoke(batch []*region.Revocation) {
	for _, r := range batch {
		s.mu.Lock()
		b := s.boxes[r.ID]
		s.mu.Unlock()
		if b != nil {
			b.drop()
			s.mu.Lock()
			delete(s.boxes, r.ID)
			s.mu.Unlock()
		}
	}
}

// Deliver puts a notice's message in its inbox, unless it has done so before.
func (s *Server) Deliver(n *wire.Notice) wire.Status {
	return s.delivered.Do(n.Serial, func() wire.Status {
		b := s.Find(&n.Target)
		if b == nil {
			return wire.Unknown
		}
		return b.put(n.Data, n.Waited)
	})
}

// AnswerRoom is the [link.Handler] that waits for room.
func (s *Server) AnswerRoom(body []byte, reply func(wire.Status, []byte)) (cancel func() bool) {
	if len(body) != wire.RangeSize {
		reply(wire.BadRequest, nil)
		return nil
	}
	want := wire.ParseRange(body)
	b := s.Find(&want)
	if b == nil {
		reply(wire.Unknown, nil)
		return nil
	}
	return b.watch(&b.senders, func(status wire.Status) { reply(status, nil) })
}

// Service takes messages. It is fenced, so that one which has failed never arrives after a later one.
func (s *Server) Service() link.Service {
	return link.Service{Fenced: true, Eviction: link.Redialled, Serve: func(stream *link.Stream) {
		link.AnswerLongInTurn(stream, wire.MaxNoticeBody, func(request wire.Message) (wire.Status, []byte) {
			stream.Busy()
			defer stream.Idle()
			defer wire.FreeBody(request.Body)
			n, err := wire.ParseNotice(request)
			if err != nil || n.Method != wire.NotifyMethod {
				return wire.BadRequest, nil
			}
			return s.Deliver(&n), nil
		})
	}}
}
