package simulator

import "time"

// timer is an event that can be moved or stopped.
type timer struct {
	fire func()
	slot int // 1 + its index in the heap, or 0 if it is not set
}

type entry struct {
	at    time.Duration
	order uint64 // events at one time fire in the order that they were set
	timer *timer
}

func (e *entry) before(other *entry) bool {
	return e.at < other.at || e.at == other.at && e.order < other.order
}

// clock is simulated time, and the events to come. It has a heap of its own because
// container/heap took half of a large run's time.
type clock struct {
	now   time.Duration
	order uint64
	heap  []entry
}

func (c *clock) set(t *timer, at time.Duration) {
	if t.slot == 0 {
		c.heap = append(c.heap, entry{})
		t.slot = len(c.heap)
	}
	c.order++
	c.sift(t.slot-1, entry{max(at, c.now), c.order, t})
}

func (c *clock) stop(t *timer) {
	if t.slot == 0 {
		return
	}
	i, n := t.slot-1, len(c.heap)-1
	last := c.heap[n]
	c.heap, t.slot = c.heap[:n], 0
	if i < n {
		c.sift(i, last)
	}
}

// sift puts e in the heap, which has a hole at i.
func (c *clock) sift(i int, e entry) {
	const children = 4
	h := c.heap
	fill := func(from int) {
		h[i] = h[from]
		h[i].timer.slot, i = i+1, from
	}
	for i > 0 && e.before(&h[(i-1)/children]) {
		fill((i - 1) / children)
	}
	for first := children*i + 1; first < len(h); first = children*i + 1 {
		least := first
		for j := first + 1; j < min(first+children, len(h)); j++ {
			if h[j].before(&h[least]) {
				least = j
			}
		}
		if !h[least].before(&e) {
			break
		}
		fill(least)
	}
	h[i], e.timer.slot = e, i+1
}

func (c *clock) at(at time.Duration, fire func()) { c.set(&timer{fire: fire}, at) }

// step fires the next event, unless there is none before the deadline.
func (c *clock) step(deadline time.Duration) bool {
	if len(c.heap) == 0 || c.heap[0].at > deadline {
		return false
	}
	next := c.heap[0]
	c.now = next.at
	c.stop(next.timer)
	next.timer.fire()
	return true
}

func duration(seconds float64) time.Duration { return time.Duration(seconds * 1e9) }

func seconds(d time.Duration) float64 { return float64(d) * 1e-9 }
