package session

import (
	"context"
	"sync"
	"time"

	"monarch_rdma/internal/gate"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/wire"
)

const (
	// maxPlaces is how many places one stream may have, and how many replies it may be waiting for.
	maxPlaces = 1 << 14
	// writerGrace is how long a writer that cannot be banned has to notice that its TCP
	// stream has been cut, and stop writing, before its gate opens to the next.
	writerGrace = 2 * time.Second
)

// Service is the model service. A stream's places end with it, so a holder that dies lets go at once.
func (s *Server) Service() link.Service {
	return link.Service{Eviction: link.Redialled, Serve: func(stream *link.Stream) {
		h := &modelStream{server: s, stream: stream, places: map[int64]*place{}}
		h.ctx, h.hangUp = context.WithCancel(context.Background())
		defer h.end()
		for {
			request, err := wire.ReadMessage(stream)
			if err != nil {
				return
			}
			h.answer(request)
		}
	}}
}

// modelStream is the owner's end of one stream. Requests take effect in order, and only their
// replies may wait.
type modelStream struct {
	server  *Server
	stream  *link.Stream
	ctx     context.Context // ends with the stream
	hangUp  context.CancelFunc
	later   sync.WaitGroup
	sending sync.Mutex

	mu         sync.Mutex
	places     map[int64]*place
	unanswered int
}

// place is a holder's, at one rank's gate.
type place struct {
	position
	rank    *Rank
	request wire.Enter
	timers  []*time.Timer
	writing bool // guarded by modelStream.mu
}

// position is a [*gate.Place], or at a rank that serves snapshots a [*pin].
type position interface {
	Settled() <-chan struct{}
	State() wire.GateState
	Leave() wire.GateState
}

// A replier computes a reply, without the lock. It may wait.
type replier func() (wire.Status, []byte)

func refuse(status wire.Status) replier { return func() (wire.Status, []byte) { return status, nil } }

func (h *modelStream) answer(request wire.Message) {
	h.mu.Lock()
	h.stream.Busy()
	reply, slow := refuse(wire.TooMany), false
	if h.unanswered++; h.unanswered <= maxPlaces || wire.Method(request.Code) == wire.ExitMethod {
		reply, slow = h.apply(wire.Method(request.Code), request.Body)
	}
	h.mu.Unlock()
	send := func() {
		status, body := reply()
		h.sending.Lock()
		_, _ = h.stream.Write((&wire.Message{Code: uint8(status), ID: request.ID, Body: body}).Append(nil)) // a failure ends the reading too
		h.sending.Unlock()
		h.mu.Lock()
		defer h.mu.Unlock()
		h.unanswered--
		h.noteIdle()
	}
	if !slow {
		send()
		return
	}
	h.later.Add(1)
	panics.Go(func() {
		defer h.later.Done()
		send()
	})
}

func (h *modelStream) noteIdle() {
	if h.unanswered == 0 && len(h.places) == 0 {
		h.stream.Idle()
	}
}

// apply is called with mu held. slow says that the reply may take a while.
func (h *modelStream) apply(method wire.Method, body []byte) (reply replier, slow bool) {
	switch method {
	case wire.EnterMethod, wire.PinMethod:
		if request, err := wire.ParseEnter(body); err == nil {
			return h.enter(request, method == wire.PinMethod)
		}
	case wire.RenewMethod:
		if number, err := wire.ParseValue(body); err == nil {
			return renew(h.places[number]), false
		}
	case wire.StartMethod:
		if number, err := wire.ParseValue(body); err == nil {
			return h.start(h.places[number]), false
		}
	case wire.ExitMethod:
		if request, err := wire.ParseExit(body); err == nil {
			return h.exit(request), false
		}
	case wire.DigestMethod:
		if request, err := wire.ParseDigest(body); err == nil {
			p := h.places[request.Place]
			return h.digest(p, request.Entries), p != nil // so that only a holder of a key can leave work waiting
		}
	case wire.LookMethod:
		if len(body) == wire.RangeSize {
			versions := wire.ParseRange(body)
			return h.withRank(&versions, (*Rank).look), false
		}
	case wire.ActivityMethod:
		return h.activity(body), false
	case wire.FetchMethod:
		if request, err := wire.ParseFetch(body); err == nil {
			return h.withRank(&request.Gate, func(r *Rank) (wire.Status, []byte) { return wire.OK, r.page(&request) }), false
		}
	}
	return refuse(wire.BadRequest), false
}

func (h *modelStream) withRank(versions *wire.Range, f func(*Rank) (wire.Status, []byte)) replier {
	r := h.server.Find(versions)
	if r == nil {
		return refuse(wire.Unknown)
	}
	return func() (wire.Status, []byte) { return f(r) }
}

func (h *modelStream) enter(request wire.Enter, pins bool) (reply replier, slow bool) {
	rank, p := h.server.Find(&request.Gate), h.places[request.Place]
	switch {
	case rank == nil:
		return refuse(wire.Unknown), false
	case request.Write && !rank.OpenToWriters():
		return refuse(wire.ReadOnly), false
	case pins != (rank.Snapshots != nil):
		return refuse(wire.BadRequest), false
	case p == nil && len(h.places) == maxPlaces:
		return refuse(wire.TooMany), false
	case p != nil && (p.rank != rank || p.writing || p.request.Write != request.Write):
		return refuse(wire.BadRequest), false
	case p == nil || !p.serves(request.Least):
		if p != nil {
			h.remove(p).Leave()
		}
		p = h.add(rank, request)
	}
	return func() (wire.Status, []byte) {
		if !p.settled() {
			ctx, stop := context.WithTimeout(h.ctx, time.Duration(request.Wait))
			defer stop()
			select {
			case <-p.Settled():
			case <-ctx.Done():
			}
		}
		if rank.Gate.Closed() {
			return wire.Unknown, nil
		}
		if pins {
			pinned := p.position.(*pin).pinned()
			return wire.OK, pinned.Append(nil)
		}
		return rank.describe(p.State())
	}, !p.settled()
}

func (p *place) settled() bool {
	select {
	case <-p.Settled():
		return true
	default:
		return false
	}
}

// serves reports whether the place will do for a new request. One that is inside at a good
// stamp has to stay: to leave would let the next update in, and a distant reader would never catch up.
func (p *place) serves(least wire.Stamp) bool {
	settled, state := p.settled(), p.State()
	if state.Inside {
		return state.Committed.Reaches(least)
	}
	return !settled && p.request.Least == least
}

// add takes a new place, which lasts until its holder's deadline at most.
func (h *modelStream) add(rank *Rank, request wire.Enter) *place {
	p := &place{rank: rank, request: request}
	h.places[request.Place] = p
	after := func(nanoseconds int64, f func()) {
		p.timers = append(p.timers, time.AfterFunc(time.Duration(nanoseconds), f))
	}
	switch {
	case request.Write:
		writer := rank.Gate.Write(gate.Update{Remote: true})
		p.position = writer
		after(request.Patience, writer.EvictReaders)
	case rank.Snapshots != nil:
		p.position = rank.Snapshots.read(request.Least)
	default:
		p.position = rank.Gate.Read(request.Least)
	}
	h.server.visitors.add(p.position, h.stream, rank, request.Write)
	if request.Deadline > 0 {
		after(request.Deadline, func() { h.expire(p) })
	}
	return p
}

func (h *modelStream) expire(p *place) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case h.places[p.request.Place] != p:
	case !p.writing:
		h.remove(p).Leave()
		h.noteIdle()
	case p.request.Disposable:
		h.stream.Shutdown() // modelStream.end then bans the writer
	}
}

func (h *modelStream) remove(p *place) *place {
	delete(h.places, p.request.Place)
	h.server.visitors.remove(p.position)
	for _, timer := range p.timers {
		timer.Stop()
	}
	return p
}

// report answers with the state of a place, which is nil once its deadline has passed.
func (p *place) report() (wire.Status, []byte) {
	if p == nil {
		return wire.OK, new(wire.GateState).Append(nil)
	}
	return p.rank.describe(p.State())
}

func renew(p *place) replier {
	if p != nil && p.rank.Snapshots != nil {
		p.position.(*pin).renew()
	}
	return p.report
}

func (h *modelStream) start(p *place) replier {
	if p != nil && p.request.Write {
		p.writing = p.position.(*gate.Place).Start()
	}
	return p.report
}

func (h *modelStream) exit(request wire.Exit) replier {
	var state wire.GateState
	switch p := h.places[request.Place]; {
	case p == nil:
	case !p.writing:
		state = h.remove(p).Leave()
	case request.Writes > 0:
		state = h.remove(p).position.(*gate.Place).Commit(request.Writes)
	default: // a writer gives up by hanging up, so that it is fenced
		return refuse(wire.BadRequest)
	}
	return func() (wire.Status, []byte) { return wire.OK, state.Append(nil) }
}

func (h *modelStream) digest(p *place, entries []int64) replier {
	return func() (wire.Status, []byte) {
		var hashes wire.Hashes
		for _, entry := range entries {
			if p == nil || h.ctx.Err() != nil || !p.settled() {
				return wire.OK, nil
			}
			hash, status := p.hash(entry)
			if !p.State().Inside {
				return wire.OK, nil
			}
			if status != wire.OK {
				return status, nil
			}
			hashes = append(hashes, hash)
		}
		return wire.OK, hashes.Append(nil)
	}
}

// hash returns an entry's, which means nothing unless the place is still inside afterwards.
func (p *place) hash(entry int64) (uint64, wire.Status) {
	if pinned, ok := p.position.(*pin); ok {
		return pinned.hash(entry)
	}
	if state := p.State(); state.Inside {
		return p.rank.hash(entry, state.Committed)
	}
	return 0, wire.OK
}

// end gives up every place. A writer's gate stays shut until its writes can no longer land.
func (h *modelStream) end() {
	h.hangUp()
	h.stream.Shutdown()
	h.later.Wait()
	h.mu.Lock()
	defer h.mu.Unlock()
	var writers []*place
	for _, p := range h.places {
		if h.remove(p); p.writing {
			writers = append(writers, p)
		} else {
			p.Leave()
		}
	}
	if len(writers) > 0 {
		fence(h.stream, writers[0].request.Disposable)
	}
	for _, p := range writers {
		p.Leave()
	}
}

// fence stops a writer whose stream has ended.
func fence(stream *link.Stream, disposable bool) {
	if disposable {
		stream.BanHolder()
		return
	}
	if !stream.Unix {
		time.Sleep(writerGrace)
	}
	stream.FenceHolder()
}
