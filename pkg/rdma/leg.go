package rdma

import (
	"context"
	"errors"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// group is operations that can share a route and a frame.
type group struct {
	groupKey
	ops  []transport.Op
	size uint64
}

type groupKey struct {
	peer   *peer
	offers wire.Routes
	kind   wire.Kind
}

func (g *group) add(op transport.Op) {
	if len(g.ops) == cap(g.ops) { // append's gentler growth would copy five times as much
		g.ops = append(make([]transport.Op, 0, 2*len(g.ops)+1), g.ops...)
	}
	g.ops = append(g.ops, op)
	g.size += op.Remote.Size
}

// adopt adds operations, and may keep their slice.
func (g *group) adopt(ops []transport.Op) {
	if len(g.ops) == 0 {
		g.ops = ops[:0]
	}
	for i := range ops {
		g.add(ops[i])
	}
}

// leg is a group on its way over one route. It has a hold on its transfer.
type leg struct {
	transfer *Transfer
	peer     *peer
	choice   choice
	route    int
	conn     transport.Conn
	job      transport.Job
}

// dispatch starts a group on the best route, without waiting. The caller has a hold.
func (t *Transfer) dispatch(g group, c choice) {
	if route, conn := g.peer.best(c); conn != nil {
		t.launch(g, c, route, conn)
		return
	}
	t.spawn(func(ctx context.Context) []Failure {
		if cause := context.Cause(ctx); cause != nil {
			return t.failAll(g, cause)
		}
		route, conn, err := g.peer.connect(ctx, c)
		if err != nil {
			return t.failAll(g, err)
		}
		t.launch(g, c, route, conn)
		return nil
	})
}

func (t *Transfer) failAll(g group, err error) (failures []Failure) {
	failure := t.manager.failure(g.kind.String(), g.peer.Owner, err)
	for i := range g.ops {
		failure.Index = g.ops[i].Index
		failures = append(failures, failure)
	}
	return failures
}

func (t *Transfer) launch(g group, c choice, route int, conn transport.Conn) {
	switch {
	case routeOrder[route] == wire.Staged:
		t.manager.noteStaging(g.kind, func() string { return g.peer.reasons(c, route) })
	case g.peer.gpus.Local != 0 && routeOrder[route] == wire.Verbs:
		g.ops = t.manager.verbs.BySegment(g.ops)
	}
	t.mu.Lock()
	t.open++
	if cause := t.cause; cause != nil {
		t.mu.Unlock()
		t.release(t.failAll(g, cause)...)
		return
	}
	l := &t.firstLeg
	if len(t.legs) > 0 {
		l = new(leg)
	}
	l.transfer, l.peer, l.choice, l.route, l.conn = t, g.peer, c, route, conn
	l.job.Kind, l.job.Ops, l.job.Size, l.job.Offers, l.job.Retries, l.job.Observer = g.kind, g.ops, g.size, g.offers, c.retries, l
	t.legs = append(t.legs, l)
	t.mu.Unlock()
	conn.Start(&l.job)
}

func (l *leg) abort(cause error) {
	if !l.job.Ended() {
		l.job.Abort(cause)
		l.conn.Cancel(&l.job)
	}
}

// JobEnded implements [transport.Observer]. What is left of an operation goes on
// over a new connection if this one broke, or over the next route if this one
// could not carry it.
func (l *leg) JobEnded(failed map[*transport.Op]transport.Failure) {
	t := l.transfer
	if routeOrder[l.route] != wire.Staged { // whose batches have been counted on their own routes
		l.count(failed)
	}
	if len(failed) == 0 {
		t.release()
		return
	}
	var failures []Failure
	var setback error
	again := group{groupKey: groupKey{l.peer, l.choice.offers, l.job.Kind}}
	elsewhere := again
	owner, elaborated := l.peer.Owner.String(), map[error]error{}
	for i := range l.job.Ops {
		op := &l.job.Ops[i]
		switch f := failed[op]; {
		case f.Err == nil:
		case errors.Is(f.Err, transport.ErrAgain):
			again.add(op.After(f.Moved))
		case fault.KindOf(f.Err) == fault.Unavailable:
			elsewhere.add(op.After(f.Moved))
			setback = f.Err
		case routeOrder[l.route] == wire.Staged:
			failures = append(failures, t.manager.failureWithin(op.Index, l.job.Kind, l.peer.Owner, f.Err))
		default:
			if elaborated[f.Err] == nil {
				elaborated[f.Err] = t.manager.elaborate(f.Err, l.peer.Owner)
			}
			failures = append(failures, Failure{op.Index, l.job.Kind.String(), owner, routeOrder[l.route].String(), elaborated[f.Err]})
		}
	}
	if c := l.choice; len(again.ops) > 0 {
		c.retries++
		t.dispatch(again, c)
	}
	if len(elsewhere.ops) > 0 {
		t.dispatch(elsewhere, l.choice.without(l.route, setback))
	}
	t.release(failures...)
}

// count adds the operations that succeeded to the statistics.
func (l *leg) count(failed map[*transport.Op]transport.Failure) {
	operations, bytes, last := 0, l.job.Size, -1
	for i := range l.job.Ops {
		op := &l.job.Ops[i]
		if f, ok := failed[op]; ok {
			bytes -= op.Remote.Size - f.Moved
		} else if op.Index != last { // the ranges of one tensor are together
			operations, last = operations+1, op.Index
		}
	}
	l.transfer.count(routeOrder[l.route], operations, bytes)
}
