package rdma

import (
	"monarch_rdma/internal/atomics"
	"monarch_rdma/internal/inbox"
	"monarch_rdma/internal/once"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// ending is what a run does once all else has landed: its signals, and then its messages.
type ending struct {
	transfer *blockTransfer
	signals  atomics.Batch
	messages inbox.Run
	allowed  wire.Routes
}

// rider is an action's only signal or message, as it would travel with the action's writes.
type rider struct {
	link   *ownerLink
	notice wire.Notice
}

// offerRider comes before a signal or a message is added. The caller holds a.mu.
func (a *Action) offerRider(link *ownerLink, method wire.Method, target *wire.Handle, data []byte) {
	if a.rider = nil; a.signals.Empty() && a.messages.Empty() {
		a.rider = &rider{link, wire.Notice{Method: method, Target: target.Range, Data: data}}
	}
}

// planEnding has t end with the action's signals and messages. The caller holds a.mu.
func (a *Action) planEnding(t *blockTransfer, allowed wire.Routes) {
	if a.signals.Empty() && a.messages.Empty() {
		return
	}
	e := &ending{transfer: t, signals: a.signals.Snapshot(), messages: a.messages.Enqueue(), allowed: allowed}
	if len(e.messages) > 0 {
		t.core.AfterEnd(e.messages.Leave)
	}
	// A read takes no rider, since its owner cannot know that it has landed.
	if r := a.rider; r != nil && a.atomics.Empty() && a.blocks.OnlyWritesTo(r.link.blocks) && e.messages.MayGo() {
		t.run.Rider = &transport.Rider{Notice: r.notice}
		t.run.Rider.Serial = r.link.serials.Take()
		t.core.AfterEnd(func() { r.link.serials.Return(t.run.Rider.Serial) })
	}
	t.core.Then(e.start)
}

// start sends whatever has not gone as a rider. One that was refused meets its error, or waits for room, here.
func (e *ending) start() {
	t := &e.transfer.core
	if r := e.transfer.run.Rider; r != nil && r.Applied {
		t.Count(t.Progress().Routes(), 1, uint64(len(r.Data)))
		return
	}
	if len(e.messages) > 0 {
		t.Then(func() { e.messages.Start(t) })
	}
	e.signals.Start(t, e.allowed)
}

// noticeServer applies the riders that reach an owner.
type noticeServer struct {
	*once.Record
	*server
}

// Apply implements [tcp.Notices].
func (s noticeServer) Apply(n *wire.Notice) wire.Status {
	if n.Method == wire.NotifyMethod {
		return s.inboxes.Deliver(n)
	}
	add, err := wire.ParseValue(n.Data)
	if err != nil || n.Method != wire.SignalMethod {
		return wire.BadRequest
	}
	return s.Do(n.Serial, func() wire.Status {
		_, status := s.counters.Apply(&wire.Atomic{Word: n.Target, Operand: add})
		return status
	})
}
