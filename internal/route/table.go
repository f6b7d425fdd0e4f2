package route

import (
	"context"
	"errors"
	"sync"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/flight"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/spin"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs"
)

// Table is the routes to one owner between one pair of places, where a place is a host's
// memory or one of its GPUs. It is safe for concurrent use.
type Table struct {
	*family
	GPUs transport.GPUs
	// BriefPolls records whether small transfers have lately ended within a brief poll.
	BriefPolls spin.Backoff

	dials [len(ranking)]flight.Flight

	mu       sync.Mutex
	routes   [len(ranking)]state
	lastLine string // that was logged
}

// family is what the tables of one owner share.
type family struct {
	Peer    *link.Peer
	Router  *Router
	options Options
	byGPUs  sync.Map // transport.GPUs to *Table, for all but the table between the hosts
}

// Options adjust all the tables of one owner.
type Options struct {
	// Staging returns the dialer of [wire.Staged].
	Staging func(transport.GPUs) transport.Dialer
	// Quiet keeps the choices of route out of the log.
	Quiet bool
}

// state is what is known of one route.
type state struct {
	conn    transport.Conn
	refusal refusal
	// Its use is logged once as the best route, and once as a detour after a better one has failed.
	loggedAsBest, loggedAsDetour bool
}

func (s *state) usable() bool { return s.conn != nil && !s.conn.Broken() }

func (s *state) logged(c Choice) *bool {
	if c.failed != nil {
		return &s.loggedAsDetour
	}
	return &s.loggedAsBest
}

func (s *state) logAgain() { s.loggedAsBest, s.loggedAsDetour = false, false }

// refusal is why a route cannot serve this owner. It is zero if the route has not refused.
type refusal struct {
	err     error
	when    time.Time
	lasts   time.Duration  // long enough that dialling again takes under 1% of the time
	options *verbs.Options // those that it was dialled with
}

// NewTable returns the table between this host's memory and the owner's. It connects nothing yet.
func (r *Router) NewTable(peer *link.Peer, options Options) *Table {
	return &Table{family: &family{Peer: peer, Router: r, options: options}}
}

// Between returns the table for a pair of places. t has to be the one between the hosts.
func (t *Table) Between(gpus transport.GPUs) *Table {
	if gpus == (transport.GPUs{}) {
		return t
	}
	other, ok := t.byGPUs.Load(gpus)
	if !ok {
		other, _ = t.byGPUs.LoadOrStore(gpus, &Table{family: t.family, GPUs: gpus})
	}
	return other.(*Table)
}

// joining returns which routes can join the table's two places, given those that both sides have.
func (t *Table) joining(routes wire.Routes) wire.Routes {
	switch {
	case t.GPUs == transport.GPUs{}:
		return routes &^ (wire.IPC | wire.Staged)
	case t.GPUs.Local == 0 || t.GPUs.Remote == 0:
		return routes&wire.Verbs | wire.Staged
	}
	return routes&(wire.IPC|wire.Verbs) | wire.Staged
}

// refused reports whether a route is ruled out. Most refusals last for good. That of ibverbs
// expires, since a fabric can be mended, and so does one for a shortage. The caller holds t.mu.
func (t *Table) refused(rank int) bool {
	r := &t.routes[rank].refusal
	switch {
	case r.err == nil:
		return false
	case ranking[rank] != wire.Verbs && !errors.Is(r.err, link.ErrForNow):
		return true
	}
	return time.Since(r.when) < r.lasts && r.options == t.Router.VerbsOptions() && !verbs.Mended(r.err)
}

// clearVerbsRefusal gives ibverbs another try, for operations that have no other route. It does
// so only if ibverbs has worked before, or has not been tried since the operations began.
func (t *Table) clearVerbsRefusal(began time.Time) (cleared bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := &t.routes[rankOf(wire.Verbs)]
	if s.refusal.err == nil || s.refusal.when.After(began) && !s.loggedAsBest {
		return false
	}
	s.refusal = refusal{}
	return true
}

// Best returns the best route that is not ruled out, or zero; and its connection, if that can
// be used at once. It never waits.
func (t *Table) Best(c Choice) (wire.Routes, transport.Conn) {
	t.mu.Lock()
	defer t.mu.Unlock()
	open := t.joining(c.Offers & c.Allowed)
	for rank, route := range &ranking {
		if open&route == 0 || t.refused(rank) || c.failure(rank) != nil {
			continue
		}
		if s := &t.routes[rank]; s.usable() && *s.logged(c) && t.Peer.Fenced() {
			return route, s.conn
		}
		return route, nil
	}
	return 0, nil
}

// Connect is Best, but fences failed writes and dials until it has a connection.
func (t *Table) Connect(ctx context.Context, c Choice) (wire.Routes, transport.Conn, error) {
	for began := time.Now(); ; {
		if err := t.Peer.Fence(ctx); err != nil {
			return 0, nil, err
		}
		var err error
		switch route, conn := t.Best(c); {
		case conn != nil:
			return route, conn, nil
		case route != 0:
			rank := rankOf(route)
			err = t.dials[rank].Do(ctx, func(ctx context.Context) error { return t.prepare(ctx, rank, c) })
		case c.Offers&c.Allowed&wire.Verbs != 0 && t.clearVerbsRefusal(began):
			err = link.Pause(ctx, 100*time.Millisecond)
		default:
			err = fault.Errorf(fault.Unavailable, "RDMA is not available between this process and %s: %s",
				t.Peer.Owner, t.reasons(c, len(ranking)))
		}
		if err != nil {
			return 0, nil, err
		}
	}
}

// prepare leaves a route either connected and logged, or refused.
func (t *Table) prepare(ctx context.Context, rank int, c Choice) error {
	if connected, err := t.dial(ctx, rank); !connected {
		return err
	}
	t.mu.Lock()
	logged := t.routes[rank].logged(c)
	first := !*logged
	*logged = true
	t.mu.Unlock()
	if first && !t.options.Quiet {
		t.announce(rank, c)
	}
	return nil
}

// dial connects a route, unless it is usable. A refusal is recorded, and is not an error.
func (t *Table) dial(ctx context.Context, rank int) (connected bool, _ error) {
	s := &t.routes[rank]
	t.mu.Lock()
	if s.usable() {
		t.mu.Unlock()
		return true, nil
	}
	broken := s.conn
	s.conn = nil
	t.mu.Unlock()
	if broken != nil {
		broken.Close()
	}

	start, options := time.Now(), t.Router.VerbsOptions()
	conn, err := t.dialer(ranking[rank])(ctx, t.Peer)
	if err != nil && fault.KindOf(err) != fault.Unavailable {
		return false, err
	}
	defer func() {
		if conn != nil && err == nil { // the table has not taken it
			conn.Close()
		}
	}()
	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case err != nil:
		s.refusal = refusal{err, time.Now(), min(max(100*time.Since(start), 2*time.Second), verbs.Retry), options}
		if broken != nil { // Log it when a route that had worked gives way to a worse one.
			for worse := rank + 1; worse < len(ranking); worse++ {
				t.routes[worse].logAgain()
			}
		}
		return false, nil
	case t.Router.Closed():
		return false, fault.ErrClosed
	case s.usable(): // a dial that its callers had abandoned got there first
		return true, nil
	}
	if s.refusal.err != nil { // Log it when a route that had failed works again.
		s.logAgain()
	}
	s.conn, s.refusal, conn = conn, refusal{}, nil
	return true, nil
}

func (t *Table) dialer(route wire.Routes) transport.Dialer {
	if route == wire.Staged {
		return t.options.Staging(t.GPUs)
	}
	return t.Router.Dialer(route, t.GPUs)
}

// Adapt returns operations in the form that a chosen route takes them, and logs a first staging.
func (t *Table) Adapt(c Choice, route wire.Routes, kind wire.Kind, ops []transport.Op) []transport.Op {
	switch {
	case route == wire.Staged:
		t.Router.NoteStaging(kind, func() string { return t.reasons(c, rankOf(route)) })
	case route == wire.Verbs && t.GPUs.Local != 0:
		return t.Router.Verbs.ByWindow(t.Router.Verbs.BySegment(ops))
	case route == wire.Verbs:
		return t.Router.Verbs.ByWindow(ops)
	}
	return ops
}

// Close closes the connections of all the owner's tables. t has to be the one between the hosts.
func (t *Table) Close() {
	t.byGPUs.Range(func(_, other any) bool {
		other.(*Table).disconnect()
		return true
	})
	t.disconnect()
}

func (t *Table) disconnect() {
	var conns []transport.Conn
	t.mu.Lock()
	for rank := range t.routes {
		if s := &t.routes[rank]; s.conn != nil {
			conns, s.conn = append(conns, s.conn), nil
		}
	}
	t.mu.Unlock()
	for _, conn := range conns {
		conn.Close()
	}
}
