package inbox

import (
	"container/list"

	"monarch_rdma/internal/wire"
)

// place is one run's turn among those that send to an inbox from this holder.
type place struct {
	client  *Client
	inbox   wire.BufferID
	first   chan struct{} // closed once all before it have left
	element *list.Element // nil once it has left. Guarded by client.mu
}

// enqueue takes the last place.
func (c *Client) enqueue(inbox wire.BufferID) *place {
	p := &place{client: c, inbox: inbox, first: make(chan struct{})}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.queues == nil {
		c.queues = map[wire.BufferID]*list.List{}
	}
	if c.queues[inbox] == nil {
		c.queues[inbox] = list.New()
		close(p.first)
	}
	p.element = c.queues[inbox].PushBack(p)
	return p
}

func (p *place) isFirst() bool {
	select {
	case <-p.first:
		return true
	default:
		return false
	}
}

// leave may be called again.
func (p *place) leave() {
	c := p.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if p.element == nil {
		return
	}
	queue := c.queues[p.inbox]
	queue.Remove(p.element)
	p.element = nil
	if queue.Len() == 0 {
		delete(c.queues, p.inbox)
	} else if p.isFirst() {
		close(queue.Front().Value.(*place).first)
	}
}
