package session

import (
	"context"
	"time"

	"monarch_rdma/internal/gate"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/wire"
)

// GateService serves the same gates to holders that lack the model service. It knows
// only versions, and gives each stream one place at a time, with no deadline.
func (s *Server) GateService() link.Service {
	return link.Service{Serve: func(stream *link.Stream) {
		h := &gateStream{server: s, stream: stream}
		link.Answer(stream, map[wire.Method]link.Method{
			wire.RequestMethod: h.request, wire.AwaitMethod: h.await, wire.BeginMethod: h.begin, wire.LeaveMethod: h.leave,
		}, 1, 1024)
		if h.writing {
			fence(stream, false)
		}
		h.quit()
	}}
}

// gateStream is the owner's end of one such stream. Its methods run one at a time.
type gateStream struct {
	server   *Server
	stream   *link.Stream
	rank     *Rank
	place    *gate.Place
	patience time.Duration
	writing  bool
}

func (h *gateStream) quit() {
	if h.place != nil {
		h.place.Leave()
		h.forget()
	}
}

func (h *gateStream) forget() {
	h.server.visitors.remove(h.place)
	h.place, h.writing = nil, false
}

func gateReply(version int64, inside bool) (wire.Status, []byte) {
	return wire.OK, (&wire.GateReply{Version: version, Inside: inside}).Append(nil)
}

func (h *gateStream) request(_ context.Context, body []byte) (wire.Status, []byte) {
	request, err := wire.ParseWait(body)
	if err != nil {
		return wire.BadRequest, nil
	}
	h.quit()
	h.rank, h.patience = h.server.Find(&request.Counter), time.Duration(request.Nanoseconds)
	switch {
	case h.rank == nil:
		return wire.Unknown, nil
	case h.rank.Snapshots != nil: // whose handle such a holder cannot even parse
		return wire.BadRequest, nil
	case !request.Write:
		h.place = h.rank.Gate.Read(wire.Stamp{Version: request.AtLeast})
	case h.rank.OpenToWriters():
		h.place = h.rank.Gate.Write(gate.Update{Remote: true})
	default:
		return wire.ReadOnly, nil
	}
	h.server.visitors.add(h.place, h.stream, h.rank, request.Write)
	state := h.place.State()
	if state.Inside {
		return gateReply(state.Committed.Version, true)
	}
	return gateReply(max(state.Committed.Version+1, request.AtLeast), false)
}

func (h *gateStream) await(ctx context.Context, _ []byte) (wire.Status, []byte) {
	if h.place == nil {
		return wire.BadRequest, nil
	}
	Await(ctx, h.place, h.patience)
	if h.rank.Gate.Closed() {
		return wire.Unknown, nil
	}
	state := h.place.State()
	return gateReply(state.Committed.Version, state.Inside)
}

func (h *gateStream) begin(context.Context, []byte) (wire.Status, []byte) {
	if h.place == nil {
		return wire.BadRequest, nil
	}
	h.writing = h.place.Start()
	return gateReply(h.place.State().Committed.Version, h.writing)
}

func (h *gateStream) leave(_ context.Context, body []byte) (wire.Status, []byte) {
	if h.place == nil || len(body) != 1 {
		return wire.BadRequest, nil
	}
	var state wire.GateState
	if body[0] == 1 {
		state = h.place.Commit(0)
	} else {
		state = h.place.Leave()
	}
	h.forget()
	return gateReply(state.Committed.Version, state.Inside)
}

// Await waits until a place has settled, or ctx has ended. A writer that has waited out
// its patience puts the readers out, and they start again.
func Await(ctx context.Context, p *gate.Place, patience time.Duration) {
	defer time.AfterFunc(patience, p.EvictReaders).Stop()
	select {
	case <-p.Settled():
	case <-ctx.Done():
	}
}
