package verbs

import (
	"errors"
	"slices"
	"sync"
	"time"

	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs/internal/ibv"
)

const (
	queueDepth = 2048
	maxMessage = 1 << 30
	// A chain is what one call posts, and one completion reports.
	chainRequests = 512
	maxChain      = 4 << 20
	// A job up to smallJob is left for its waiter to reap.
	smallJob = 128 << 10
	// maxLoad is what a queue may have outstanding: enough to cover a wake-up on
	// the fastest links, and little enough that a small job does not wait long.
	maxLoad = 4 * maxChain
	// drainTime is how long a flush may take before its device is given up on.
	drainTime = time.Second
)

// queue is one of a rail's queue pairs. Its methods are called with conn.mu held.
type queue struct {
	conn       *conn
	qp         *ibv.QueuePair
	page       *ibv.Page
	remote     wire.Connection
	maxMessage uint64

	chains    []*chain // posted, and not known to have succeeded
	load      uint64
	posted    uint64 // requests so far, which numbers them
	completed uint64 // how many of them have ended
	requests  []ibv.Request

	reaping     bool // one goroutine at a time waits for completions
	completions []ibv.Completion
	flushed     time.Time
}

// chain is the pieces of one job that were posted together.
type chain struct {
	job        *transport.Job
	pieces     []transport.Piece
	size       uint64
	first, end uint64 // its requests' ids

	err     error // set if this chain broke the queue pair
	culprit *transport.Piece
}

var chains = sync.Pool{New: func() any { return new(chain) }}

func (ch *chain) settle() {
	ch.job.Settle(ch.pieces)
	clear(ch.pieces)
	*ch = chain{pieces: ch.pieces[:0]}
	chains.Put(ch)
}

func (q *queue) chainLength() int { return min(chainRequests, q.qp.Depth/2) }

func (q *queue) hasRoom() bool {
	return q.load < maxLoad && int(q.posted-q.completed)+q.chainLength() < q.qp.Depth
}

func (q *queue) readsOnly() bool { return q.qp.Endpoint.ReadsOnly || q.remote.ReadsOnly }

// readOneByte returns a read of one remote byte into the queue's own page.
func (q *queue) readOneByte(address uint64, key uint32) ibv.Request {
	return ibv.Request{Local: q.page.Address, LocalKey: q.page.LocalKey, Remote: address, RemoteKey: key, Size: 1}
}

// post cuts a chain from a job, on which this queue's rail has that index.
func (q *queue) post(p *jobKeys, index int) {
	c, ch := q.conn, chains.Get().(*chain)
	size := min(max(p.job.Size/uint64(p.queues), c.options.MinStripe), maxChain, q.maxMessage)
	if ch.pieces = c.queue.Cut(p.job, ch.pieces, size, max(p.run(index, q.chainLength()), 1)); len(ch.pieces) == 0 {
		return
	}
	ch.job, q.requests = p.job, q.requests[:0]
	for i := range ch.pieces {
		piece := &ch.pieces[i]
		switch t := p.target(piece.At, index); {
		case t.err != nil:
			piece.Err = t.err
		case piece.Size == 0: // a device checks no key for an empty request
			q.requests = append(q.requests, q.readOneByte(t.remote, t.remoteKey))
		default:
			ch.size += piece.Size
			q.requests = append(q.requests, ibv.Request{
				Local: uint64(transport.AddressOf(piece.Local())), LocalKey: t.localKey,
				Remote: t.remote + piece.Skip, RemoteKey: t.remoteKey,
				Size: uint32(piece.Size), Write: p.job.Kind == wire.Write,
			})
		}
	}
	if len(q.requests) == 0 {
		c.finished = append(c.finished, ch)
		return
	}
	if p.job.Kind == wire.Write {
		// A write can complete before the owner's CPU sees it. A read cannot pass it,
		// if it takes the same path through the owner's buses.
		flush := q.readOneByte(q.remote.PageAddress, q.remote.PageKey)
		if last := q.requests[len(q.requests)-1]; c.toGPU {
			flush = q.readOneByte(last.Remote, last.RemoteKey)
		}
		flush.Fence = true
		q.requests = append(q.requests, flush)
	}
	ch.first, ch.end = q.posted, q.posted+uint64(len(q.requests))
	q.chains, q.load, q.posted = append(q.chains, ch), q.load+ch.size, ch.end
	switch ch.err = q.qp.Post(q.requests, ch.first); {
	case ch.err != nil:
		c.fail()
	case q == c.queues[0] && len(q.chains) == 1 && p.job.Size <= smallJob:
		c.backstop.Arm()
	default:
		q.startReaping()
	}
}

// busy reports whether there are completions to wait for.
func (q *queue) busy() bool {
	return q.completed < q.posted && !q.conn.freed && (q.flushed.IsZero() || time.Since(q.flushed) < drainTime)
}

func (q *queue) startReaping() {
	if q.reaping || !q.busy() {
		return
	}
	q.reaping = true
	panics.Go(func() {
		q.conn.mu.Lock()
		defer q.conn.unlock()
		defer q.stopReaping()
		for q.busy() {
			q.reap(drainTime / 4)
		}
	})
}

func (q *queue) stopReaping() {
	q.reaping = false
	q.startReaping()
	q.conn.freeIfDrained()
}

// help lets a waiter poll for its own completion.
func (q *queue) help(job *transport.Job, limit time.Duration) {
	if !q.reaping && q.busy() && limit > 0 && len(q.chains) > 0 && q.chains[0].job == job {
		q.reaping = true
		q.reap(min(limit, transport.MaxHelp))
		q.stopReaping()
	}
	q.startReaping()
}

// reap waits once for completions, without conn.mu, and acts on them.
func (q *queue) reap(limit time.Duration) {
	c := q.conn
	c.unlock()
	completions, err := q.qp.Await(q.completions[:0], c.options.BusyPoll, limit)
	c.mu.Lock()
	if q.completions = completions; err != nil {
		c.fail()
		q.completed = q.posted
	}
	for _, done := range completions {
		q.completed = max(q.completed, done.ID+1)
		at := slices.IndexFunc(q.chains, func(ch *chain) bool { return ch.first <= done.ID && done.ID < ch.end })
		if at < 0 {
			continue
		}
		switch ch := q.chains[at]; {
		case done.Err != nil:
			if !c.broken.Load() {
				ch.blame(done)
			}
			c.fail()
		case at == 0 && done.ID == ch.end-1 && ch.err == nil:
			q.chains, q.load = slices.Delete(q.chains, 0, 1), q.load-ch.size
			c.finished = append(c.finished, ch)
		}
	}
	c.pump()
}

// blame notes the request that broke the queue pair.
func (ch *chain) blame(done ibv.Completion) {
	if ch.err = done.Err; errors.Is(done.Err, ibv.ErrFlushed) {
		return
	}
	for i, id := 0, ch.first; i < len(ch.pieces); i++ {
		if ch.pieces[i].Err == nil {
			if id == done.ID {
				ch.culprit = &ch.pieces[i]
			}
			id++
		}
	}
}

func (q *queue) free() {
	destroy(q.qp)
	q.page.Close()
}
