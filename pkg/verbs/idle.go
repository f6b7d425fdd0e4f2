package verbs

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"monarch_rdma/pkg/verbs/internal/ibv"
)

// A device with no more than fewQueuePairs, such as an EFA with 256 for the whole host, cannot
// keep one for every peer. There a conn ends after idleTimeout, and frees them on both sides.
const (
	fewQueuePairs = 4096
	idleTimeout   = 10 * time.Second
)

// endWhenIdle sets a timer, which fires once more after the last job and then no longer.
func (c *conn) endWhenIdle() {
	timeout := c.options.IdleTimeout
	if timeout == 0 && slices.ContainsFunc(c.rails, func(r *rail) bool { return r.nic.device.MaxQueuePairs() <= fewQueuePairs }) {
		timeout = idleTimeout
	}
	c.mu.Lock()
	defer c.unlock()
	if timeout <= 0 || c.broken.Load() {
		return
	}
	// However short the timeout, the job that it was dialled for has time to start.
	c.idling = time.AfterFunc(max(timeout, time.Second), func() {
		c.mu.Lock()
		defer c.unlock()
		switch left := timeout - time.Since(c.lastUsed); {
		case c.broken.Load():
		case len(c.keys) > 0:
			c.idling.Reset(timeout)
		case left > 0:
			c.idling.Reset(left)
		default:
			c.fail()
		}
	})
}

// newQueuePair calls create, and ends idle conns for as long as the device has none to give.
func (n *nic) newQueuePair(create func() (*ibv.QueuePair, error)) (*ibv.QueuePair, error) {
	for {
		qp, err := create()
		if !errors.Is(err, unix.ENOMEM) || !n.endIdlest() {
			return qp, err
		}
	}
}

// endIdlest ends the conn on this device that has been idle longest, and reports whether there was one.
func (n *nic) endIdlest() bool {
	var idlest *conn
	var since time.Time
	for _, u := range n.host.users.list() {
		c, ok := u.(*conn)
		if !ok || !slices.ContainsFunc(c.rails, func(r *rail) bool { return r.nic.device == n.device }) {
			continue
		}
		c.mu.Lock()
		if !c.broken.Load() && len(c.keys) == 0 && !c.lastUsed.IsZero() && (idlest == nil || c.lastUsed.Before(since)) {
			idlest, since = c, c.lastUsed
		}
		c.mu.Unlock()
	}
	if idlest != nil {
		idlest.Close() // a job that has started meanwhile resumes over the next
	}
	return idlest != nil
}
