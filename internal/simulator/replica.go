package simulator

import (
	"slices"
	"time"

	"monarch_rdma/internal/chain"
	"monarch_rdma/internal/wire"
)

const (
	maxFailures = 3                      // in a row, before it reads from the owner
	renewal     = 250 * time.Millisecond // of its place at the gate
)

// replica is one member, for one pull.
type replica struct {
	*simulation
	id     uint64
	host   *host
	layout int
	serves bool

	pace     chain.Pace
	sources  []chain.Source
	members  int
	running  bool     // false while it waits to be told its sources
	done     int      // blocks that it has checked
	flight   []*batch // in order
	queued   []*batch // those of them that wait for a stream
	flowing  int      // how many have one
	heard    time.Duration
	starved  bool
	failures int
	waiting  []request // others' requests for blocks that it does not have yet
	sent     int64

	poll                 timer // set while the owner holds its report
	news                 bool  // the owner has not told it its latest sources
	lastCall, lastAnswer time.Duration

	harmed, dead bool
	settled      bool // it has finished, or never will
	frozenUntil  time.Duration
	finishedAt   time.Duration
}

// when runs one of the replica's own steps, once it is not frozen.
func (r *replica) when(at time.Duration, step func()) {
	r.at(at, func() {
		switch {
		case r.dead:
		case r.frozenUntil > r.now:
			r.when(r.frozenUntil, step)
		default:
			step()
		}
	})
}

func (r *replica) finished() bool { return r.done == r.blocks }

func (r *replica) settle() {
	if !r.settled {
		r.settled = true
		r.pending--
	}
}

func (r *replica) join() {
	r.news = true
	r.poll.fire = func() { r.answer(r) }
	r.when(r.now, func() {
		r.renew()
		r.report(0)
		r.watch()
	})
}

func (r *replica) renew() {
	r.call(func() { r.send(r.owner.host, r.host, messageBytes) })
	if !r.finished() {
		r.when(r.now+renewal, r.renew)
	}
}

func (r *replica) report(failed uint64) {
	report := chain.Report{
		Member: r.id, Round: r.round, Layout: uint64(r.layout), Host: wire.Site{Host: r.host.id},
		Serves: r.serves, Done: r.offset(r.done), Total: r.Bytes, Starved: r.starved, Failed: failed,
	}
	r.call(func() { r.receive(r, report) })
}

func (r *replica) answered(sources []chain.Source, members int) {
	if r.finished() || r.failures >= maxFailures {
		return
	}
	if !slices.Equal(sources, r.sources) {
		r.cancel()
	}
	r.sources, r.members, r.running = sources, members, true
	r.report(0)
	r.fill()
}

// watch accuses a source that has been silent.
func (r *replica) watch() {
	if r.finished() {
		return
	}
	next := r.now + chain.Silence
	if len(r.flight) > 0 {
		if due := r.heard + chain.Silence; due > r.now {
			next = due
		} else if source := r.flight[0].source; source != nil {
			r.fail(source)
		}
	}
	r.when(next, r.watch)
}

func (r *replica) fail(source *replica) {
	r.cancel()
	r.report(source.id)
	r.failures++
	r.running = r.failures >= maxFailures
	if r.running {
		r.sources = nil
		r.fill()
	}
}

func (r *replica) cancel() {
	for _, b := range r.flight {
		b.release()
	}
	r.flight, r.starved = r.flight[:0], false
}

// fill asks for batches until the window is full.
func (r *replica) fill() {
	size, window := r.pace.Limits(r.now, r.Bytes, r.blockSize, r.members, r.Patches > 0)
	first := r.done
	if len(r.flight) > 0 {
		first = r.flight[len(r.flight)-1].end
	} else {
		r.heard = r.now
	}
	for r.running && first < r.blocks {
		common, end := r.span(first)
		end = min(end, first+int(max(size/r.blockSize, 1)))
		if len(r.flight) >= 2 && r.offset(end)-r.offset(r.done) > window {
			return
		}
		var source *replica
		for _, s := range r.sources {
			if common || s.Layout == uint64(r.layout) {
				source = r.replicas[s.Member-1]
				break
			}
		}
		r.flight = append(r.flight, r.ask(source, first, end))
		first = end
	}
}

// advance accepts the batches that have been checked, in order, and serves them.
func (r *replica) advance() {
	for len(r.flight) > 0 && r.flight[0].stage == checked {
		b := r.flight[0]
		r.flight = slices.Delete(r.flight, 0, 1)
		r.done = b.end
		r.pace.Arrived(r.now, b.bytes())
		b.release()
		if r.failures < maxFailures {
			r.failures = 0
		}
	}
	r.waiting = slices.DeleteFunc(r.waiting, func(q request) bool {
		if q.end <= r.done {
			q.batch.reply()
		}
		return q.end <= r.done
	})
	if !r.finished() {
		r.fill()
		return
	}
	r.finishedAt = r.now
	r.report(0)
	r.settle()
}

func (r *replica) freeze(d time.Duration) {
	r.frozenUntil = max(r.frozenUntil, r.now+d)
	if d == forever {
		r.settle()
	}
}

// die closes the replica's connections, which its peers soon see.
func (r *replica) die() {
	r.dead = true
	r.cancel()
	r.settle()
	r.call(func() { r.announce(r.owner.schedule.Leave(r.id)) })
	for _, other := range r.replicas {
		for _, b := range other.flight {
			if b.source == r && b.stage < hashing {
				b.refuse()
			}
		}
	}
}
