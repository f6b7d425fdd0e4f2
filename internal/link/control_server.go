package link

import (
	"maps"
	"slices"
	"sync"

	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/wire"
)

const (
	// MaxOpen is how many requests of one method a holder may have waiting at an owner.
	MaxOpen        = 1 << 17
	maxControlBody = 1024
	// With maxUnsent bytes of replies that the holder has not taken, its requests wait.
	maxUnsent = 64 << 10
)

// A Handler starts to answer a control request, without waiting. It calls reply once,
// now or later, unless cancel comes first and reports true. reply never blocks. cancel
// may be nil if reply has been called.
type Handler func(body []byte, reply func(wire.Status, []byte)) (cancel func() bool)

// Control is the service that answers [Peer.Call]. A request that waits costs no
// goroutine, and never keeps a later one from being read.
func Control(handlers map[wire.Method]Handler) Service {
	return Service{Eviction: Redialled, Serve: func(s *Stream) {
		c := &controlSession{stream: s, handlers: handlers, open: map[uint64]*openRequest{}}
		c.sent.L = &c.mu
		defer c.end()
		for {
			request, err := wire.ReadMessage(s)
			if err != nil || len(request.Body) > maxControlBody {
				return
			}
			if wire.Method(request.Code) == wire.CancelMethod {
				c.cancel(request.ID)
			} else if !c.start(request) {
				return
			}
		}
	}}
}

// controlSession is the owner's end of a control stream.
type controlSession struct {
	stream   *Stream
	handlers map[wire.Method]Handler

	mu      sync.Mutex
	open    map[uint64]*openRequest // by id
	counts  [256]int32              // of open, by method
	unsent  []byte
	sending bool
	sent    sync.Cond
}

type openRequest struct {
	method uint8
	cancel func() bool // used only by the goroutine that reads
}

// start reports false for a request whose id is in use.
func (c *controlSession) start(request wire.Message) bool {
	r, id := &openRequest{method: request.Code}, request.ID
	c.mu.Lock()
	for len(c.unsent) > maxUnsent {
		c.sent.Wait()
	}
	if c.open[id] != nil {
		c.mu.Unlock()
		return false
	}
	c.open[id] = r
	c.counts[r.method]++
	tooMany := c.counts[r.method] > MaxOpen
	c.stream.Busy()
	c.stream.served.Store(true) // a cut loses nothing, since the holder asks again
	c.mu.Unlock()

	reply := func(status wire.Status, body []byte) { c.reply(wire.Message{Code: uint8(status), ID: id, Body: body}) }
	handler := c.handlers[wire.Method(r.method)]
	if handler == nil {
		reply(wire.BadRequest, nil)
		return true
	}
	// Past the limit, whatever can be answered at once still is.
	r.cancel = handler(request.Body, reply)
	if tooMany && r.cancel != nil && r.cancel() {
		reply(wire.TooMany, nil)
	}
	return true
}

func (c *controlSession) cancel(id uint64) {
	c.mu.Lock()
	r := c.open[id]
	c.mu.Unlock()
	if r != nil && r.cancel != nil && r.cancel() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.forget(id)
	}
}

// forget is called with mu held.
func (c *controlSession) forget(id uint64) {
	c.counts[c.open[id].method]--
	delete(c.open, id)
	if len(c.open) == 0 {
		c.stream.Idle()
	}
}

func (c *controlSession) reply(reply wire.Message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.forget(reply.ID)
	c.unsent = reply.Append(c.unsent)
	if !c.sending {
		c.sending = true
		panics.Go(c.send)
	}
}

func (c *controlSession) send() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.unsent) > 0 {
		replies := c.unsent
		c.unsent = nil
		c.sent.Broadcast()
		c.mu.Unlock()
		_, _ = c.stream.Write(replies) // a failure ends the reading too
		c.mu.Lock()
	}
	c.sending = false
}

func (c *controlSession) end() {
	c.mu.Lock()
	ids := slices.Collect(maps.Keys(c.open))
	c.mu.Unlock()
	for _, id := range ids {
		c.cancel(id)
	}
}
