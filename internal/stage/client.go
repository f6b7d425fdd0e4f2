package stage

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/guard"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// keepIdle is how long an unused stage is kept for the next tensor.
const keepIdle = time.Second

// A Mover moves contiguous ranges by the best of the routes offered, and returns
// once their local memory is safe.
type Mover func(ctx context.Context, kind wire.Kind, offers wire.Routes, ops []transport.Op) error

// Job is one tensor to move.
type Job struct {
	Kind   wire.Kind
	Plan   stride.Plan
	Op     transport.Op // all the memory that the plan's two views lie in
	Offers wire.Routes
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
	peer  *link.Peer
	move  Mover
	seats chan struct{} // one for each block under way, which bounds the memory of both sides

	mu     sync.Mutex
	idle   []*remoteStage
	expiry *time.Timer
}

type remoteStage struct {
	*link.Stream
	whole  wire.Range
	offers wire.Routes
}

// NewClient connects nothing yet.
func NewClient(peer *link.Peer, move Mover) *Client {
	return &Client{peer: peer, move: move, seats: make(chan struct{}, min(transport.Cores+1, 8))}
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

// Run moves a tensor, several blocks at a time.
func (c *Client) Run(ctx context.Context, job *Job) error {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	count, block := job.Plan.Blocks(wire.StageSize, wire.MaxTable)
	var next, moved atomic.Int64
	var working sync.WaitGroup
	for range min(int64(cap(c.seats)), count) {
		working.Go(func() {
			for i := next.Add(1) - 1; i < count && ctx.Err() == nil; i = next.Add(1) - 1 {
				if err := c.moveBlock(ctx, job, block(i)); err != nil {
					stop(err)
				} else {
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

// scratch is a holder's own stage.
type scratch struct {
	bytes   []byte
	backing *transport.Backing
}

var scratches = sync.Pool{New: func() any {
	s := &scratch{bytes: make([]byte, wire.StageSize)}
	s.backing = transport.NewBacking(s.bytes)
	runtime.AddCleanup(s, (*transport.Backing).Release, s.backing)
	return s
}}

func (c *Client) moveBlock(ctx context.Context, job *Job, b stride.Plan) (err error) {
	defer guard.Catch(&err)
	select {
	case c.seats <- struct{}{}:
		defer func() { <-c.seats }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	size, op := b.Runs()*b.Run, job.Op
	local := stride.Plan{Shape: b.Shape, Run: b.Run, Local: b.Local, Remote: stride.Dense(b.Shape, b.Run)}.Simplify()
	if len(local.Shape) == 0 {
		op.Local = op.Local[local.Local.Offset:][:size]
		return c.moveDense(ctx, job, b, op)
	}
	s := scratches.Get().(*scratch)
	defer scratches.Put(s)
	op.Local, op.Backing = s.bytes[:size], s.backing
	if job.Kind == wire.Write && !transfer(b.Shape, b.Run, job.Op.Local, b.Local, op.Local, false) {
		return transport.ErrLocalMemory
	}
	if err := c.moveDense(ctx, job, b, op); err != nil {
		return err
	}
	if job.Kind == wire.Read && !transfer(b.Shape, b.Run, job.Op.Local, b.Local, op.Local, true) {
		return transport.ErrLocalMemory
	}
	return nil
}

// moveDense moves a block between the owner's layout and op.Local, where it is dense.
func (c *Client) moveDense(ctx context.Context, job *Job, b stride.Plan, op transport.Op) error {
	remote := stride.Plan{Shape: b.Shape, Run: b.Run, Local: stride.Dense(b.Shape, b.Run), Remote: b.Remote}.Simplify()
	if remote.Direct() {
		return c.move(ctx, job.Kind, job.Offers, Ranges(&remote, op))
	}
	block := (&wire.Block{Buffer: op.Remote, Shape: b.Shape, Run: b.Run, View: b.Remote}).Append(nil)
	for backoff := new(link.Backoff); ; {
		if err := backoff.Wait(ctx); err != nil {
			return err
		}
		s, err := c.take(ctx)
		if err == nil {
			err = c.through(ctx, s, job, block, op)
		}
		if !errors.Is(err, link.ErrHungUp) {
			return err
		}
	}
}

// through moves a block by way of a stage, which it then gives back or closes.
func (c *Client) through(ctx context.Context, s *remoteStage, job *Job, block []byte, op transport.Op) (err error) {
	op.Remote = s.whole
	op.Remote.Size = uint64(len(op.Local))
	move := func() error {
		err := c.move(ctx, job.Kind, job.Offers&s.offers, []transport.Op{op})
		if fault.KindOf(err) == fault.Dropped { // the stage, with its stream
			return link.ErrHungUp
		}
		return err
	}
	ask := func(method wire.Method) error {
		reply, err := s.Exchange(ctx, wire.Message{Code: uint8(method), Body: block})
		if err == nil {
			return wire.Status(reply.Code).Err()
		}
		if method == wire.UnpackMethod {
			c.peer.Spoil(s.Epoch)
		}
		return err
	}
	if job.Kind == wire.Read {
		if err = ask(wire.PackMethod); err == nil {
			err = move()
		}
	} else if err = move(); err == nil {
		err = ask(wire.UnpackMethod)
	}
	if err != nil {
		s.Close()
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.idle = append(c.idle, s); c.expiry == nil {
		c.expiry = time.AfterFunc(keepIdle, c.Close)
	}
	c.expiry.Reset(keepIdle)
	return nil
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
	return &remoteStage{stream, wire.ParseRange(first.Body), wire.Routes(first.ID)}, nil
}
