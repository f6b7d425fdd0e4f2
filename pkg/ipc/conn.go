package ipc

import (
	"bytes"
	"context"
	"sort"
	"time"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// A batch cannot be interrupted, so its size bounds the wait for a timeout or a drop.
const (
	batchSize   = 256 << 20
	batchPieces = 1024
	maxBatches  = 4 // at once
)

// conn copies between one of this process's GPUs and one of an owner's.
type conn struct {
	*loans
	slots chan struct{}
}

// NewDialer returns the holder's side, between two GPUs.
func NewDialer(gpus transport.GPUs) transport.Dialer {
	return func(ctx context.Context, peer *link.Peer) (transport.Conn, error) {
		c := conn{slots: make(chan struct{}, maxBatches)}
		_, err := peer.DialLocal(ctx, wire.IPCService, func(stream *link.Stream) error {
			c.loans = &loans{stream: stream, gpu: cuda.Opened(gpus.Local), segments: map[uint64]*segment{}}
			return c.prove(gpus.Remote)
		})
		if err != nil {
			return nil, err
		}
		panics.Go(func() {
			defer c.Close()
			for c.receive() == nil {
				continue
			}
		})
		return c, nil
	}
}

// prove copies the sample of the owner's GPU to this one.
func (c conn) prove(remote wire.GPU) error {
	sample := &loan{answered: make(chan struct{})}
	c.byBuffer = map[wire.Range]*loan{{}: sample}
	defer c.forget(wire.Range{}, nil)
	if _, err := c.stream.Write([]byte{byte(remote)}); err != nil {
		return err
	}
	lent, err := wire.ReadMessage(c.stream)
	var contents wire.Message
	if err == nil && lent.Code == uint8(wire.OK) {
		contents, err = wire.ReadMessage(c.stream)
	}
	if err != nil {
		return err
	}
	// A sample's bytes are random. The socket's credentials would not do: older gVisor gives the caller's own.
	if ours := cuda.Opened(remote); ours != nil && bytes.Equal(ours.SampleBytes, contents.Body) {
		c.own = ours
	}
	if err := c.act(lent); err != nil {
		return err
	}
	if sample.err != nil {
		return sample.err
	}
	if !isClosed(sample.answered) || sample.size != cuda.PageSize {
		return wire.ErrProtocol
	}
	if err := c.gpu.WithScratch(func(page []byte) error {
		if err := c.gpu.Batch(func(q *cuda.Queue) { c.queue(q, sample, wire.Read, 0, page) }); err != nil {
			return err
		}
		return c.gpu.Check(page, contents.Body)
	}); err != nil {
		return unavailable("%w", err)
	}
	return nil
}

func (c conn) Broken() bool                       { return c.stream.Down() }
func (c conn) Help(*transport.Job, time.Duration) {}

// Cancel has nothing to do: the batch under way ends within milliseconds.
func (c conn) Cancel(*transport.Job) {}

func (c conn) Start(job *transport.Job) {
	ended := make(chan struct{})
	if !job.OnEnd(func() { close(ended) }) {
		return
	}
	panics.Go(func() {
		all := c.borrow(job.Ops)
		if all == nil {
			job.Abort(transport.ErrAgain)
		}
		for _, k := range all {
			select {
			case <-k.answered:
			case <-ended:
				return
			}
		}
		for pieces, more := []transport.Piece(nil), true; more; <-c.slots {
			select {
			case c.slots <- struct{}{}:
			case <-ended:
				return
			}
			if pieces, more = job.Cut(pieces[:0], batchSize, batchPieces); len(pieces) > 0 {
				if err := c.copy(job.Kind, pieces, all); err != nil {
					transport.FailAll(pieces, err)
				}
				job.Settle(pieces)
			}
		}
	})
}

// copy returns an error that is every piece's, or gives them their own.
func (c conn) copy(kind wire.Kind, pieces []transport.Piece, all []*loan) (err error) {
	defer panics.Catch(&err)
	c.mu.RLock()
	defer c.mu.RUnlock()
	err = c.gpu.Batch(func(q *cuda.Queue) {
		for i := range pieces {
			switch p, k := &pieces[i], all[pieces[i].At]; {
			case k.err != nil:
				p.Err = k.err
			case !p.Op.Remote.Within(k.size):
				p.Err = wire.OutOfBounds.Err()
			case kind == wire.Write && k.access&wire.Writable == 0:
				p.Err = wire.ReadOnly.Err()
			default:
				c.queue(q, k, kind, p.Remote().Offset, p.Local())
			}
		}
	})
	if c.stream.HungUp() { // a mapping outlives its owner
		c.stream.Shutdown()
		return transport.ErrAgain
	}
	return err
}

// queue copies between local memory and a loan's buffer from an offset on.
func (c conn) queue(q *cuda.Queue, k *loan, kind wire.Kind, offset uint64, local []byte) {
	at := k.address + offset
	for i := sort.Search(len(k.segments), func(i int) bool { return k.segments[i].end() > at }); len(local) > 0; i++ {
		remote := k.segments[i].memory[at-k.segments[i].base:]
		switch peer := c.own != nil && c.own != c.gpu; {
		case peer && kind == wire.Read:
			q.CopyBetween(c.gpu, local, c.own, remote)
		case peer:
			q.CopyBetween(c.own, remote, c.gpu, local)
		case kind == wire.Read:
			q.Copy(local, remote)
		default:
			q.Copy(remote, local)
		}
		size := min(len(local), len(remote))
		at, local = at+uint64(size), local[size:]
	}
}
