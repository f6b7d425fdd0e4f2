package atomics

import (
	"context"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/counter"
	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/route"
	"monarch_rdma/internal/transfer"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// Client is a holder's means of doing atomics on one owner.
type Client struct {
	routes   *route.Table
	requests *counter.Client
	own      func() *counter.Server

	// A reply is left for its transfer's waiter to read, but for a millisecond at most.
	uncollected atomic.Pointer[transfer.Transfer]
	backstop    *transport.Backstop
}

// NewClient connects nothing yet. paths says how requests may travel. own returns the owner's
// server if that is in this process, and otherwise nil.
func NewClient(routes *route.Table, paths func() link.Paths, own func() *counter.Server) *Client {
	c := &Client{routes: routes, requests: counter.NewClient(routes.Peer, paths), own: own}
	c.backstop = transport.NewBackstop(c.collectInBackground)
	return c
}

// Close ends its stream.
func (c *Client) Close() { c.requests.Close() }

// collectInBackground gives a goroutine the reply that no waiter has come for, if there is one.
func (c *Client) collectInBackground() {
	if t := c.uncollected.Swap(nil); t != nil {
		t.CollectReply(0)
	}
}

// request is atomics that are on their way to the owner.
type request struct {
	run
	sent  *counter.Request
	ops   []Op
	route wire.Routes
}

// newRequest sends up to [wire.MaxAtomics] at once if it can, and never waits.
func (r run) newRequest(ops []Op) *request {
	over := wire.TCP
	if r.routes.Peer.SameSite() && r.allowed&wire.SameHost != 0 {
		over = wire.Memory
	}
	all := make([]wire.Atomic, len(ops))
	for i := range ops {
		all[i] = ops[i].Atomic
	}
	r.collectInBackground() // only one request can be open
	return &request{r, r.requests.Begin(all), ops, over}
}

// finish waits for the reply, and sends the request first or again if need be.
func (q *request) finish(ctx context.Context) {
	q.sent.Finish(ctx, func(i int, old int64, err error) { q.settle(&q.ops[i], q.route, old, err) })
}

// leaveForWaiter takes a hold for the request, and offers its reply to the transfer's waiter.
func (q *request) leaveForWaiter() {
	t := q.transfer
	t.Hold()
	if !q.sent.Sent() || !t.Offer(q) {
		q.Collect(0)
		return
	}
	if earlier := q.uncollected.Swap(t); earlier != nil && earlier != t {
		earlier.CollectReply(0)
	}
	q.backstop.Arm()
}

// Collect implements [transfer.Reply], and releases the request's hold.
func (q *request) Collect(limit time.Duration) {
	defer q.transfer.Release()
	if limit > 0 && q.sent.Collect(min(limit, transport.MaxHelp)) {
		q.finish(context.Background())
		return
	}
	q.transfer.Spawn(func(ctx context.Context) []fault.Failure {
		q.finish(ctx)
		return nil
	})
}
