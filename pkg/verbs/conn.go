package verbs

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs/internal/ibv"
)

// conn is a holder's rails to one owner.
//
// One bad request flushes its whole queue pair, and a lost write needs a new
// epoch, which ends them all. So any failure breaks the conn, and what was on it
// goes on over the next, where the owner says afresh what it still serves.
type conn struct {
	host     *Host
	options  *Options
	gpu      *cuda.Device // that of the local memory, or nil
	toGPU    bool         // the owner's memory is on one
	peer     *link.Peer
	epoch    uint64
	caller   *link.Caller
	backstop *transport.Backstop
	broken   atomic.Bool

	// These are fixed by the dial.
	rails   []*rail
	queues  []*queue // of them all
	byOwner []int    // the rails' indexes, in the order of the owner's NICs
	recheck *recheck

	mu       sync.Mutex // guards what follows, and the rails and their queues
	queue    transport.Queue
	keys     map[*transport.Job]*jobKeys // for the jobs that have not ended
	finished []*chain                    // for unlock to settle
	freed    bool
	lastUsed time.Time   // when a job last ended
	idling   *time.Timer // nil if it is kept however long it idles
}

func newConn(host *Host, options *Options, gpus transport.GPUs, peer *link.Peer, stream *link.Stream) *conn {
	c := &conn{
		host: host, options: options, peer: peer, epoch: stream.Epoch, caller: link.NewCaller(stream),
		gpu: cuda.Opened(gpus.Local), toGPU: gpus.Remote != 0, keys: map[*transport.Job]*jobKeys{},
	}
	c.backstop = transport.NewBackstop(func() {
		c.mu.Lock()
		defer c.unlock()
		c.queues[0].startReaping()
	})
	return c
}

func (c *conn) unlock() {
	var few [4]*chain
	finished := append(few[:0], c.finished...)
	clear(c.finished)
	c.finished = c.finished[:0]
	var stranded []*transport.Job
	if c.freed {
		stranded = c.queue.Drain()
	}
	c.mu.Unlock()
	for _, ch := range finished {
		if ch.job.Kind == wire.Read {
			if err := c.gpu.FlushWrites(); err != nil {
				transport.FailAll(ch.pieces, err)
			}
		}
		ch.settle()
	}
	for _, job := range stranded {
		job.Abort(transport.ErrAgain)
	}
}

func (c *conn) Broken() bool {
	if c.broken.Load() || c.epoch != c.peer.Epoch() || c.options != c.host.options() {
		return true
	}
	return c.recheck.mended()
}

func (c *conn) Start(job *transport.Job) {
	if job.Kind == wire.Write && slices.ContainsFunc(c.queues, (*queue).readsOnly) {
		job.Abort(unavailable("an EFA device, or its rdma-core, is too old for RDMA WRITE"))
		return
	}
	c.mu.Lock()
	defer c.unlock()
	p := newJobKeys(c, job)
	if p.fromCaches() {
		c.enqueue(p)
		return
	}
	// The job must not end, and its memory go, while that is being registered.
	if !job.Hold() {
		p.release()
		return
	}
	var ctx context.Context
	ctx, p.cancel = context.WithCancel(context.Background())
	c.keys[job] = p
	panics.Go(func() {
		defer job.Settle(nil)
		defer p.cancel()
		if job.Cause() == nil {
			p.prepare(ctx)
		}
		c.mu.Lock()
		defer c.unlock()
		c.enqueue(p)
		c.queues[0].startReaping()
	})
}

func (c *conn) enqueue(p *jobKeys) {
	c.keys[p.job] = p
	if !p.job.OnEnd(func() {
		c.mu.Lock()
		delete(c.keys, p.job)
		c.queue.Remove(p.job)
		c.lastUsed = time.Now()
		c.mu.Unlock()
		p.release()
	}) {
		delete(c.keys, p.job)
		p.release()
		return
	}
	c.queue.Push(p.job)
	c.pump()
}

func (c *conn) Help(job *transport.Job, limit time.Duration) {
	c.mu.Lock()
	defer c.unlock()
	c.queues[0].help(job, limit)
}

// Cancel breaks the conn if the job has requests on a device, which can only be
// taken back all together.
func (c *conn) Cancel(job *transport.Job) {
	c.mu.Lock()
	defer c.unlock()
	if p := c.keys[job]; p != nil && p.cancel != nil {
		p.cancel()
	}
	for _, q := range c.queues {
		if slices.ContainsFunc(q.chains, func(ch *chain) bool { return ch.job == job }) {
			c.fail()
		}
	}
}

func (c *conn) Close() {
	c.mu.Lock()
	defer c.unlock()
	c.fail()
}

// pump posts waiting work to the queues that have room.
func (c *conn) pump() {
	if c.epoch != c.peer.Epoch() {
		c.fail()
	}
	for job := c.queue.Front(); job != nil && !c.broken.Load(); job = c.queue.Front() {
		p := c.keys[job]
		var best *queue
		var index int
		for j, r := range p.rails {
			if p.run(j, 1) == 0 {
				continue
			}
			for _, q := range r.queues {
				if q.hasRoom() && (best == nil || q.load < best.load) {
					best, index = q, j
				}
			}
		}
		if best == nil {
			return
		}
		best.post(p, index)
	}
}

// fail flushes every queue. The last to be drained frees the conn.
func (c *conn) fail() {
	if c.broken.Swap(true) {
		return
	}
	for _, q := range c.queues {
		if len(q.chains) > 0 {
			_ = q.qp.Flush() // if this fails, so will the wait, and destroying it has to do
			q.flushed = time.Now()
			q.startReaping()
		}
	}
	c.freeIfDrained()
}

// maxRetries is how often a job may be the one that breaks a conn before the
// next route has it.
const maxRetries = 3

// freeIfDrained destroys the queue pairs, and only then gives up their requests.
func (c *conn) freeIfDrained() {
	if !c.broken.Load() || c.freed || slices.ContainsFunc(c.queues, func(q *queue) bool { return q.reaping }) {
		return
	}
	c.freed = true
	if c.idling != nil {
		c.idling.Stop()
	}
	for _, q := range c.queues {
		q.free()
		for _, ch := range q.chains {
			if ch.job.Kind == wire.Write {
				c.peer.EndEpoch(c.epoch)
			}
			ch.giveUp(c.host.HasFallback())
		}
		c.finished, q.chains = append(c.finished, q.chains...), nil
	}
	c.caller.Close()
}

// giveUp fails the pieces of a chain that did not complete.
func (ch *chain) giveUp(hasFallback bool) {
	if cause := ch.job.Cause(); cause != nil {
		transport.FailAll(ch.pieces, cause)
	}
	limit := maxRetries
	if hasFallback && errors.Is(ch.err, ibv.ErrNoAnswer) { // each try is long, and the next route needs time too
		limit = 1
	}
	if ch.err != nil && ch.job.Retries >= limit {
		err := unavailable("%d tries ended with: %w", ch.job.Retries+1, ch.err)
		if ch.culprit == nil || errors.Is(ch.err, ibv.ErrNoAnswer) {
			transport.FailAll(ch.pieces, err)
		} else {
			ch.culprit.Err = err
		}
	}
	transport.FailAll(ch.pieces, transport.ErrAgain)
}
