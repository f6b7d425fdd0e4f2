// Package stage moves tensors whose runs are too short to move one by one.
//
// Such a tensor goes in blocks, each dense in the order of the owner's memory.
// Where the owner's layout is not that already, the owner packs the block into
// a stage: a temporary buffer that any transport can move, and that lasts as long
// as the stream that asked for it. The holder does the same on its side.
package stage

import (
	"sync/atomic"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/safe"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/wire"
)

// maxStages bounds an owner's memory. A holder that finds none free tries again.
const maxStages = 256

// Server is the owner's side.
type Server struct {
	regions *region.Table
	offers  func() wire.Routes
	open    atomic.Int64
}

// NewServer returns a server whose stages offer those routes.
func NewServer(regions *region.Table, offers func() wire.Routes) *Server {
	return &Server{regions: regions, offers: offers}
}

// Open returns how many of the table's regions are stages.
func (s *Server) Open() int { return int(s.open.Load()) }

// Service starts each stream with a message that has a stage's range as its body
// and its routes as its id, and then packs and unpacks.
func (s *Server) Service() link.Service {
	return link.Service{Fenced: true, Serve: func(stream *link.Stream) {
		defer s.open.Add(-1)
		if s.open.Add(1) > maxStages {
			return
		}
		stage, err := s.regions.Expose(make([]byte, wire.StageSize), wire.Writable, s.offers(), nil)
		if err != nil {
			return
		}
		defer func() { <-s.regions.Drop(stage) }()
		whole := wire.Range{ID: stage.ID, Key: stage.Key, Size: wire.StageSize}
		if _, err := stream.Write((&wire.Message{ID: uint64(stage.Offers), Body: whole.Append(nil)}).Append(nil)); err == nil {
			link.AnswerInTurn(stream, func(request wire.Message) (wire.Status, []byte) { return s.copy(stage.Data, request), nil })
		}
	}}
}

func (s *Server) copy(stage []byte, request wire.Message) wire.Status {
	kind := map[wire.Method]wire.Kind{wire.PackMethod: wire.Read, wire.UnpackMethod: wire.Write}[wire.Method(request.Code)]
	block, err := wire.ParseBlock(request.Body)
	if err != nil || kind == 0 {
		return wire.BadRequest
	}
	r, status := s.regions.Acquire(&block.Buffer, kind, 0)
	if r == nil {
		return status
	}
	defer r.Release()
	if !transfer(block.Shape, block.Run, r.Data[block.Buffer.Offset:], block.View, stage, kind == wire.Write) {
		return wire.BadMemory
	}
	return wire.OK
}

// transfer copies between a view of a user's memory and a dense stage, and
// reports whether that memory was there.
func transfer(shape []int64, run int64, memory []byte, view stride.View, stage []byte, toMemory bool) bool {
	low, high, _ := view.Bounds(shape, run)
	return safe.Touch(memory[low:high], toMemory, func() {
		if toMemory {
			stride.Copy(shape, run, memory, view, stage, stride.Dense(shape, run))
		} else {
			stride.Copy(shape, run, stage, stride.Dense(shape, run), memory, view)
		}
	}) == nil
}
