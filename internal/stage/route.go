package stage

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// minBatch is the least that is worth a round trip of its own.
const minBatch = 256 << 10

// route is the last resort for a GPU's memory, on either side or both. A job goes
// in batches through pinned buffers, several at once, so that some are being copied
// while others travel.
type route struct {
	client  *Client
	gpus    transport.GPUs
	running sync.Map // *transport.Job to context.CancelCauseFunc
}

// Dialer returns that route, which has nothing of its own to connect.
func (c *Client) Dialer(gpus transport.GPUs) transport.Dialer {
	return func(context.Context, *link.Peer) (transport.Conn, error) { return &route{client: c, gpus: gpus}, nil }
}

func (r *route) Help(*transport.Job, time.Duration) {}
func (r *route) Broken() bool                       { return false }
func (r *route) Close()                             {}

func (r *route) Cancel(job *transport.Job) {
	if cancel, ok := r.running.LoadAndDelete(job); ok {
		cancel.(context.CancelCauseFunc)(job.Cause())
	}
}

func (r *route) Start(job *transport.Job) {
	ctx, cancel := context.WithCancelCause(job.Observer.Root())
	r.running.Store(job, cancel)
	if !job.OnEnd(func() { r.Cancel(job) }) {
		r.Cancel(job)
		return
	}
	slots := r.client.batches
	size := min(max(job.Size/uint64(cap(slots)), minBatch), wire.StageSize)
	for range min(int(job.Size/size)+len(job.Ops)/wire.MaxRanges+1, cap(slots)) {
		panics.Go(func() {
			for more := true; more && slots.take(ctx); {
				var pieces []transport.Piece
				if pieces, more = job.Cut(nil, size, wire.MaxRanges); len(pieces) > 0 {
					if err := r.move(ctx, job, pieces); err != nil {
						transport.FailAll(pieces, err)
					}
					job.Settle(pieces)
				}
				slots.give()
			}
		})
	}
}

// move returns an error that is every piece's, or gives them their own.
func (r *route) move(ctx context.Context, job *transport.Job, pieces []transport.Piece) (err error) {
	defer panics.Catch(&err)
	ops := make([]transport.Op, len(pieces))
	for i := range pieces {
		ops[i] = transport.Op{Remote: pieces[i].Remote(), Local: pieces[i].Local(), Backing: pieces[i].Op.Backing, Index: i}
	}
	gpu := cuda.Opened(r.gpus.Local)
	if gpu == nil {
		return r.moveFromHost(ctx, job, pieces, ops)
	}
	own := takeBuffer()
	defer own.give()
	for i, rest := 0, own.bytes; i < len(ops); i++ {
		ops[i].Local, ops[i].Backing, rest = rest[:pieces[i].Size], own.backing, rest[pieces[i].Size:]
	}
	copyAll := func(q *cuda.Queue) {
		for i := range pieces {
			if pieces[i].Err == nil {
				q.Copy(directed(pieces[i].Local(), ops[i].Local, job.Kind == wire.Read))
			}
		}
	}
	if job.Kind == wire.Write {
		err = own.batch(gpu, copyAll)
	}
	if err == nil {
		err = r.moveFromHost(ctx, job, pieces, ops)
	}
	if err == nil && job.Kind == wire.Read {
		err = own.batch(gpu, copyAll)
	}
	return err
}

// moveFromHost is move for operations, one for each piece, whose local memory is the host's.
func (r *route) moveFromHost(ctx context.Context, job *transport.Job, pieces []transport.Piece, ops []transport.Op) error {
	c := r.client
	if r.gpus.Remote == 0 {
		for i, err := range c.move(ctx, job.Kind, job.Offers, 0, ops) {
			pieces[i].Err = err
		}
		return nil
	}
	return c.withStage(ctx, func(s *remoteStage) (err error) {
		staged := slices.Clone(ops)
		for i, offset := 0, 0; i < len(ops); i++ {
			staged[i].Remote, pieces[i].Err = s.part(offset, len(ops[i].Local)), nil
			offset += len(ops[i].Local)
		}
		if job.Kind == wire.Read {
			if err := r.ask(ctx, s, wire.GatherMethod, pieces); err != nil {
				return err
			}
		}
		staged = slices.DeleteFunc(staged, func(op transport.Op) bool { return pieces[op.Index].Err != nil || len(op.Local) == 0 })
		if len(staged) > 0 {
			for i, failure := range c.move(ctx, job.Kind, job.Offers&s.offers, 0, staged) {
				if lost(failure) { // the stage was dropped, not the piece's buffer
					return link.ErrHungUp
				}
				pieces[i].Err = failure
			}
		}
		if job.Kind == wire.Write {
			return r.ask(ctx, s, wire.ScatterMethod, pieces)
		}
		return nil
	})
}

// ask has the owner copy the pieces that have not failed.
func (r *route) ask(ctx context.Context, s *remoteStage, method wire.Method, pieces []transport.Piece) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	var body []byte
	for i := range pieces {
		want := pieces[i].Remote()
		if pieces[i].Err != nil {
			want.ID = 0 // which no buffer has, so it only keeps its place
		}
		body = want.Append(body)
	}
	statuses, err := r.client.ask(ctx, s, method, body)
	if err == nil && len(statuses) != len(pieces) {
		err = wire.ErrProtocol
	}
	for i := 0; err == nil && i < len(pieces); i++ {
		pieces[i].Err = cmp.Or(pieces[i].Err, wire.Status(statuses[i]).Err())
	}
	return err
}
