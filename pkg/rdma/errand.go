package rdma

import (
	"context"
	"time"

	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/transport"
)

// errand is a request for atomics, with a hold on its transfer. A waiter that
// collects the reply itself spares waking two threads.
type errand struct {
	*counter.Request
	settle func(i int, old int64, err error)
}

// leave keeps an errand for a waiter, or else for the peer's adopter. The caller has a hold.
func (t *Transfer) leave(p *peer, e *errand) {
	t.mu.Lock()
	t.open++
	kept := e.Sent() && t.errand == nil && !t.helped
	if kept {
		t.errand = e
	}
	t.mu.Unlock()
	if !kept {
		t.finishErrand(e, 0)
		return
	}
	if earlier := p.awaiting.Swap(t); earlier != nil && earlier != t {
		earlier.runErrand(0)
	}
	p.adopter.Soon()
}

// adopt hands to a goroutine the errand that nobody has come for.
func (p *peer) adopt() {
	if t := p.awaiting.Swap(nil); t != nil {
		t.runErrand(0)
	}
}

func (t *Transfer) runErrand(limit time.Duration) {
	t.mu.Lock()
	e := t.errand
	t.errand, t.helped = nil, true
	t.mu.Unlock()
	if e != nil {
		t.finishErrand(e, limit)
	}
}

func (t *Transfer) finishErrand(e *errand, limit time.Duration) {
	defer t.release()
	if limit > 0 && e.Collect(min(limit, transport.MaxHelp)) {
		e.Finish(context.Background(), e.settle)
		return
	}
	t.spawn(func(ctx context.Context) []Failure {
		e.Finish(ctx, e.settle)
		return nil
	})
}
