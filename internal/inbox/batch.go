package inbox

import (
	"context"
	"fmt"
	"slices"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/wire"
)

// Batch is an action's messages, sorted by inbox, which can be run any number of times. The zero
// value is empty, and the user supplies the lock.
type Batch struct {
	groups  []group
	indexes map[address]int // into groups
}

type address struct {
	client *Client
	inbox  wire.Range
}

type group struct {
	address
	messages []message // only ever appended to
}

type message struct {
	data  []byte
	index int // its place in the user's action
}

// Add adds a message for an inbox of that client's owner, and keeps data.
func (b *Batch) Add(client *Client, inbox *wire.Range, data []byte, index int) {
	to := address{client, *inbox}
	at, ok := b.indexes[to]
	if !ok {
		if b.indexes == nil {
			b.indexes = map[address]int{}
		}
		at = len(b.groups)
		b.groups, b.indexes[to] = append(b.groups, group{address: to}), at
	}
	b.groups[at].messages = append(b.groups[at].messages, message{data, index})
}

// Empty reports whether nothing has been added.
func (b *Batch) Empty() bool { return len(b.groups) == 0 }

// Run is one run of a batch. Later runs' messages to the same inboxes wait for it.
type Run []queued

type queued struct {
	group
	place *place
}

// Enqueue fixes the order of the messages added so far, among all of this holder's. The run has to be left.
func (b *Batch) Enqueue() Run {
	run := make(Run, len(b.groups))
	for i, g := range b.groups {
		run[i] = queued{g, g.client.enqueue(g.inbox.ID)}
	}
	return run
}

// MayGo reports whether no earlier run is left to wait for.
func (r Run) MayGo() bool {
	return !slices.ContainsFunc(r, func(q queued) bool { return !q.place.isFirst() })
}

// Leave lets later runs go on, once this one will send no more.
func (r Run) Leave() {
	for i := range r {
		r[i].place.leave()
	}
}

// Start sends every message as work of t, and never waits. If t has been aborted, they fail and
// nothing is sent. The caller has a hold on t.
func (r Run) Start(t *transfer.Transfer) {
	for i := range r {
		t.Spawn(func(ctx context.Context) []fault.Failure { return r[i].send(ctx, t) })
	}
}

// send sends one inbox's messages in order. After one has failed, the rest fail unsent.
func (q *queued) send(ctx context.Context, t *transfer.Transfer) (failures []fault.Failure) {
	defer q.place.leave()
	var err error
	select {
	case <-q.place.first:
	case <-ctx.Done():
		if err = context.Cause(ctx); !q.place.isFirst() {
			err = fmt.Errorf("%w: an earlier message to this inbox is still waiting, for room or for the rest of its action", err)
		}
	}
	for _, m := range q.messages {
		if err == nil {
			var route wire.Routes
			if route, err = q.client.send(ctx, &q.inbox, m.data); err == nil {
				t.Count(route, 1, uint64(len(m.data)))
				continue
			}
		}
		failures = append(failures, t.Failure(m.index, "notify", q.client.peer.Owner, err))
	}
	return failures
}
