package verbs

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/transport"
)

// jobKeys is a job's keys, on each rail that it may use.
type jobKeys struct {
	conn     *conn
	job      *transport.Job
	rails    []*rail
	queues   int                  // of those rails
	copies   int                  // how many of them each operation is registered with
	targets  []target             // for each operation, for each rail
	partial  bool                 // some of those are errOtherRail
	backings []*transport.Backing // in use
	cancel   context.CancelFunc   // of its preparation
}

type target struct {
	remote              uint64 // of the operation's first byte
	localKey, remoteKey uint32
	err                 error
}

// errOtherRail marks an operation that has no keys on this rail.
var errOtherRail = fmt.Errorf("%w", transport.ErrAgain)

// newJobKeys is called with conn.mu held.
func newJobKeys(c *conn, job *transport.Job) *jobKeys {
	p := &jobKeys{conn: c, job: job, rails: c.rails, queues: len(c.queues)}
	var crowded bool
	p.copies, crowded = c.copiesThatFit(job.Size)
	// Operations too short for two stripes are not worth registering on every rail.
	if job.Size/uint64(len(job.Ops)) < 2*c.options.MinStripe {
		if p.copies = 1; !crowded {
			p.rails, p.queues = c.rails[:1], len(c.rails[0].queues)
		}
	}
	p.targets = make([]target, len(job.Ops)*len(p.rails))
	return p
}

// copiesThatFit returns how many rails some new memory should be registered with. That is all of
// them, unless their devices are crowded: then each holds a different part, so that more fits.
func (c *conn) copiesThatFit(size uint64) (copies int, crowded bool) {
	all := uint64(len(c.rails))
	room := c.rails[0].nic.device.Capacity() / 4 * 3
	if room == 0 || c.gpu != nil && c.toGPU { // a GPU's pages are large
		return int(all), false
	}
	var held uint64
	for _, r := range c.rails {
		if c.gpu == nil {
			held = max(held, r.nic.device.Pinned())
		}
		if !c.toGPU {
			held = max(held, r.granted)
		}
	}
	if room -= min(held, room); size < room {
		return int(all), false
	}
	return int(max(all*room/max(size, 1), 1)), true
}

func (p *jobKeys) targetsOf(op int) []target { return p.targets[op*len(p.rails):][:len(p.rails)] }

func (p *jobKeys) target(op, rail int) *target { return &p.targets[op*len(p.rails)+rail] }

// run returns how many of the job's next operations a rail can carry, up to a limit.
func (p *jobKeys) run(rail, limit int) int {
	if !p.partial {
		return limit
	}
	next := p.job.Next()
	for i := next; i < min(next+limit, len(p.job.Ops)); i++ {
		if p.target(i, rail).elsewhere() {
			return i - next
		}
	}
	return limit
}

func (t *target) elsewhere() bool { return t.err == errOtherRail } //nolint:errorlint // it is never wrapped

// use returns an operation's backing, kept until the job ends, or nil.
func (p *jobKeys) use(b *transport.Backing) *transport.Backing {
	if last := len(p.backings) - 1; b == nil || last >= 0 && p.backings[last] == b {
		return b
	}
	if !b.Use() {
		return nil
	}
	p.backings = append(p.backings, b)
	return b
}

func (p *jobKeys) release() {
	for _, b := range p.backings {
		b.Done()
	}
	p.backings = nil
}

// fromCaches finds the keys if that takes no registration and no message.
// The caller holds conn.mu.
func (p *jobKeys) fromCaches() bool {
	for i := range p.job.Ops {
		if !p.cached(i) {
			return false
		}
	}
	return true
}

// cached is fromCaches for one operation. It reports whether enough rails have its keys.
func (p *jobKeys) cached(i int) bool {
	op, found := &p.job.Ops[i], 0
	backing := p.use(op.Backing)
	for j, r := range p.rails {
		t := p.target(i, j)
		g, ok := r.cached(op)
		if ok && len(op.Local) > 0 {
			if ok = backing != nil; ok {
				t.localKey, ok = p.localPart(op, backing, r.nic).find()
			}
		}
		if ok {
			t.setRemote(op, p.job.Kind, &g.Grant)
			found++
		} else {
			t.err = errOtherRail
		}
	}
	p.partial = p.partial || found < len(p.rails)
	return found >= p.copies
}

// railOp is one operation on one rail.
type railOp struct{ op, rail int }

// railFor returns an operation's rail of that rank. Holders agree on it, so that they
// share the owner's registrations.
func (p *jobKeys) railFor(op, rank int) int {
	if len(p.rails) == 1 {
		return 0
	}
	id := p.rails[0].grantID(&p.job.Ops[op])
	return p.conn.byOwner[(uint64(id.slot)+id.window+uint64(rank))%uint64(len(p.rails))]
}

// prepare finds the keys. An operation that cannot be registered with one rail takes the others.
func (p *jobKeys) prepare(ctx context.Context) {
	var lacking []int
	p.conn.mu.Lock()
	for i := range p.job.Ops {
		if !p.cached(i) {
			lacking = append(lacking, i)
		}
	}
	p.conn.mu.Unlock()
	for from, to := 0, p.copies; len(lacking) > 0; from, to = to, to+1 {
		var uses []railOp
		for _, i := range lacking {
			for rank := from; rank < to; rank++ {
				if j := p.railFor(i, rank); p.target(i, j).elsewhere() {
					uses = append(uses, railOp{i, j})
				}
			}
		}
		p.fetch(ctx, uses)
		lacking = slices.DeleteFunc(lacking, func(i int) bool { return p.decide(i, to == len(p.rails)) })
	}
	p.partial = slices.ContainsFunc(p.targets, func(t target) bool { return t.elsewhere() })
}

// fetch has the owner register its memory while this process does its own.
func (p *jobKeys) fetch(ctx context.Context, uses []railOp) {
	var resolving sync.WaitGroup
	p.resolve(ctx, &resolving, uses)
	localErrs := p.register(ctx, uses)
	resolving.Wait()
	for u, err := range localErrs {
		if t := p.target(u.op, u.rail); t.err == nil {
			t.err = unavailable("the local memory cannot be registered: %w", err)
		}
	}
}

// decide leaves an operation to the rails that have its keys, or fails it on all of them. It
// reports false if there are none so far, and another rail is still to be tried.
func (p *jobKeys) decide(op int, triedAll bool) bool {
	targets := p.targetsOf(op)
	var works bool
	var unregistered, refused error
	for _, t := range targets {
		switch {
		case t.err == nil:
			works = true
		case t.elsewhere():
		case fault.KindOf(t.err) == fault.Unavailable:
			unregistered = t.err
		default:
			refused = t.err
		}
	}
	if !works && refused == nil && !triedAll {
		return false
	}
	for j := range targets {
		if t := &targets[j]; refused != nil || !works {
			t.err = cmp.Or(refused, unregistered)
		} else if t.err != nil {
			t.err = errOtherRail
		}
	}
	return true
}
