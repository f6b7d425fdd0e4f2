package stage

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// keepIdle is how long an unused stage is kept for the next tensor.
const keepIdle = time.Second

// A Mover moves contiguous ranges by the best of the routes offered, and returns
// once their local memory is safe. It gives the errors of those that failed, by Index.
type Mover func(ctx context.Context, kind wire.Kind, offers wire.Routes, remote wire.GPU, ops []transport.Op) map[int]error

// Job is one tensor to move.
type Job struct {
	Kind   wire.Kind
	Plan   stride.Plan
	Op     transport.Op // all the memory that the plan's two views lie in
	Offers wire.Routes
	GPU    wire.GPU // the buffer's
}

// Ranges returns a plan's runs as operations, within the memory of op.
func Ranges(p *stride.Plan, op transport.Op) (ops []transport.Op) {
	ops = make([]transport.Op, 0, p.Runs())
	p.EachRun(func(local, remote, size int64) {
		part := op
		part.Local, part.Remote.Offset, part.Remote.Size = op.Local[local:][:size], op.Remote.Offset+uint64(remote), uint64(size)
		ops = append(ops, part)
	})
	return ops
}

// Client is one holder's side toward one owner.
type Client struct {
	peer *link.Peer
	move Mover
	// These bound the memory of both sides. A chunk of a tensor may go on as batches.
	chunks, batches semaphore

	mu     sync.Mutex
	idle   []*remoteStage // the longest idle first
	expiry *time.Timer    // set for the first of them
}

// semaphore bounds how much is under way at once.
type semaphore chan struct{}

func (s semaphore) take(ctx context.Context) bool {
	select {
	case s <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (s semaphore) give() { <-s }

type remoteStage struct {
	*link.Stream
	whole     wire.Range
	offers    wire.Routes
	idleSince time.Time
}

// NewClient connects nothing yet.
func NewClient(peer *link.Peer, move Mover) *Client {
	room := min(transport.Cores+1, 8)
	return &Client{peer: peer, move: move, chunks: make(semaphore, room), batches: make(semaphore, room)}
}

// Close gives back the stages that are not in use.
func (c *Client) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.idle {
		s.Close()
	}
	c.idle = nil
}

// Run moves a tensor, several chunks at a time, and adds the size of each to progress.
func (c *Client) Run(ctx context.Context, job *Job, progress *atomic.Int64) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	count, chunk := job.Plan.Chunks(wire.StageSize, wire.MaxTable)
	var next, moved atomic.Int64
	var working sync.WaitGroup
	for range min(int64(cap(c.chunks)), count) {
		working.Go(func() {
			for i := next.Add(1) - 1; i < count && ctx.Err() == nil; i = next.Add(1) - 1 {
				b := chunk(i)
				if err := c.moveChunk(ctx, job, b); err != nil {
					stop(err)
				} else {
					progress.Add(b.Runs() * b.Run)
					moved.Add(1)
				}
			}
		})
	}
	if working.Wait(); moved.Load() == count {
		return nil
	}
	return context.Cause(ctx)
}

func (c *Client) moveChunk(ctx context.Context, job *Job, b stride.Plan) (err error) {
	defer panics.Catch(&err)
	if !c.chunks.take(ctx) {
		return context.Cause(ctx)
	}
	defer c.chunks.give()
	size, op := b.Runs()*b.Run, job.Op
	local := stride.Plan{Shape: b.Shape, Run: b.Run, Local: b.Local, Remote: stride.Dense(b.Shape, b.Run)}.Simplify()
	if len(local.Shape) == 0 {
		op.Local = op.Local[local.Local.Offset:][:size]
		return c.moveDense(ctx, job, b, op)
	}
	own, elements := takeBuffer(), strided{op.Local, op.Backing.Device(), b.Shape, b.Run, b.Local}
	defer own.give()
	op.Local, op.Backing = own.bytes[:size], own.backing
	if job.Kind == wire.Write {
		err = elements.transfer(own, false)
	}
	if err == nil {
		err = c.moveDense(ctx, job, b, op)
	}
	if err == nil && job.Kind == wire.Read {
		err = elements.transfer(own, true)
	}
	return err
}

// moveDense moves a chunk between the owner's layout and op.Local, where it is dense.
func (c *Client) moveDense(ctx context.Context, job *Job, b stride.Plan, op transport.Op) error {
	remote := stride.Plan{Shape: b.Shape, Run: b.Run, Local: stride.Dense(b.Shape, b.Run), Remote: b.Remote}.Simplify()
	if remote.Direct() {
		return c.move(ctx, job.Kind, job.Offers, job.GPU, Ranges(&remote, op))[op.Index]
	}
	chunk := (&wire.Chunk{Buffer: op.Remote, Shape: b.Shape, Run: b.Run, View: b.Remote}).Append(nil)
	return c.withStage(ctx, func(s *remoteStage) (err error) {
		op.Remote = s.part(0, len(op.Local))
		if job.Kind == wire.Read {
			_, err = c.ask(ctx, s, wire.PackMethod, chunk)
		}
		if err == nil {
			if err = c.move(ctx, job.Kind, job.Offers&s.offers, 0, []transport.Op{op})[op.Index]; lost(err) {
				return link.ErrHungUp
			}
		}
		if err == nil && job.Kind == wire.Write {
			_, err = c.ask(ctx, s, wire.UnpackMethod, chunk)
		}
		return err
	})
}

func (s *remoteStage) part(offset, size int) wire.Range {
	return wire.Range{ID: s.whole.ID, Key: s.whole.Key, Offset: uint64(offset), Size: uint64(size)}
}

// lost reports whether a move to or from a stage failed because the owner took the stage back.
func lost(err error) bool { return fault.KindOf(err) == fault.Dropped }

func (c *Client) ask(ctx context.Context, s *remoteStage, method wire.Method, body []byte) ([]byte, error) {
	reply, err := s.Exchange(ctx, wire.Message{Code: uint8(method), Body: body})
	if err == nil {
		return reply.Body, wire.Status(reply.Code).Err()
	}
	if method == wire.UnpackMethod || method == wire.ScatterMethod {
		c.peer.EndEpoch(s.Epoch)
	}
	return nil, err
}

// withStage lends one of the owner's stages to use, and another each time that one is lost.
func (c *Client) withStage(ctx context.Context, use func(*remoteStage) error) error {
	for backoff := new(link.Backoff); ; {
		if err := backoff.Wait(ctx); err != nil {
			return err
		}
		s, err := c.take(ctx)
		if err == nil {
			if err = use(s); err == nil {
				c.give(s)
			} else {
				s.Close()
			}
		}
		if !errors.Is(err, link.ErrHungUp) {
			return err
		}
	}
}

func (c *Client) give(s *remoteStage) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s.idleSince = time.Now()
	c.idle = append(c.idle, s)
	if c.expiry == nil {
		c.expiry = time.AfterFunc(keepIdle, c.expire)
	}
}

// expire gives back each stage that has been idle for keepIdle, however busy the others are.
func (c *Client) expire() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.idle) > 0 && time.Since(c.idle[0].idleSince) >= keepIdle {
		c.idle[0].Close()
		c.idle = c.idle[1:]
	}
	if len(c.idle) == 0 {
		c.expiry = nil
		return
	}
	c.expiry.Reset(keepIdle - time.Since(c.idle[0].idleSince))
}

func (c *Client) take(ctx context.Context) (*remoteStage, error) {
	c.mu.Lock()
	for last := len(c.idle) - 1; last >= 0; last-- {
		s := c.idle[last]
		if c.idle = c.idle[:last]; s.Epoch == c.peer.Epoch() {
			c.mu.Unlock()
			return s, nil
		}
		s.Close()
	}
	c.mu.Unlock()

	stream, err := c.peer.Dial(ctx, wire.StageService, link.AnyPath)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, stream.Shutdown)()
	first, err := wire.ReadMessage(stream)
	if err != nil || len(first.Body) != wire.RangeSize {
		stream.Close()
		return nil, link.ErrHungUp
	}
	return &remoteStage{Stream: stream, whole: wire.ParseRange(first.Body), offers: wire.Routes(first.ID)}, nil
}
