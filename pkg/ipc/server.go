// Package ipc is the route between GPUs on one host. The holder maps the segments
// that a buffer lies in, and its GPU copies.
//
// A segment may not be freed while it is mapped. So a holder has each buffer on
// loan, and a drop recalls the loans and waits for them. A segment holds other
// tensors too, and cannot be lent for reading alone: only processes of the owner's
// own user can borrow.
//
// Programs use this package through package rdma.
package ipc

import (
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// A dead holder's socket can close before its GPU has stopped. gpuDrainTime is many
// times its longest batch.
const gpuDrainTime = 500 * time.Millisecond

// Server is the owner's side.
type Server struct {
	regions *region.Table

	mu        sync.Mutex
	borrowers map[wire.BufferID]map[*session]struct{}
}

// session is the owner's end of one holder's stream.
type session struct {
	stream  *link.Stream
	pid     int
	writing sync.Mutex
	lent    map[wire.BufferID]bool // whether it has been recalled; guarded by Server.mu
}

// NewServer serves those of the regions that offer wire.IPC.
func NewServer(regions *region.Table) *Server {
	return &Server{regions: regions, borrowers: map[wire.BufferID]map[*session]struct{}{}}
}

// Publish implements [region.Exporter].
func (s *Server) Publish(*region.Region) error { return nil }

// Revoke implements [region.Exporter].
func (s *Server) Revoke(batch []*region.Revocation) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range batch {
		for holder := range s.borrowers[r.ID] {
			r.HeldBy(holder.pid)
			if recalled := holder.lent[r.ID]; recalled {
				continue
			}
			holder.lent[r.ID] = true
			panics.Go(func() {
				holder.writing.Lock()
				defer holder.writing.Unlock()
				_ = send(holder.stream, wire.Recall, (&wire.Range{ID: r.ID, Key: r.Key}).Append(nil)) // a failure ends the session
			})
		}
	}
}

// noteLoan, noteReturn and noteAllReturned are called with mu held.
func (s *Server) noteLoan(h *session, id wire.BufferID) {
	if s.borrowers[id] == nil {
		s.borrowers[id] = map[*session]struct{}{}
	}
	s.borrowers[id][h], h.lent[id] = struct{}{}, false
}

func (s *Server) noteReturn(h *session, id wire.BufferID) {
	delete(h.lent, id)
	delete(s.borrowers[id], h)
	if len(s.borrowers[id]) == 0 {
		delete(s.borrowers, id)
	}
}

func (s *Server) noteAllReturned(h *session) {
	for id := range h.lent {
		s.noteReturn(h, id)
	}
}

func send(stream *link.Stream, code uint8, body []byte) error {
	_, err := stream.Write((&wire.Message{Code: code, Body: body}).Append(nil))
	return err
}

// Service lends buffers.
func (s *Server) Service() link.Service {
	return link.Service{Eviction: link.Optional, Serve: func(stream *link.Stream) {
		holder := &session{stream: stream, lent: map[wire.BufferID]bool{}}
		if !stream.Unix || !holder.greet() {
			return
		}
		holder.pid, _, _ = stream.Credentials() // only for messages
		for s.answer(holder) == nil {
			continue
		}
		var owes bool
		if s.update(func() { owes = len(holder.lent) > 0 }); owes {
			stream.Shutdown()
			time.Sleep(gpuDrainTime)
		}
		s.update(func() { s.noteAllReturned(holder) })
	}}
}

func (s *Server) update(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

// greet lends the sample of the GPU that the holder names, for it to prove the path with.
func (h *session) greet() bool {
	var number [1]byte
	if _, err := io.ReadFull(h.stream, number[:]); err != nil {
		return false
	}
	switch _, uid, err := h.stream.Credentials(); {
	case err != nil || uid != os.Geteuid():
		_ = h.refuse(wire.Range{}, errors.New("it runs as another user"))
	case cuda.Opened(wire.GPU(number[0])) == nil:
		_ = h.refuse(wire.Range{}, errors.New("it has no such GPU"))
	default:
		gpu := cuda.Opened(wire.GPU(number[0]))
		return h.lend(&region.Region{Data: gpu.Sample, GPU: gpu}) == nil && send(h.stream, uint8(wire.OK), gpu.SampleBytes) == nil
	}
	return false
}

func (h *session) refuse(buffer wire.Range, why error) error {
	return send(h.stream, uint8(wire.Unregistered), append(buffer.Append(nil), why.Error()...))
}

func (s *Server) answer(h *session) error {
	request, err := wire.ReadMessage(h.stream)
	if err != nil || len(request.Body) != wire.RangeSize {
		return wire.ErrProtocol
	}
	want := wire.ParseRange(request.Body)
	switch method := wire.Method(request.Code); {
	case method == wire.ReturnMethod && want.ID == 0:
		s.update(func() { s.noteAllReturned(h) })
	case method == wire.ReturnMethod:
		s.update(func() { s.noteReturn(h, want.ID) })
	case method == wire.BorrowMethod:
		h.writing.Lock() // from before the lease, so that a recall comes after the loan
		defer h.writing.Unlock()
		r, status := s.regions.Acquire(&want, wire.Read, wire.IPC)
		if r == nil {
			return send(h.stream, uint8(status), request.Body)
		}
		defer r.Release()
		s.update(func() { s.noteLoan(h, r.ID) })
		return h.lend(r)
	default:
		return wire.ErrProtocol
	}
	return nil
}

// lend sends each of a region's segments, in order.
func (h *session) lend(r *region.Region) error {
	buffer := wire.Range{ID: r.ID, Key: r.Key, Offset: uint64(transport.AddressOf(r.Data)), Size: uint64(len(r.Data))}
	for at := buffer.Offset; at < buffer.Offset+buffer.Size; {
		segment, err := r.GPU.SegmentAt(at)
		var share cuda.Share
		if err == nil {
			share, err = r.GPU.Share(segment)
		}
		if err != nil {
			return h.refuse(buffer, err)
		}
		loan := wire.Loan{Buffer: buffer, Access: r.Access, Base: segment.Base, Size: segment.Size, File: share.File >= 0, Handle: share.Handle, Fabric: share.Fabric}
		if err = send(h.stream, uint8(wire.OK), loan.Append(nil)); loan.File {
			err = errors.Join(err, h.stream.SendFD(share.File))
			fd.Close(share.File)
		}
		if err != nil {
			return err
		}
		at = segment.Base + segment.Size
	}
	return nil
}
