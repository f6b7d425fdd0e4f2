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
	minChain      = 128 << 10
	maxChain      = 4 << 20
	// window is what a rail may have outstanding: enough to cover a wake-up on
	// the fastest links, and little enough that a small job does not wait long.
	window = 4 * maxChain
	// drainTime is how long a flush may take before its device is given up on.
	drainTime = time.Second
)

// rail is one queue pair. Its methods are called with conn.mu held.
type rail struct {
	conn       *conn
	nic        *nic
	qp         *ibv.QueuePair
	page       *ibv.Page
	remote     wire.Connection
	maxMessage uint64
	grants     map[uint32]grant // by slot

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

func (r *rail) chainLength() int { return min(chainRequests, r.qp.Depth/2) }

func (r *rail) hasRoom() bool {
	return r.load < window && int(r.posted-r.completed)+r.chainLength() < r.qp.Depth
}

func (r *rail) readsOnly() bool { return r.qp.Endpoint.ReadsOnly || r.remote.ReadsOnly }

// readOneByte returns a read of one remote byte into the rail's own page.
func (r *rail) readOneByte(address uint64, key uint32) ibv.Request {
	return ibv.Request{Local: r.page.Address, LocalKey: r.page.LocalKey, Remote: address, RemoteKey: key, Size: 1}
}

// post cuts a chain from a job, on which this is the rail of that index.
func (r *rail) post(p *jobKeys, index int) {
	c, ch := r.conn, chains.Get().(*chain)
	size := min(max(p.job.Size/uint64(len(p.rails)), minChain), maxChain, r.maxMessage)
	if ch.pieces = c.queue.Cut(p.job, ch.pieces, size, r.chainLength()); len(ch.pieces) == 0 {
		return
	}
	ch.job, r.requests = p.job, r.requests[:0]
	for i := range ch.pieces {
		piece := &ch.pieces[i]
		switch t := p.target(piece.At, index); {
		case t.err != nil:
			piece.Err = t.err
		case piece.Size == 0: // a device checks no key for an empty request
			r.requests = append(r.requests, r.readOneByte(t.remote, t.remoteKey))
		default:
			ch.size += piece.Size
			r.requests = append(r.requests, ibv.Request{
				Local: uint64(transport.AddressOf(piece.Local())), LocalKey: t.localKey,
				Remote: t.remote + piece.Skip, RemoteKey: t.remoteKey,
				Size: uint32(piece.Size), Write: p.job.Kind == wire.Write,
			})
		}
	}
	if len(r.requests) == 0 {
		c.finished = append(c.finished, ch)
		return
	}
	if p.job.Kind == wire.Write {
		// A write can complete before the owner's CPU sees it. A read cannot pass it,
		// if it takes the same path through the owner's buses.
		flush := r.readOneByte(r.remote.PageAddress, r.remote.PageKey)
		if last := r.requests[len(r.requests)-1]; c.toGPU {
			flush = r.readOneByte(last.Remote, last.RemoteKey)
		}
		flush.Fence = true
		r.requests = append(r.requests, flush)
	}
	ch.first, ch.end = r.posted, r.posted+uint64(len(r.requests))
	r.chains, r.load, r.posted = append(r.chains, ch), r.load+ch.size, ch.end
	switch ch.err = r.qp.Post(r.requests, ch.first); {
	case ch.err != nil:
		c.fail()
	case index == 0 && len(r.chains) == 1 && p.job.Size <= minChain:
		c.backstop.Arm()
	default:
		r.startReaping()
	}
}

// busy reports whether there are completions to wait for.
func (r *rail) busy() bool {
	return r.completed < r.posted && !r.conn.freed && (r.flushed.IsZero() || time.Since(r.flushed) < drainTime)
}

func (r *rail) startReaping() {
	if r.reaping || !r.busy() {
		return
	}
	r.reaping = true
	panics.Go(func() {
		r.conn.mu.Lock()
		defer r.conn.unlock()
		defer r.stopReaping()
		for r.busy() {
			r.reap(drainTime / 4)
		}
	})
}

func (r *rail) stopReaping() {
	r.reaping = false
	r.startReaping()
	r.conn.freeIfDrained()
}

// help lets a waiter poll for its own completion.
func (r *rail) help(job *transport.Job, limit time.Duration) {
	if !r.reaping && r.busy() && limit > 0 && len(r.chains) > 0 && r.chains[0].job == job {
		r.reaping = true
		r.reap(min(limit, transport.MaxHelp))
		r.stopReaping()
	}
	r.startReaping()
}

// reap waits once for completions, without conn.mu, and acts on them.
func (r *rail) reap(limit time.Duration) {
	c := r.conn
	c.unlock()
	completions, err := r.qp.Await(r.completions[:0], c.options.BusyPoll, limit)
	c.mu.Lock()
	if r.completions = completions; err != nil {
		c.fail()
		r.completed = r.posted
	}
	for _, done := range completions {
		r.completed = max(r.completed, done.ID+1)
		at := slices.IndexFunc(r.chains, func(ch *chain) bool { return ch.first <= done.ID && done.ID < ch.end })
		if at < 0 {
			continue
		}
		switch ch := r.chains[at]; {
		case done.Err != nil:
			if !c.broken.Load() {
				ch.blame(done)
			}
			c.fail()
		case at == 0 && done.ID == ch.end-1 && ch.err == nil:
			r.chains, r.load = slices.Delete(r.chains, 0, 1), r.load-ch.size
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

func (r *rail) free() {
	destroy(r.qp)
	r.page.Close()
}
