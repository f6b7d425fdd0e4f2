package link

import (
	"context"
	"errors"
	"sync"

	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/sock"
	"monarch_rdma/internal/wire"
)

// A Method answers one request. It may block until ctx ends, which it does when
// the holder hangs up. It gives up the body that it returns.
type Method func(ctx context.Context, body []byte) (wire.Status, []byte)

// Answer serves requests, in any order, until the stream and all of them have
// ended. With maxOpen of them unanswered it reads no more.
func Answer(s *Stream, methods map[wire.Method]Method, maxOpen, maxBody int) {
	var answering sync.WaitGroup
	defer answering.Wait()
	defer s.Shutdown()
	ctx, hangUp := context.WithCancel(context.Background())
	defer hangUp()
	open := make(chan struct{}, maxOpen)
	var writing sync.Mutex
	for {
		request, err := wire.ReadMessage(s)
		if err != nil || len(request.Body) > maxBody {
			return
		}
		open <- struct{}{}
		answering.Add(1)
		panics.Go(func() {
			defer answering.Done()
			defer func() { <-open }()
			status, body := wire.BadRequest, []byte(nil)
			if method := methods[wire.Method(request.Code)]; method != nil {
				status, body = method(ctx, request.Body)
			}
			reply := wire.Message{Code: uint8(status), ID: request.ID, Body: body}
			defer wire.FreeBody(body)
			var parts sock.Vector
			parts.Add(reply.AppendHead(nil))
			parts.Add(body)
			writing.Lock()
			defer writing.Unlock()
			if ctx.Err() == nil {
				_ = s.Send(&parts) // a failure ends the reading too
			}
		})
	}
}

// ErrHungUp is the error of a request whose stream ended before its reply.
var ErrHungUp = errors.New("the owner hung up")

// Caller is the holder's end of a stream that [Answer] serves.
type Caller struct {
	stream *Stream
	outbox chan []byte
	ended  chan struct{}
	// cancels is set if the owner is to be told of each request that is given up.
	cancels bool

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]chan wire.Message
}

// NewCaller takes over a stream, and closes it when it ends.
func NewCaller(s *Stream) *Caller { return newCaller(s, wire.MaxBody) }

func newCaller(s *Stream, maxReply int) *Caller {
	c := &Caller{stream: s, outbox: make(chan []byte), ended: make(chan struct{}), waiting: map[uint64]chan wire.Message{}}
	panics.Go(c.send)
	panics.Go(func() {
		defer close(c.ended)
		defer s.Abort() // leaves no port waiting, however many streams come and go
		c.receive(maxReply)
	})
	return c
}

// Ended is closed when the stream has ended.
func (c *Caller) Ended() <-chan struct{} { return c.ended }

// Close ends the stream.
func (c *Caller) Close() { c.stream.Shutdown() }

// Call returns the body of the reply, and its status as an error.
func (c *Caller) Call(ctx context.Context, method wire.Method, body []byte) ([]byte, error) {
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
			if len(replied) == 0 {
				return nil, ErrHungUp
			}
		case <-ctx.Done():
			if c.cancels && outbox == nil {
				panics.Go(func() { c.cancel(request.ID) })
			}
			return nil, context.Cause(ctx)
		}
	}
}

func (c *Caller) cancel(id uint64) {
	select {
	case c.outbox <- (&wire.Message{Code: uint8(wire.CancelMethod), ID: id}).Append(nil):
	case <-c.ended:
	}
}

func (c *Caller) take(id uint64) chan wire.Message {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer delete(c.waiting, id)
	return c.waiting[id]
}

func (c *Caller) send() {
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

func (c *Caller) receive(maxReply int) {
	for {
		reply, err := wire.ReadLongMessage(c.stream, maxReply)
		if err != nil {
			return
		}
		if replied := c.take(reply.ID); replied != nil {
			replied <- reply
		}
	}
}
