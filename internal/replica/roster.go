package replica

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/chain"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/wire"
)

const (
	// maxRoster is how many replicas of one model an owner keeps. The longest silent makes room for another.
	maxRoster = chain.MaxMembers
	// keepDisconnected is how long a replica stays listed once its stream has been lost.
	keepDisconnected = 10 * time.Minute
)

// roster is what one model's replicas last said of themselves. Only an inspection reads it.
type roster struct {
	mu      sync.Mutex
	entries map[uint64]*rosterEntry // by member
	swept   time.Time
}

type rosterEntry struct {
	wire.CheckIn
	heard  time.Time
	stream *streamEnd // that it came by
}

// streamEnd has the time at which a stream was lost, once it has been.
type streamEnd = atomic.Pointer[time.Time]

func (r *roster) note(now time.Time, c *wire.CheckIn, stream *streamEnd) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sweep(now)
	switch old := r.entries[c.Member]; {
	case old != nil && old.Serial > c.Serial: // a stream's requests are answered in any order
		return
	case c.Phase == wire.Closed:
		delete(r.entries, c.Member)
		return
	case old == nil && len(r.entries) >= maxRoster:
		all := slices.Collect(maps.Values(r.entries))
		delete(r.entries, slices.MinFunc(all, func(a, b *rosterEntry) int { return a.heard.Compare(b.heard) }).Member)
	case r.entries == nil:
		r.entries = map[uint64]*rosterEntry{}
	}
	r.entries[c.Member] = &rosterEntry{*c, now, stream}
}

// sweep forgets the replicas that have long been disconnected. The caller holds mu.
func (r *roster) sweep(now time.Time) {
	if now.Sub(r.swept) < time.Second {
		return
	}
	r.swept = now
	maps.DeleteFunc(r.entries, func(_ uint64, e *rosterEntry) bool {
		lost := e.stream.Load()
		return lost != nil && now.Sub(*lost) > keepDisconnected
	})
}

func (r *roster) page(now time.Time, after uint64) (page wire.Roster) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sweep(now)
	for _, member := range slices.Sorted(maps.Keys(r.entries)) {
		if e := r.entries[member]; member > after && len(page) < wire.MaxRosterPage {
			age := max(now.Sub(e.heard), 0)
			page = append(page, wire.RosterEntry{ReplicaState: e.ReplicaState, AgeMillis: age.Milliseconds(), Disconnected: e.stream.Load() != nil})
		}
	}
	return page
}

// findRoster returns nil unless the gate is live and that is its key.
func (s *Server) findRoster(gate *wire.Range) (r *roster) {
	s.withKey(gate, func() {
		if r = s.rosters[gate.ID]; r == nil {
			r = new(roster)
			s.rosters[gate.ID] = r
		}
	})
	return r
}

func (s *Server) checkIn(stream *streamEnd) link.Method {
	return func(_ context.Context, body []byte) (wire.Status, []byte) {
		request, err := wire.ParseCheckIn(body)
		if err != nil {
			return wire.BadRequest, nil
		}
		r := s.findRoster(&request.Gate)
		if r == nil {
			return wire.Unknown, nil
		}
		r.note(time.Now(), &request, stream)
		return wire.OK, nil
	}
}

func (s *Server) listReplicas(_ context.Context, body []byte) (wire.Status, []byte) {
	request, err := wire.ParseRosterQuery(body)
	if err != nil {
		return wire.BadRequest, nil
	}
	r := s.findRoster(&request.Gate)
	if r == nil {
		return wire.Unknown, nil
	}
	page := r.page(time.Now(), request.After)
	return wire.OK, page.Append(nil)
}

// List asks the owner of a model's first rank for the replicas that it knows of.
func List(ctx context.Context, peer *link.Peer, gate wire.Range) (all wire.Roster, _ error) {
	client := link.NewClient(peer, wire.BlockService, wire.MaxBlockReply)
	defer client.Close()
	for query := (wire.RosterQuery{Gate: gate}); len(all) < maxRoster; query.After = all[len(all)-1].Member {
		reply, err := call(ctx, client, wire.RosterMethod, query.Append(nil))
		if err != nil {
			return nil, err
		}
		page, err := wire.ParseRoster(reply)
		if err != nil {
			return nil, err
		}
		if len(page) > 0 && page[0].Member <= query.After {
			return nil, fmt.Errorf("%w: the pages of a roster overlap", wire.ErrProtocol)
		}
		if all = append(all, page...); len(page) < wire.MaxRosterPage {
			break
		}
	}
	return all, nil
}
