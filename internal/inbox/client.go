package inbox

import (
	"cmp"
	"container/list"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/once"
	"monarch_rdma/internal/wire"
)

// Client sends one holder's messages to one owner.
type Client struct {
	peer    *link.Peer
	paths   func() link.Paths
	own     func() *Server
	serials *once.Serials

	turn   chan struct{} // held for an exchange on the stream
	stream atomic.Pointer[link.Stream]

	mu     sync.Mutex
	queues map[wire.BufferID]*list.List // of *place, in the order of sending. None is empty
}

// NewClient connects nothing yet. paths says how messages may travel. own returns the owner's
// server if that is in this process, and otherwise nil.
func NewClient(peer *link.Peer, serials *once.Serials, paths func() link.Paths, own func() *Server) *Client {
	return &Client{peer: peer, paths: paths, own: own, serials: serials, turn: make(chan struct{}, 1)}
}

// Close ends the stream.
func (c *Client) Close() {
	if s := c.stream.Swap(nil); s != nil {
		s.Close()
	}
}

// send returns once a message is in its inbox, for which it waits for room.
func (c *Client) send(ctx context.Context, inbox *wire.Range, message []byte) (wire.Routes, error) {
	n := wire.Notice{Method: wire.NotifyMethod, Serial: c.serials.Take(), Target: *inbox, Data: message}
	defer c.serials.Return(n.Serial)
	for ; ctx.Err() == nil; n.Waited = true {
		route, status, err := c.offer(ctx, &n)
		if err != nil || status != wire.Full {
			return route, cmp.Or(err, status.Err())
		}
		if err := c.awaitRoom(ctx, inbox); fault.KindOf(err) == fault.Timeout {
			return 0, fmt.Errorf("%w: the inbox is full, with %d messages that its owner has not received", err, Capacity)
		} else if err != nil {
			return 0, err
		}
	}
	return 0, context.Cause(ctx)
}

// offer returns the owner's answer, and sends the message again whenever its stream is cut.
func (c *Client) offer(ctx context.Context, n *wire.Notice) (wire.Routes, wire.Status, error) {
	if server := c.own(); server != nil {
		if err := c.peer.Fence(ctx); err != nil {
			return 0, 0, err
		}
		return wire.Memory, server.Deliver(n), nil
	}
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return 0, 0, context.Cause(ctx)
	}
	var firstSent time.Time
	for backoff := new(link.Backoff); ; {
		s, err := c.connect(ctx, backoff)
		switch {
		case err != nil:
			return 0, 0, err
		case firstSent.IsZero():
			firstSent = time.Now()
		case !once.MayRepeat(firstSent):
			return 0, 0, fault.Errorf(fault.Unreachable, "lost touch with %s, which may or may not have the message", c.peer.Owner)
		}
		reply, err := s.Exchange(ctx, n.Message())
		switch {
		case err == nil && s.Unix:
			return wire.Memory, wire.Status(reply.Code), nil
		case err == nil:
			return wire.TCP, wire.Status(reply.Code), nil
		}
		c.peer.EndEpoch(s.Epoch) // the message may yet arrive, but must not after anything later
		if c.Close(); !errors.Is(err, link.ErrHungUp) {
			return 0, 0, err
		}
	}
}

// connect returns a stream of the current epoch. The caller has the turn.
func (c *Client) connect(ctx context.Context, backoff *link.Backoff) (*link.Stream, error) {
	if err := backoff.Wait(ctx); err != nil {
		return nil, err
	}
	paths := c.paths()
	if s := c.stream.Load(); s != nil && !s.Down() && s.Epoch == c.peer.Epoch() && (!s.Unix || paths&link.UnixPath != 0) {
		return s, nil
	}
	c.Close()
	s, err := c.peer.Dial(ctx, wire.InboxService, paths)
	if err == nil {
		s.CloseOnHangup()
		c.stream.Store(s)
	}
	return s, err
}

func (c *Client) awaitRoom(ctx context.Context, inbox *wire.Range) error {
	server := c.own()
	if server == nil {
		_, err := c.peer.Call(ctx, wire.RoomMethod, inbox.Append(nil))
		return err
	}
	woken := make(chan wire.Status, 1)
	if cancel := server.AnswerRoom(inbox.Append(nil), func(status wire.Status, _ []byte) { woken <- status }); cancel != nil {
		defer cancel()
	}
	select {
	case status := <-woken:
		return status.Err()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
