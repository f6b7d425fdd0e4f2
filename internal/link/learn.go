package link

import (
	"slices"

	"monarch_rdma/internal/wire"
)

// Learn takes in the addresses of another handle from the same owner, whose host's may
// have changed. Handles do not say which is newer, so these add to those known.
func (p *Peer) Learn(owner *wire.Owner) {
	if owner != p.Owner && owner != p.lastLearned.Load() {
		p.learn(owner)
	}
}

func (p *Peer) learn(owner *wire.Owner) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lastLearned.Store(owner)
	var news bool
	add := func(to *[]string, address string) {
		if !slices.Contains(*to, address) {
			// A copy, since a dial may be reading the old list.
			*to, news = slices.Concat([]string{address}, (*to)[:min(len(*to), maxLearned-1)]), true
		}
	}
	if owner.Local != p.Owner.Local {
		add(&p.laterLocals, owner.Local)
	}
	for _, address := range owner.Addresses {
		if !slices.Contains(p.Owner.Addresses, address) {
			add(&p.laterAddresses, address)
		}
	}
	if news && p.known != owner.Local && !slices.Contains(owner.Addresses, p.known) {
		p.moved = true
	}
}

// maxLearned is how many addresses are kept besides those of the first handle.
const maxLearned = 2 * wire.MaxAddresses
