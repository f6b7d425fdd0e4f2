package plan

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"monarch_rdma/internal/transport"
)

// errInterrupted stops work that carries a block that has been cancelled. The other blocks
// that it carried go on from where they were.
var errInterrupted = errors.New("interrupted to cancel a block")

// Tracker follows the blocks of one [Run] one by one. That costs some memory and time for each,
// so a run that needs only its outcome has none: the unexported methods do nothing on nil.
type Tracker struct {
	onEnd func(index int, err error)

	mu     sync.Mutex
	blocks map[int]*trackedBlock
}

type trackedBlock struct {
	unsettled  uint64 // its bytes that have neither arrived nor failed
	err        error  // its first failure
	cancelled  bool
	interrupts []func() // each stops some work that carries it, and does nothing if that has ended
}

// NewTracker returns a tracker that calls onEnd once for each block, as soon as nothing can
// touch its memory again, and before the transfer ends. If err is nil, all of the block has
// arrived. Calls come from any thread, even within [Run.Start], and must not block.
func NewTracker(onEnd func(index int, err error)) *Tracker {
	return &Tracker{onEnd: onEnd, blocks: map[int]*trackedBlock{}}
}

// Cancel fails a block with [context.Canceled], unless it arrives first. Like any other, its
// end is reported only when its memory is safe. A block that is cancelled before the run starts
// sends nothing. Blocks that share its connection may be interrupted, and then resume.
func (k *Tracker) Cancel(index int) {
	k.mu.Lock()
	b := k.block(index)
	interrupts := b.interrupts
	b.cancelled, b.interrupts = true, nil
	k.mu.Unlock()
	for _, interrupt := range interrupts {
		interrupt()
	}
}

// block is called with k.mu held.
func (k *Tracker) block(index int) *trackedBlock {
	b := k.blocks[index]
	if b == nil {
		b = new(trackedBlock)
		k.blocks[index] = b
	}
	return b
}

// expect notes the size of each block of a batch.
func (k *Tracker) expect(b *Batch) {
	if k == nil {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, g := range append([]group{b.first}, b.others...) {
		for i := range g.ops {
			k.block(g.ops[i].Index).unsettled += g.ops[i].Remote.Size
		}
	}
	for i := range b.staged {
		k.block(b.staged[i].job.Op.Index).unsettled += b.staged[i].size
	}
}

// watch has a job that has not started report each operation as it arrives.
func (k *Tracker) watch(job *transport.Job) {
	if k != nil {
		job.WatchOps(func(op *transport.Op) { k.settle(op.Index, op.Remote.Size, nil) })
	}
}

// settle records that some of a block's bytes have arrived, or have failed for good. Only an
// empty block is ever settled with no bytes, and only once.
func (k *Tracker) settle(index int, bytes uint64, err error) {
	if k == nil {
		return
	}
	k.mu.Lock()
	b := k.block(index)
	b.unsettled -= bytes
	b.err = cmp.Or(b.err, err)
	ended, err := b.unsettled == 0, b.err
	if ended {
		b.interrupts = nil
	}
	k.mu.Unlock()
	if ended {
		k.onEnd(index, err)
	}
}

// onCancel has interrupt called if the block of any of the operations is cancelled. It reports
// false if one has been already. k must not be nil.
func (k *Tracker) onCancel(ops []transport.Op, interrupt func()) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	for i := range ops {
		if i > 0 && ops[i].Index == ops[i-1].Index {
			continue
		}
		b := k.block(ops[i].Index)
		if b.cancelled {
			return false
		}
		b.interrupts = append(b.interrupts, interrupt)
	}
	return true
}

// interruptible returns a context that also ends, with errInterrupted, if the block of any of
// the operations is cancelled.
func (k *Tracker) interruptible(ctx context.Context, ops ...transport.Op) (_ context.Context, stop func()) {
	if k == nil {
		return ctx, func() {}
	}
	ctx, cancel := context.WithCancelCause(ctx)
	interrupt := func() { cancel(errInterrupted) }
	if !k.onCancel(ops, interrupt) {
		interrupt()
	}
	return ctx, interrupt
}

// split separates the operations of the blocks that have been cancelled.
func (k *Tracker) split(g group) (wanted, cancelled group) {
	if k == nil {
		return g, group{}
	}
	wanted.groupKey, cancelled.groupKey = g.groupKey, g.groupKey
	k.mu.Lock()
	defer k.mu.Unlock()
	for i := range g.ops {
		if op := &g.ops[i]; k.block(op.Index).cancelled {
			cancelled.add(op)
		} else {
			wanted.add(op)
		}
	}
	return wanted, cancelled
}
