package rdma

import (
	"monarch_rdma/internal/atomics"
	"monarch_rdma/internal/inbox"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/wire"
)

// ending is what a run does once all else has landed: its signals, and then its messages.
type ending struct {
	transfer *transfer.Transfer
	signals  atomics.Batch
	messages inbox.Run
	allowed  wire.Routes
}

// planEnding has t end with the action's signals and messages. The caller holds a.mu.
func (a *Action) planEnding(t *transfer.Transfer, allowed wire.Routes) {
	if a.signals.Empty() && a.messages.Empty() {
		return
	}
	e := &ending{transfer: t, signals: a.signals.Snapshot(), messages: a.messages.Enqueue(), allowed: allowed}
	if len(e.messages) > 0 {
		t.AfterEnd(e.messages.Leave)
	}
	t.Then(e.start)
}

func (e *ending) start() {
	if len(e.messages) > 0 {
		e.transfer.Then(func() { e.messages.Start(e.transfer) })
	}
	e.signals.Start(e.transfer, e.allowed)
}
