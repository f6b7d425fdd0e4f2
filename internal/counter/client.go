package counter

import (
	"context"
	"crypto/rand"
	"errors"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/wire"
)

// Client sends one holder's atomics to one owner.
type Client struct {
	peer   *link.Peer
	holder wire.HolderID
	stream atomic.Pointer[link.Stream]

	turn   chan struct{} // held for a request; guards lastID
	lastID uint64
}

// NewClient connects nothing yet.
func NewClient(peer *link.Peer) *Client {
	c := &Client{peer: peer, turn: make(chan struct{}, 1)}
	_, _ = rand.Read(c.holder[:]) // never fails
	return c
}

// Close ends the stream.
func (c *Client) Close() {
	if s := c.stream.Swap(nil); s != nil {
		s.Close()
	}
}

// Apply applies up to wire.MaxAtomics, each at most once, and calls done for each.
func (c *Client) Apply(ctx context.Context, ops []wire.Atomic, done func(i int, old int64, err error)) {
	const replySize = 1 + WordSize
	reply, err := c.request(ctx, (&wire.Atomics{Holder: c.holder, All: ops}).Append(nil))
	if err == nil && len(reply) != len(ops)*replySize {
		err = fault.Errorf(fault.Failed, "%w: the owner's reply does not match the request", wire.ErrProtocol)
	}
	for i := range ops {
		if err != nil {
			done(i, 0, err)
			continue
		}
		old, _ := wire.ParseValue(reply[i*replySize+1:])
		done(i, old, wire.Status(reply[i*replySize]).Err())
	}
}

func (c *Client) request(ctx context.Context, body []byte) (_ []byte, err error) {
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	c.lastID++
	var firstSent time.Time
	var sentIn uint64
	defer func() {
		if err != nil && !firstSent.IsZero() { // it may yet be applied, and is then a stale write
			c.peer.Spoil(sentIn)
		}
	}()
	for backoff := new(link.Backoff); ; {
		if err := backoff.Wait(ctx); err != nil {
			return nil, err
		}
		s := c.stream.Load()
		if s == nil || s.Epoch != c.peer.Epoch() {
			c.Close()
			if s, err = c.peer.Dial(ctx, wire.CounterService, link.AnyPath); err != nil {
				return nil, err
			}
			s.CloseOnHangup()
			c.stream.Store(s)
		}
		if firstSent.IsZero() {
			firstSent = time.Now()
		} else if time.Since(firstSent) > memory/2 {
			return nil, fault.Errorf(fault.Unreachable, "lost touch with %s, which may or may not have applied it", c.peer.Owner)
		}
		sentIn = s.Epoch
		reply, err := s.Exchange(ctx, wire.Message{Code: uint8(wire.AtomicMethod), ID: c.lastID, Body: body})
		if err == nil {
			return reply.Body, wire.Status(reply.Code).Err()
		}
		if c.Close(); !errors.Is(err, link.ErrHungUp) {
			return nil, err
		}
	}
}

// maxWait bounds what an abandoned wait costs its owner.
const maxWait = time.Minute

// Wait returns a remote counter's value once it is at least atLeast. patience
// says when the owner need wait no longer, as ctx will have ended.
func Wait(ctx context.Context, peer *link.Peer, counter wire.Range, atLeast int64, patience time.Duration) (int64, error) {
	request := (&wire.Wait{Counter: counter, AtLeast: atLeast, Nanoseconds: int64(min(patience, maxWait))}).Append(nil)
	for {
		reply, err := peer.Call(ctx, wire.WaitMethod, request)
		if err != nil {
			return 0, err
		}
		if len(reply) > 0 {
			return wire.ParseValue(reply)
		}
	}
}
