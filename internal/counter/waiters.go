package counter

import "monarch_rdma/internal/wire"

// waiter is one wait for a counter to reach a value.
type waiter struct {
	atLeast int64
	wake    func(value int64, status wire.Status)
	index   int // in its waiters, or -1 once it has left them
}

// waiters is one counter's, as a [container/heap] with the lowest value on top.
type waiters []*waiter

func (h waiters) Len() int           { return len(h) }
func (h waiters) Less(i, j int) bool { return h[i].atLeast < h[j].atLeast }

func (h waiters) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *waiters) Push(x any) {
	w := x.(*waiter)
	w.index = len(*h)
	*h = append(*h, w)
}

func (h *waiters) Pop() any {
	last := len(*h) - 1
	w := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	w.index = -1
	return w
}
