package rdma

import (
	"context"
	"slices"
	"sync"

	"monarch_rdma/internal/session"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/wire"
)

// holder is a manager as a [session.Holder].
type holder struct {
	manager *Manager
	peer    func(*wire.Owner) *peer
	avoided wire.Routes
}

func (h holder) Client(owner *wire.Owner) *session.Client { return h.peer(owner).models }

func (h holder) NewBatch() session.Batch {
	action := h.manager.NewAction()
	action.peer = h.peer
	return batch{action, h.avoided}
}

// uncuttable is the routes on which a holder that was frozen goes on writing when it
// resumes, whatever its owner has done meanwhile.
const uncuttable = wire.Memory | wire.Mapped | wire.IPC

func (h holder) Disposable() (session.Holder, func()) {
	var mu sync.Mutex
	peers := map[wire.Instance]*peer{}
	peerOf := func(owner *wire.Owner) *peer {
		mu.Lock()
		defer mu.Unlock()
		if peers[owner.Instance] == nil {
			h.manager.peer(owner) // which commits the manager to encrypting or not
			p := newPeer(h.manager, owner)
			p.quiet, peers[owner.Instance] = true, p
		}
		return peers[owner.Instance]
	}
	return holder{h.manager, peerOf, uncuttable}, func() {
		mu.Lock()
		defer mu.Unlock()
		for _, p := range peers {
			p.close()
		}
	}
}

// batch is an action as a [session.Batch].
type batch struct {
	*Action
	avoided wire.Routes
}

func (b batch) Add(kind wire.Kind, copies []shard.Copy, local session.Memory) error {
	if b.avoided != 0 {
		copies = slices.Clone(copies)
		for i := range copies {
			narrowed := *copies[i].Buffer
			narrowed.Offers &^= b.avoided
			copies[i].Buffer = &narrowed
		}
	}
	return b.addCopies(kind, copies, local.Bytes, []Option{{local.Backing}})
}

func (b batch) Run(ctx context.Context) error { return b.runInner(ctx) }

func (b batch) Routes() wire.Routes { return wire.Routes(b.lastRoutes.Load()) }
