package verbs

import (
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"monarch_rdma/pkg/verbs/internal/ibv"
)

// A user has queue pairs: it is a holder's conn, or an owner's session.
type user interface{ hear(ibv.Event) }

// users is those of one host, whose devices are watched from the first on.
type users struct {
	mu           sync.Mutex
	all          map[user]struct{}
	stopWatching func()
	closed       bool
}

func (h *Host) addUser(added user) {
	u := &h.users
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.all == nil {
		u.all = map[user]struct{}{}
	}
	u.all[added] = struct{}{}
	if u.stopWatching == nil && !u.closed {
		u.stopWatching, _ = ibv.Watch(h.devices, h.hear) // without a descriptor, the next user tries again
	}
}

func (u *users) remove(gone user) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.all, gone)
}

func (u *users) list() []user {
	u.mu.Lock()
	defer u.mu.Unlock()
	return slices.Collect(maps.Keys(u.all))
}

func (u *users) close() {
	u.mu.Lock()
	stop := u.stopWatching
	u.stopWatching, u.closed = nil, true
	u.mu.Unlock()
	if stop != nil {
		stop()
	}
}

// hear logs a device's event, and tells the users.
func (h *Host) hear(e ibv.Event) {
	level, source := slog.LevelInfo, e.Device.Name
	if e.Bad {
		level = slog.LevelWarn
	}
	if e.Port != 0 {
		source = fmt.Sprintf("port %d of %s", e.Port, source)
	}
	h.Log(level, "%s reports: %s", source, e.What)
	for _, u := range h.users.list() {
		u.hear(e)
	}
}

// hear breaks the conn if one of its ports has gone, long before its requests would time out.
func (c *conn) hear(e ibv.Event) {
	if slices.ContainsFunc(c.queues, func(q *queue) bool { return e.Breaks(q.qp) }) {
		c.Close()
	}
}
