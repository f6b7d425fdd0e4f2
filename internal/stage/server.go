// Package stage moves what no transport can take as it lies: tensors whose runs are
// too short to move one by one, and a GPU's memory.
//
// Such a tensor goes in chunks, each dense in the order of the owner's memory.
// Where the owner's layout is not that already, the owner packs the chunk into
// a stage: a temporary buffer that any transport can move, and that lasts as long
// as the stream that asked for it. The holder does the same on its side.
package stage

import (
	"cmp"
	"sync/atomic"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/wire"
)

// Server is the owner's side.
type Server struct {
	regions *region.Table
	offers  func() wire.Routes
	pool    pool
	open    atomic.Int64
}

// NewServer returns a server whose stages offer those routes.
func NewServer(regions *region.Table, offers func() wire.Routes) *Server {
	return &Server{regions: regions, offers: offers, pool: pool{held: map[wire.HolderID]int{}}}
}

// Open returns how many of the table's regions are stages.
func (s *Server) Open() int { return int(s.open.Load()) }

// Service starts each stream with a message that has a stage's range as its body
// and its routes as its id, and then packs and unpacks.
func (s *Server) Service() link.Service {
	return link.Service{Fenced: true, Eviction: link.Redialled, Serve: s.serve}
}

func (s *Server) serve(stream *link.Stream) {
	stream.Busy() // until it ends, since a stage is in use between requests too
	l := s.pool.borrow(stream)
	if l == nil {
		return
	}
	// A stage that has been taken back stays until its holder has ended its copy.
	defer s.open.Add(-1)
	if s.open.Add(1) > 2*maxStages {
		s.pool.end(l)
		return
	}
	b := takeBuffer()
	defer b.give()
	clear(b.bytes) // it may still hold another holder's data
	stage, err := s.regions.Expose(b.bytes, nil, wire.Writable, s.offers(), nil)
	if err != nil {
		s.pool.end(l)
		return
	}
	defer func() { <-s.regions.Drop(stage) }()
	defer s.pool.end(l)
	defer stream.Close() // now, since a frozen holder can hold the drop up
	l.stage.Store(stage)
	whole := wire.Range{ID: stage.ID, Key: stage.Key, Size: wire.StageSize}
	if _, err := stream.Write((&wire.Message{ID: uint64(stage.Offers), Body: whole.Append(nil)}).Append(nil)); err != nil {
		return
	}
	used := false
	link.AnswerInTurn(stream, func(request wire.Message) (wire.Status, []byte) {
		// A chunk takes one request, so an earlier one shows that the holder has had its turn.
		if used && l.recalled.Load() {
			stream.Shutdown()
			return wire.Unknown, nil
		}
		used = true
		return s.answer(b, request)
	})
}

func (s *Server) answer(stage *buffer, request wire.Message) (wire.Status, []byte) {
	switch wire.Method(request.Code) {
	case wire.PackMethod:
		return s.copyChunk(stage, request.Body, wire.Read), nil
	case wire.UnpackMethod:
		return s.copyChunk(stage, request.Body, wire.Write), nil
	case wire.GatherMethod:
		return s.copyRanges(stage, request.Body, wire.Read)
	case wire.ScatterMethod:
		return s.copyRanges(stage, request.Body, wire.Write)
	}
	return wire.BadRequest, nil
}

func (s *Server) copyChunk(stage *buffer, body []byte, kind wire.Kind) wire.Status {
	chunk, err := wire.ParseChunk(body)
	if err != nil {
		return wire.BadRequest
	}
	r, status := s.regions.Acquire(&chunk.Buffer, kind, 0)
	if r == nil {
		return status
	}
	defer r.Release()
	switch err := (strided{r.Data[chunk.Buffer.Offset:], r.GPU, chunk.Shape, chunk.Run, chunk.View}).transfer(stage, kind == wire.Write); {
	case err == nil:
		return wire.OK
	case r.GPU != nil:
		return wire.GPUFailed
	}
	return wire.BadMemory
}

// copyRanges copies between ranges on one GPU and the stage, where they lie end to end.
func (s *Server) copyRanges(stage *buffer, body []byte, kind wire.Kind) (_ wire.Status, statuses []byte) {
	ranges, err := wire.ParseRanges(nil, body)
	if err != nil {
		return wire.BadRequest, nil
	}
	var gpu *cuda.Device
	var copies [][2][]byte
	rest := stage.bytes
	for _, want := range ranges {
		if want.Size > uint64(len(rest)) {
			return wire.BadRequest, nil
		}
		r, status := s.regions.Acquire(&want, kind, 0)
		if r != nil {
			defer r.Release()
			if gpu = cmp.Or(gpu, r.GPU); r.GPU == nil || r.GPU != gpu {
				return wire.BadRequest, nil
			}
			copies = append(copies, [2][]byte{r.Data[want.Offset:][:want.Size], rest})
		}
		statuses, rest = append(statuses, byte(status)), rest[want.Size:]
	}
	if gpu != nil && stage.batch(gpu, func(q *cuda.Queue) {
		for _, c := range copies {
			q.Copy(directed(c[0], c[1], kind == wire.Write))
		}
	}) != nil {
		return wire.GPUFailed, nil
	}
	return wire.OK, statuses
}
