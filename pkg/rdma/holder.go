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
	// privateLink is nil unless the holder is disposable.
	privateLink func(*wire.Owner) *ownerLink
}

func (h holder) Client(owner *wire.Owner) *session.Client {
	if h.privateLink != nil {
		return h.privateLink(owner).models
	}
	return h.manager.link(owner).models
}

func (h holder) NewBatch() session.Batch {
	action := h.manager.NewAction()
	action.privateLink = h.privateLink
	return batch{action}
}

// unfenceable is the routes on which a holder that was frozen goes on writing when it
// resumes, whatever its owner has done meanwhile.
const unfenceable = wire.Memory | wire.Mapped | wire.IPC

func (h holder) Disposable() (session.Holder, func()) {
	var mu sync.Mutex
	links := map[wire.Instance]*ownerLink{}
	privateLink := func(owner *wire.Owner) *ownerLink {
		mu.Lock()
		defer mu.Unlock()
		if links[owner.Instance] == nil {
			h.manager.link(owner) // which fixes the manager's choice of encryption
			links[owner.Instance] = h.manager.newLink(owner, true)
		}
		return links[owner.Instance]
	}
	return holder{h.manager, privateLink}, func() {
		mu.Lock()
		defer mu.Unlock()
		for _, l := range links {
			l.close()
		}
	}
}

// batch is an action as a [session.Batch].
type batch struct{ *Action }

func (b batch) Add(kind wire.Kind, copies []shard.Copy, local session.Memory) error {
	if b.privateLink != nil {
		copies = slices.Clone(copies)
		for i := range copies {
			narrowed := *copies[i].Buffer
			narrowed.Offers &^= unfenceable
			copies[i].Buffer = &narrowed
		}
	}
	return b.addCopies(kind, copies, local.Bytes, []Option{{local.Backing}})
}

func (b batch) Run(ctx context.Context) error { return b.runAsStep(ctx) }
