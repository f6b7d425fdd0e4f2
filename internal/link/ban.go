package link

import (
	"math"

	"monarch_rdma/internal/wire"
)

// maxBans is how many banned holders a listener remembers. The oldest is forgotten.
const maxBans = 1 << 16

// bans is the holders that may open no stream that carries writes. Listener.mu guards it.
type bans struct {
	all   map[wire.HolderID]bool
	order []wire.HolderID
}

// ban returns when the holder can never write again.
func (l *Listener) ban(holder wire.HolderID) {
	l.mu.Lock()
	b := &l.bans
	if b.all == nil {
		b.all = map[wire.HolderID]bool{}
	}
	b.all[holder], b.order = true, append(b.order, holder)
	if len(b.order) > maxBans {
		delete(b.all, b.order[0])
		b.order = b.order[1:]
	}
	l.mu.Unlock()
	l.fence(holder, math.MaxUint64)
}

// banned has to be asked after a stream is registered, so that a ban either ends the stream or is seen.
func (l *Listener) banned(holder wire.HolderID) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.bans.all[holder]
}
