package link

import (
	"context"
	"errors"
	"sync"
	"time"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/guard"
	"monarch_rdma/internal/wire"
)

// A Method answers one control request. It may block until ctx ends, which it
// does when the holder hangs up.
type Method func(ctx context.Context, body []byte) (wire.Status, []byte)

// What one control stream may keep an owner busy with. Past maxOpenRequests it
// is not read until some have been answered.
const (
	maxOpenRequests = 4096
	maxRequestBody  = 1024
)

// Control is the service that answers [Peer.Call], in any order.
func Control(methods map[wire.Method]Method) Service {
	return Service{Serve: func(s *Stream) {
		ctx, hangUp := context.WithCancel(context.Background())
		defer hangUp()
		open := make(chan struct{}, maxOpenRequests)
		var writing sync.Mutex
		for {
			request, err := wire.ReadMessage(s)
			if err != nil || len(request.Body) > maxRequestBody {
				return
			}
			open <- struct{}{}
			guard.Go(func() {
				defer func() { <-open }()
				status, body := wire.BadRequest, []byte(nil)
				if method := methods[wire.Method(request.Code)]; method != nil {
					status, body = method(ctx, request.Body)
				}
				reply := wire.Message{Code: uint8(status), ID: request.ID, Body: body}
				writing.Lock()
				defer writing.Unlock()
				if ctx.Err() == nil {
					_, _ = s.Write(reply.Append(nil)) // a failure ends the reading too
				}
			})
		}
	}}
}

var errHungUp = errors.New("the control stream ended")

// Call sends a control request and returns the body of its reply. A request
// whose stream is cut is sent again, so it has to be safe to repeat.
func (p *Peer) Call(ctx context.Context, method wire.Method, body []byte) ([]byte, error) {
	for pause := time.Duration(0); ; pause = min(2*pause+time.Millisecond, 250*time.Millisecond) {
		if err := Pause(ctx, pause); err != nil {
			return nil, err
		}
		if err := p.Fence(ctx); err != nil {
			return nil, err
		}
		c := p.caller()
		if c == nil {
			if err := p.calling.Do(ctx, p.dialControl); err != nil {
				return nil, err
			}
			if c = p.caller(); c == nil {
				continue
			}
		}
		if reply, err := c.call(ctx, method, body); !errors.Is(err, errHungUp) {
			return reply, err
		}
	}
}

func (p *Peer) caller() *caller {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.control
}

func (p *Peer) dialControl(ctx context.Context) error {
	s, err := p.Dial(ctx, wire.ControlService, AnyPath)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closed:
		s.Close()
		return fault.ErrClosed
	case p.control != nil:
		s.Close()
		return nil
	}
	c := &caller{stream: s, outbox: make(chan []byte), ended: make(chan struct{}), waiting: map[uint64]chan wire.Message{}}
	p.control = c
	guard.Go(c.send)
	guard.Go(func() {
		defer close(c.ended)
		defer s.Close()
		c.receive()
		p.mu.Lock()
		defer p.mu.Unlock()
		p.control = nil
	})
	return nil
}

// caller is the holder's end of a control stream.
type caller struct {
	stream *Stream
	outbox chan []byte
	ended  chan struct{}

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]chan wire.Message
}

func (c *caller) call(ctx context.Context, method wire.Method, body []byte) ([]byte, error) {
	replied := make(chan wire.Message, 1)
	c.mu.Lock()
	c.lastID++
	request := wire.Message{Code: uint8(method), ID: c.lastID, Body: body}
	c.waiting[request.ID] = replied
	c.mu.Unlock()
	defer c.take(request.ID)

	for outbox, encoded := c.outbox, request.Append(nil); ; {
		select {
		case outbox <- encoded:
			outbox = nil
		case reply := <-replied:
			return reply.Body, wire.Status(reply.Code).Err()
		case <-c.ended:
			return nil, errHungUp
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (c *caller) take(id uint64) chan wire.Message {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer delete(c.waiting, id)
	return c.waiting[id]
}

func (c *caller) send() {
	for {
		select {
		case encoded := <-c.outbox:
			if _, err := c.stream.Write(encoded); err != nil {
				c.stream.Shutdown()
			}
		case <-c.ended:
			return
		}
	}
}

func (c *caller) receive() {
	for {
		reply, err := wire.ReadMessage(c.stream)
		if err != nil {
			return
		}
		if replied := c.take(reply.ID); replied != nil {
			replied <- reply
		}
	}
}
