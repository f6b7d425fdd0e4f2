package rdma_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"monarch_rdma/pkg/rdma"
)

// poison fills memory that nothing may touch or read again.
const poison = 0xee

// quarantine keeps poisoned memory for a while, and then checks it.
type quarantine struct {
	mu       sync.Mutex
	held     []placed
	breached bool
}

func (q *quarantine) add(g placed) {
	g.fill(poison)
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.held = append(q.held, g); len(q.held) > 32 {
		oldest := q.held[0].load()
		q.breached = q.breached || !oldest.intact() || bytes.Count(oldest.inner(), []byte{poison}) != len(oldest.inner())
		q.held[0].free()
		q.held = slices.Delete(q.held, 0, 1)
	}
}

func (q *quarantine) err() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.breached {
		return errors.New("memory was touched after its transfer ended or its buffer was dropped")
	}
	return nil
}

// Create exposes a buffer whose memory is poisoned the moment that it is released.
func (c *Child) Create(e Exposure, b *rdma.Buffer) (err error) {
	// The owner may still be packing for a read that was given up when the next write lands. Nobody gets those bytes.
	g := placeUnwatched(pattern(e.Size, e.Seed), e.Shared || os.Getenv(childVariable) == "mapped", e.GPU)
	*b, err = c.expose(g.inner(), rdma.OnGPU(g.gpu), rdma.OnRelease(func(id uint64) {
		c.released.Store(id, true)
		c.quarantine.add(g)
	}))
	return err
}

// Step is one operation of the chaos test.
type Step struct {
	Kind    string
	Buffer  rdma.Buffer
	Pieces  int  // how many operations of one action it is cut into
	Strided bool // as two interleaved tensors instead
	GPU     bool // its local memory is on one
	Seed    uint64
	Timeout time.Duration
	Cancels bool // when that time is up, and has no timeout
}

// giveUpAfter returns a context that is cancelled after some time, or else has that as its deadline.
func giveUpAfter(limit time.Duration, cancels bool) (context.Context, context.CancelFunc) {
	if !cancels {
		return context.WithTimeout(context.Background(), limit)
	}
	ctx, cancel := context.WithCancel(context.Background())
	timer := time.AfterFunc(limit, cancel)
	return ctx, func() {
		timer.Stop()
		cancel()
	}
}

// runUntil is giveUpAfter for an action, which is ended by its transfer's own timeout or Cancel.
func runUntil(action *rdma.Action, limit time.Duration, cancels bool) error {
	if !cancels {
		return must(action.Start(limit)).Wait(context.Background())
	}
	t := must(action.Start(rdma.NoTimeout))
	defer time.AfterFunc(limit, t.Cancel).Stop()
	return t.Wait(context.Background())
}

// givenUp is the kind of error that those end with.
func givenUp(cancels bool) string {
	if cancels {
		return "cancelled"
	}
	return "timeout"
}

// Outcome is how a Step ended.
type Outcome struct {
	Kinds   []string // of its errors
	Message string
	Data    []byte
	Value   int64
}

func outcomeOf(err error) (o Outcome) {
	if err == nil {
		return o
	}
	o.Message = err.Error()
	failures := []rdma.Failure{{Err: err}}
	if batch, ok := errors.AsType[*rdma.TransferError](err); ok {
		failures = batch.Failures
	}
	for _, f := range failures {
		kind := "other"
		for _, known := range []error{rdma.ErrTimeout, rdma.ErrDropped, rdma.ErrUnreachable} {
			if errors.Is(f.Err, known) {
				kind = known.Error()
			}
		}
		if errors.Is(f.Err, context.Canceled) {
			kind = "cancelled"
		}
		o.Kinds = append(o.Kinds, kind)
	}
	return o
}

func (c *Child) Do(s Step, o *Outcome) error {
	ctx, cancel := giveUpAfter(s.Timeout, s.Cancels)
	defer cancel()
	if s.Kind == "drop" {
		*o = outcomeOf(c.manager.Drop(ctx, s.Buffer))
		return c.quarantine.err()
	}
	size := s.Buffer.Size()
	local, action := place(pattern(size, s.Seed), false, s.GPU), c.manager.NewAction()
	defer action.Release()
	var within rdma.Option
	if s.GPU {
		backing := local.gpu.NewBacking(local.guarded)
		defer backing.Release()
		within = rdma.Within(backing)
	}
	for parity := 0; s.Strided && parity < min(2, size); parity++ {
		half := rdma.Layout{Offset: int64(parity), ItemSize: 1, Shape: []int64{int64(size+1-parity) / 2}, Strides: []int64{2}}
		add := func() error { return action.ReadTensor(local.inner(), half, s.Buffer, half, within) }
		if s.Kind == "write" {
			add = func() error { return action.WriteTensor(s.Buffer, half, local.inner(), half, within) }
		}
		if err := add(); err != nil {
			return err
		}
	}
	for pieces, i := min(s.Pieces, size), 0; i < pieces && !s.Strided; i++ {
		from, to := size*i/pieces, size*(i+1)/pieces
		part, err := s.Buffer.Slice(from, to)
		if err == nil && s.Kind == "write" {
			err = action.Write(part, local.inner()[from:to], within)
		} else if err == nil {
			err = action.Read(local.inner()[from:to], part, within)
		}
		if err != nil {
			return err
		}
	}
	if s.Cancels {
		*o = outcomeOf(runUntil(action, s.Timeout, true))
	} else {
		*o = outcomeOf(action.Run(ctx))
	}
	if s.Kind == "read" && o.Kinds == nil {
		o.Data = bytes.Clone(local.load().inner())
	}
	c.quarantine.add(local)
	return c.quarantine.err()
}

// Cut ends one of this process's own TCP connections, as a network may.
func (c *Child) Cut(seed uint64, _ *bool) error {
	for _, fd := range rand.New(rand.NewPCG(seed, 0)).Perm(200) {
		if peer, _ := unix.Getpeername(fd); peer != nil {
			if _, isTCP := peer.(*unix.SockaddrInet4); isTCP {
				_ = unix.Shutdown(fd, unix.SHUT_RDWR)
				break
			}
		}
	}
	return nil
}

// LookAround asks what is in flight, which has to make sense whatever the peers are doing.
func (c *Child) LookAround(_ bool, count *int) error {
	all := c.manager.InFlight()
	for _, a := range all {
		if a.Peer == "" || a.Operation == "" || a.Done < 0 || a.Done > a.Bytes || a.Age < 0 {
			return fmt.Errorf("in flight: %+v", a)
		}
	}
	*count = len(all)
	return nil
}
