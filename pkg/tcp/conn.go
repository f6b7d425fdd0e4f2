package tcp

import (
	"context"
	"slices"
	"sync"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

const (
	// smallSize is the most that goes by the stream for small jobs.
	smallSize = 64 << 10
	// loneSize is the most that an idle stream takes as one frame, which its caller sends and
	// receives. Below it, waking other threads costs more than their help saves.
	loneSize = 1 << 20
	// A chunk is the payload of one bulk frame.
	minChunk = 256 << 10
	maxChunk = 4 << 20
	// The window is what one stream may have outstanding.
	windowBytes  = 3 * maxChunk
	windowFrames = 256
	// dialTimeout is how long a dial goes on before asking whether it is still wanted.
	dialTimeout = 10 * time.Second
	// keepSpare is how long the bulk streams beyond the first are kept without being needed.
	keepSpare = 2 * time.Second
)

// Options are read anew whenever frames are cut.
type Options struct {
	Streams  int    // for bulk transfers to one owner; zero chooses by cores
	MaxChunk uint64 // upper bound on a frame's payload
}

// NewDialer returns the holder's side.
func NewDialer(options func() Options) transport.Dialer {
	return newDialer(options, func(ctx context.Context, peer *link.Peer) (*link.Stream, error) {
		return peer.Dial(ctx, wire.TCPService, link.TCPPath)
	})
}

// NewRelayDialer is NewDialer for streams through shared memory.
func NewRelayDialer() transport.Dialer {
	// Each stream keeps a core busy on either side.
	options := Options{Streams: min(max(transport.Cores/2, 1), 8), MaxChunk: maxChunk}
	return newDialer(func() Options { return options }, func(ctx context.Context, peer *link.Peer) (*link.Stream, error) {
		return peer.DialLocal(ctx, wire.RelayService, (*link.Stream).AcceptRing)
	})
}

type opener func(context.Context, *link.Peer) (*link.Stream, error)

func newDialer(options func() Options, open opener) transport.Dialer {
	return func(ctx context.Context, peer *link.Peer) (transport.Conn, error) {
		stream, err := open(ctx, peer)
		if err != nil {
			return nil, err
		}
		c := &conn{peer: peer, options: options, open: open}
		c.life, c.end = context.WithCancel(context.Background())
		c.mu.Lock()
		defer c.unlock()
		c.addLane(&c.small, stream)
		return c, nil
	}
}

// conn is a holder's streams to one owner. It replaces those that fail, and
// sends their frames again.
type conn struct {
	peer    *link.Peer
	options func() Options
	open    opener
	life    context.Context
	end     context.CancelFunc

	mu sync.Mutex // guards the pools and their lanes
	// Small jobs have a stream to themselves, so they never wait behind bulk.
	small, bulk pool
	lastSpread  time.Time   // when a job last needed more than one bulk stream
	trimmer     *time.Timer // set while there may be spare ones
	// Ending a job runs its observer, so that is left to unlock.
	finished []*frame
	aborts   []func()
}

// pool is lanes that share a queue.
type pool struct {
	queue   transport.Queue
	lost    []*frame // to be sent again, before anything new
	lanes   []*lane
	dialing int
	// losses counts lanes and dials lost since a frame last got through.
	losses     int
	dialFailed bool // a dial failed, so the lanes that exist have to do
}

func (p *pool) idle() bool { return len(p.lost) == 0 && p.queue.Front() == nil }

func (c *conn) unlock() {
	var few [4]*frame
	finished, aborts := append(few[:0], c.finished...), c.aborts
	clear(c.finished)
	c.finished, c.aborts = c.finished[:0], nil
	c.mu.Unlock()
	for _, abort := range aborts {
		abort()
	}
	for _, f := range finished {
		f.settle()
	}
}

func (c *conn) poolOf(job *transport.Job) *pool {
	if job.Size+uint64(len(job.Ops))*wire.RangeSize <= smallSize+wire.RangeSize {
		return &c.small
	}
	return &c.bulk
}

func (c *conn) Start(job *transport.Job) {
	c.mu.Lock()
	defer c.unlock()
	p := c.poolOf(job)
	if p == &c.small {
		noteSmallFrame()
	}
	p.queue.Push(job)
	c.pump(p)
}

func (c *conn) Help(job *transport.Job, limit time.Duration) {
	c.mu.Lock()
	defer c.unlock()
	p := c.poolOf(job)
	for _, l := range p.lanes {
		if len(l.frames) > 0 && (p == &c.small || l.frames[0].job == job) {
			l.help(job, limit)
			return
		}
	}
}

// Cancel cuts the streams that carry the job: a system call that is using its
// memory cannot be ended any other way.
func (c *conn) Cancel(job *transport.Job) {
	c.mu.Lock()
	defer c.unlock()
	p := c.poolOf(job)
	p.queue.Remove(job)
	for _, l := range slices.Clone(p.lanes) {
		if slices.ContainsFunc(l.frames, func(f *frame) bool { return f.job == job }) {
			l.kill()
		}
	}
	c.pump(p)
}

func (c *conn) dropUnwanted(p *pool) {
	p.lost = slices.DeleteFunc(p.lost, func(f *frame) bool {
		if f.wanted() {
			return false
		}
		c.finished = append(c.finished, f)
		return true
	})
}

func (c *conn) Broken() bool { return false }

func (c *conn) Close() {
	c.end()
	c.mu.Lock()
	defer c.unlock()
	for _, l := range slices.Concat(c.small.lanes, c.bulk.lanes) {
		l.kill()
	}
}

// pump gives waiting work to lanes that have room, and dials those missing.
func (c *conn) pump(p *pool) {
	if c.dropUnwanted(p); p.idle() {
		return
	}
	options, streams := c.options(), 1
	if p == &c.bulk {
		if streams = options.Streams; streams == 0 {
			streams = min(max(transport.Cores, 2), 8)
		}
	}
	lone := false
	for !p.idle() {
		l := p.leastLoaded(streams)
		if l == nil {
			break
		}
		if l.stream.Epoch != c.peer.Epoch() {
			l.kill()
			p.losses = 0
		} else if f := p.nextFrame(streams, options.MaxChunk); f != nil {
			lone = f.lone
			l.push(f)
		}
	}
	if lone && p.idle() { // one stream was enough
		return
	}
	if p == &c.bulk {
		c.lastSpread = time.Now()
	}
	if len(p.lanes) == 0 || p.losses == 0 && !p.dialFailed {
		for ; len(p.lanes)+p.dialing < streams; p.dialing++ {
			pause := min(time.Duration(p.losses*p.losses)*time.Millisecond/4, 250*time.Millisecond)
			panics.Go(func() { c.dial(p, pause) })
		}
	}
}

func (p *pool) leastLoaded(streams int) (best *lane) {
	for _, l := range p.lanes[:min(len(p.lanes), streams)] {
		if l.load < windowBytes && len(l.frames) < windowFrames && (best == nil || l.load < best.load) {
			best = l
		}
	}
	return best
}

func (p *pool) nextFrame(streams int, limit uint64) *frame {
	if len(p.lost) > 0 {
		f := p.lost[0]
		p.lost = slices.Delete(p.lost, 0, 1)
		return f
	}
	f := frames.Get().(*frame)
	f.job = p.queue.Front()
	chunk := min(max(f.job.Size/uint64(2*streams), minChunk), maxChunk, limit)
	if f.lone = f.job.Size <= loneSize && p.queue.Only(f.job) && !slices.ContainsFunc(p.lanes, (*lane).busy); f.lone {
		chunk = loneSize // rdma_max_chunk_size_mb is never below this
	} else if yielding() {
		chunk = min(chunk, yieldingChunk)
	}
	if f.pieces = p.queue.Cut(f.job, f.pieces[:0], chunk, wire.MaxRanges); len(f.pieces) == 0 {
		return nil
	}
	if f.job.Rider != nil && f.isWholeJob() {
		f.rider, f.job.Rider.Unanswered = f.job.Rider, time.Now()
	}
	if f.job.Kind == wire.Read && !f.lone {
		f.stagger()
	}
	return f
}

func (c *conn) dial(p *pool, pause time.Duration) {
	ctx, cancel := context.WithTimeout(c.life, dialTimeout)
	defer cancel()
	_ = link.Pause(ctx, pause)
	stream, err := c.open(ctx, c.peer)

	c.mu.Lock()
	defer c.unlock()
	p.dialing--
	switch {
	case c.life.Err() != nil:
		if err == nil {
			stream.Close()
		}
		c.failAll(p, fault.ErrClosed)
	case err == nil:
		c.addLane(p, stream)
		if len(p.lanes) > 1 && c.trimmer == nil {
			c.trimmer = time.AfterFunc(keepSpare, c.trim)
		}
	case len(p.lanes) > 0:
		p.dialFailed = true
	case ctx.Err() == nil && (p.dialing == 0 || fault.KindOf(err) != fault.Failed):
		c.failAll(p, err)
	case ctx.Err() == nil:
		return // the other dials decide
	}
	c.pump(p)
}

// trim gives the owner back the descriptors of the bulk streams that are no longer needed.
func (c *conn) trim() {
	c.mu.Lock()
	defer c.unlock()
	lanes := c.bulk.lanes
	switch left := keepSpare - time.Since(c.lastSpread); {
	case len(lanes) <= 1:
		c.trimmer = nil
	case left > 0:
		c.trimmer.Reset(left)
	case slices.ContainsFunc(lanes[1:], (*lane).busy):
		c.trimmer.Reset(keepSpare)
	default:
		c.trimmer = nil
		for _, l := range slices.Clone(lanes[1:]) {
			l.kill()
		}
	}
}

// failAll ends all the work that is waiting for a lane.
func (c *conn) failAll(p *pool, cause error) {
	jobs := p.queue.Drain()
	for _, f := range p.lost {
		jobs = append(jobs, f.job)
		transport.FailAll(f.pieces, cause)
	}
	c.finished, p.lost = append(c.finished, p.lost...), nil
	p.losses = 0
	c.aborts = append(c.aborts, func() {
		for _, job := range jobs {
			job.Abort(cause)
		}
	})
}
