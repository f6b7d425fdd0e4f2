package link

import (
	"context"
	"sync"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/flight"
	"monarch_rdma/internal/wire"
)

// Client keeps one stream to a service of a peer, which all its requests share.
type Client struct {
	peer     *Peer
	service  wire.Service
	maxReply int
	dialing  flight.Flight

	mu     sync.Mutex
	caller *Caller
	closed bool
}

// NewClient connects nothing yet. maxReply is the longest body that the service sends.
func NewClient(peer *Peer, service wire.Service, maxReply int) *Client {
	return &Client{peer: peer, service: service, maxReply: maxReply}
}

// Close ends the stream, for good.
func (c *Client) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	if c.caller != nil {
		c.caller.Close()
	}
}

func (c *Client) current() *Caller {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.caller != nil {
		select {
		case <-c.caller.Ended():
			c.caller = nil
		default:
		}
	}
	return c.caller
}

// Connect returns the stream, which it dials if there is none.
func (c *Client) Connect(ctx context.Context) (*Caller, error) {
	if caller := c.current(); caller != nil {
		return caller, nil
	}
	err := c.dialing.Do(ctx, func(ctx context.Context) error {
		stream, err := c.peer.Dial(ctx, c.service, AnyPath)
		if err != nil {
			return err
		}
		current := c.current()
		c.mu.Lock()
		defer c.mu.Unlock()
		switch {
		case c.closed:
			stream.Close()
			return fault.ErrClosed
		case current != nil || c.caller != nil: // an abandoned dial got there first
			stream.Close()
		default:
			c.caller = newCaller(stream, c.maxReply)
		}
		return nil
	})
	caller := c.current()
	if err == nil && caller == nil {
		err = ErrHungUp
	}
	return caller, err
}
