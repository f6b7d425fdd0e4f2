package verbs

import (
	"sync"
	"time"

	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// history is what the dials to one destination have found.
type history struct {
	mu      sync.Mutex
	failed  map[pairID]time.Time
	passed  map[pairID]bool // a recheck, since they were last dialled
	options *Options        // that the next two hold for
	most    int             // the most rails that there have been
	pause   time.Duration   // grows with each dial in a row that lacks some
	rails   string          // as last logged
}

type destination struct {
	owner wire.Instance
	gpus  transport.GPUs
}

func (h *Host) historyOf(owner *wire.Owner, gpus transport.GPUs) *history {
	found, _ := h.histories.LoadOrStore(destination{owner.Instance, gpus}, new(history))
	return found.(*history)
}

// sort sets apart the pairs that have failed lately.
func (h *history) sort(pairs []pair) (fresh, suspects []pair) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, p := range pairs {
		if time.Since(h.failed[p.id()]) < Retry {
			suspects = append(suspects, p)
		} else {
			fresh = append(fresh, p)
		}
	}
	return fresh, suspects
}

func (h *history) dialled(p pair, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.passed, p.id())
	delete(h.failed, p.id())
	if err != nil {
		h.noteFailure(p)
	}
}

func (h *history) rechecked(p pair, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err != nil {
		h.noteFailure(p)
		return
	}
	if h.passed == nil {
		h.passed = map[pairID]bool{}
	}
	h.passed[p.id()] = true
	delete(h.failed, p.id())
}

func (h *history) noteFailure(p pair) {
	if h.failed == nil {
		h.failed = map[pairID]time.Time{}
	}
	h.failed[p.id()] = time.Now()
}

// passedRecheck reports whether a pair has been seen to work since it was last dialled.
func (h *history) passedRecheck(p pair) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.passed[p.id()]
}

// connected notes a dial's count of rails, and returns how long to wait before a recheck.
// whole says that no pair is known to be missing.
func (h *history) connected(o *Options, rails int, whole bool) time.Duration {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.options != o {
		h.options, h.most, h.pause = o, 0, 0
	}
	if h.most = max(h.most, rails); whole && rails == h.most {
		h.pause = 0
		return longestPause
	}
	h.pause = longer(h.pause)
	return h.pause
}

// changed reports whether the rails differ from those last given.
func (h *history) changed(rails string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	differ := h.rails != rails
	h.rails = rails
	return differ
}
