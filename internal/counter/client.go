package counter

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/sock"
	"monarch_rdma/internal/wire"
)

// Client sends one holder's atomics to one owner.
type Client struct {
	peer   *link.Peer
	paths  func() link.Paths
	holder wire.HolderID
	stream atomic.Pointer[link.Stream]

	turn   chan struct{} // held for a request; guards lastID
	lastID uint64
}

// NewClient connects nothing yet.
func NewClient(peer *link.Peer, paths func() link.Paths) *Client {
	c := &Client{peer: peer, paths: paths, turn: make(chan struct{}, 1)}
	_, _ = rand.Read(c.holder[:]) // never fails
	return c
}

// Close ends the stream.
func (c *Client) Close() {
	if s := c.stream.Swap(nil); s != nil {
		s.Close()
	}
}

// Request is up to wire.MaxAtomics, each of which is applied at most once.
type Request struct {
	client  *Client
	count   int
	message wire.Message // has an id once it has the client's turn

	stream    *link.Stream // that it is being sent on
	rest      sock.Vector
	firstSent time.Time
	sentIn    uint64
	reply     []byte // if Collect has got it
}

const replySize = 1 + WordSize // for each atomic

// Begin sends the request at once, if that needs no waiting. It has to be finished.
func (c *Client) Begin(ops []wire.Atomic) *Request {
	r := &Request{client: c, count: len(ops)}
	r.message = wire.Message{Code: uint8(wire.AtomicMethod), Body: (&wire.Atomics{Holder: c.holder, All: ops}).Append(nil)}
	select {
	case c.turn <- struct{}{}:
		r.number()
		if s := c.current(); s != nil {
			r.assign(s)
			s.TrySend(&r.rest)
		}
	default:
	}
	return r
}

func (c *Client) current() *link.Stream {
	if s := c.stream.Load(); s != nil && s.Epoch == c.peer.Epoch() {
		return s
	}
	return nil
}

func (r *Request) number() {
	r.client.lastID++
	r.message.ID = r.client.lastID
}

func (r *Request) assign(s *link.Stream) {
	if r.stream, r.sentIn = s, s.Epoch; r.firstSent.IsZero() {
		r.firstSent = time.Now()
	}
	r.rest.Reset()
	r.rest.Add(r.message.Append(nil))
}

// Sent reports whether Begin could send all of the request.
func (r *Request) Sent() bool { return r.stream != nil && r.rest.Done() }

// Collect waits up to limit for the reply to a request that was Sent. After
// true, Finish does not wait.
func (r *Request) Collect(limit time.Duration) bool {
	size := wire.MessageHeadSize + r.count*replySize
	if r.stream.Expect(limit) < size {
		return false
	}
	reply, err := wire.ReadMessage(io.LimitReader(r.stream, int64(size)))
	if err != nil || reply.ID != r.message.ID || wire.Status(reply.Code) != wire.OK || len(reply.Body) == 0 {
		r.stream.Shutdown() // Finish asks again
		return false
	}
	r.reply = reply.Body
	return true
}

// Finish sees the request to its end, and calls done for each atomic.
func (r *Request) Finish(ctx context.Context, done func(i int, old int64, err error)) {
	reply, err := r.exchange(ctx)
	if err == nil && len(reply) != r.count*replySize {
		err = fault.Errorf(fault.Failed, "%w: the owner's reply does not match the request", wire.ErrProtocol)
	}
	for i := range r.count {
		if err != nil {
			done(i, 0, err)
			continue
		}
		old, _ := wire.ParseValue(reply[i*replySize+1:])
		done(i, old, wire.Status(reply[i*replySize]).Err())
	}
}

func (r *Request) exchange(ctx context.Context) (_ []byte, err error) {
	c := r.client
	if r.message.ID == 0 {
		select {
		case c.turn <- struct{}{}:
			r.number()
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	defer func() {
		if err != nil && !r.firstSent.IsZero() { // it may yet be applied, and is then a stale write
			c.peer.EndEpoch(r.sentIn)
		}
		<-c.turn
	}()
	if r.reply != nil {
		return r.reply, nil
	}
	for backoff := new(link.Backoff); ; r.stream = nil {
		if r.stream == nil {
			if err := r.connect(ctx, backoff); err != nil {
				return nil, err
			}
		}
		reply, err := r.stream.FinishExchange(ctx, r.message.ID, &r.rest)
		if err == nil {
			return reply.Body, wire.Status(reply.Code).Err()
		}
		if c.Close(); !errors.Is(err, link.ErrHungUp) {
			return nil, err
		}
	}
}

func (r *Request) connect(ctx context.Context, backoff *link.Backoff) (err error) {
	if err := backoff.Wait(ctx); err != nil {
		return err
	}
	c := r.client
	s := c.current()
	if s == nil {
		c.Close()
		if s, err = c.peer.Dial(ctx, wire.CounterService, c.paths()); err != nil {
			return err
		}
		s.CloseOnHangup()
		c.stream.Store(s)
	}
	if !r.firstSent.IsZero() && time.Since(r.firstSent) > replyRetention/2 {
		return fault.Errorf(fault.Unreachable, "lost touch with %s, which may or may not have applied it", c.peer.Owner)
	}
	r.assign(s)
	return nil
}
