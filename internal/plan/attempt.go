package plan

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/route"
	"monarch_rdma/internal/spin"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// attempt is a group on its way over one connection. It has a hold on its transfer.
type attempt struct {
	run    *Run
	key    groupKey
	choice route.Choice
	route  wire.Routes
	taken  atomic.Bool // only for Run.first
	conn   transport.Conn
	job    transport.Job
}

// launch hands a group to a connection. The caller has a hold.
func (r *Run) launch(g group, c route.Choice, retries int, chosen wire.Routes, conn transport.Conn) {
	a := &r.first
	if a.taken.Swap(true) {
		a = new(attempt)
	} else {
		a.job.Rider = r.Rider
	}
	a.run, a.key, a.choice, a.route, a.conn = r, g.groupKey, c, chosen, conn
	job := &a.job
	job.Kind, job.Offers, job.Size, job.Retries = g.kind, g.offers, g.size, retries
	job.Ops = g.routes.Adapt(c, chosen, g.kind, g.ops)
	job.Observer, job.Progress = a, &r.transfer.Progress().Done
	r.transfer.Progress().Take(chosen)
	if cause := r.transfer.Join(a); cause != nil {
		r.transfer.Release(r.failAll(g, cause)...)
		return
	}
	conn.Start(job)
}

// Abort implements [transfer.Part].
func (a *attempt) Abort(cause error) {
	if !a.job.Ended() {
		a.job.Abort(cause)
		a.conn.Cancel(&a.job)
	}
}

// Help implements [transfer.Part].
func (a *attempt) Help(limit time.Duration) { a.conn.Help(&a.job, limit) }

// Root implements [transport.Observer].
func (a *attempt) Root() context.Context { return a.run.transfer.Root() }

// maxQuick is the most bytes that may arrive within a brief poll.
const maxQuick = 64 << 10

// Quick implements [transfer.Part].
func (a *attempt) Quick() *spin.Backoff {
	if a.job.Size > maxQuick {
		return nil
	}
	return &a.key.routes.BriefPolls
}

// JobEnded implements [transport.Observer].
func (a *attempt) JobEnded(failed map[*transport.Op]transport.Failure) {
	a.count(failed)
	if len(failed) == 0 {
		a.run.transfer.Release()
	} else {
		a.run.transfer.Release(a.recover(failed)...)
	}
}

// count adds what has succeeded to the statistics. Of an operation that has failed, only the
// bytes before the first gap count, since it resumes from there.
func (a *attempt) count(failed map[*transport.Op]transport.Failure) {
	blocks, bytes, last := 0, a.job.Size, -1
	for i := range a.job.Ops {
		op := &a.job.Ops[i]
		if f, ok := failed[op]; ok {
			bytes -= op.Remote.Size - f.Moved
		} else if op.Index != last { // the ranges of one block are together
			blocks, last = blocks+1, op.Index
		}
	}
	if surplus := a.job.Arrived() - bytes; surplus > 0 {
		a.job.Progress.Add(-int64(surplus))
	}
	if a.route != wire.Staged { // whose copies have been counted on their own routes
		a.run.transfer.Count(a.route, blocks, bytes)
	}
}

// recover sends on what is left of each failed operation: over a new connection if this one was
// lost, or over the next route if this one could not carry it. It returns the
// failures that are final.
func (a *attempt) recover(failed map[*transport.Op]transport.Failure) (failures []fault.Failure) {
	r := a.run
	again, elsewhere := group{groupKey: a.key}, group{groupKey: a.key}
	var unavailable error
	described := map[error]fault.Failure{}
	for i := range a.job.Ops {
		op := &a.job.Ops[i]
		f := failed[op]
		var next *group
		switch {
		case f.Err == nil:
			continue
		case a.job.Rider.InDoubt(): // without it, the write might land again after it
		case errors.Is(f.Err, transport.ErrAgain):
			next = &again
		case fault.KindOf(f.Err) == fault.Unavailable:
			next, unavailable = &elsewhere, f.Err
		}
		if next == nil {
			failures = append(failures, a.describe(op.Index, f.Err, described))
			continue
		}
		rest := op.After(f.Moved)
		next.add(&rest)
	}
	if len(again.ops) > 0 {
		r.dispatch(again, a.choice, a.job.Retries+1)
	}
	if unavailable != nil {
		r.dispatch(elsewhere, a.choice.Without(a.route, unavailable), 0)
	}
	return failures
}

// describe returns a block's failure. Thousands may have one error, so it caches in described.
func (a *attempt) describe(index int, err error, described map[error]fault.Failure) fault.Failure {
	if a.route == wire.Staged {
		return a.run.stagingFailure(index, a.key.kind, a.key.owner, err)
	}
	failure, ok := described[err]
	if !ok {
		failure = a.run.transfer.Failure(0, a.key.kind.String(), a.key.routes.Peer.Owner, err)
		failure.Transport = a.route.String()
		described[err] = failure
	}
	failure.Index = index
	return failure
}
