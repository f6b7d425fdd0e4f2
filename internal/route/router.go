// Package route chooses the transport for some operations, connects it, and logs the choice.
// It remembers which routes have refused an owner, and for how long to believe them.
package route

import (
	"log/slog"
	"slices"
	"sync/atomic"

	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs"
)

// ranking is the routes, best first. A route's rank is its index here.
var ranking = [...]wire.Routes{wire.IPC, wire.Mapped, wire.Memory, wire.Verbs, wire.Relay, wire.TCP, wire.Staged}

func rankOf(route wire.Routes) int { return slices.Index(ranking[:], route) }

// Router is what the tables of one manager share. Its functions are asked each time, since
// settings can change.
type Router struct {
	// Allowed returns the routes that this process has, and that its settings allow.
	Allowed func() wire.Routes
	// Dialer returns the dialer of a route between two places. It is not asked for [wire.Staged].
	Dialer func(wire.Routes, transport.GPUs) transport.Dialer
	Closed func() bool
	Log    func(level slog.Level, message string, attrs ...slog.Attr)
	// HugePages reports whether destinations may be given those.
	HugePages func() bool

	Verbs         *verbs.Host
	VerbsOptions  func() *verbs.Options // the same pointer until they change
	VerbsDisabled func() bool

	stagingLogged [wire.Write + 1]atomic.Bool // by kind
}

// NoteStaging logs the first read, and the first write, of a GPU's memory that is staged.
func (r *Router) NoteStaging(kind wire.Kind, why func() string) {
	if logged := &r.stagingLogged[kind]; !logged.Load() && !logged.Swap(true) {
		r.Log(slog.LevelInfo, "a "+kind.String()+" of GPU memory is staged through the host, which is slower ("+why()+")",
			slog.String("staged", kind.String()))
	}
}

// Choice is the routes that some operations may take.
type Choice struct {
	Offers  wire.Routes // by the buffers' owner
	Allowed wire.Routes // by this process, when they were submitted
	// failed has, by rank, why a route could not carry these operations. It is nil until one could not.
	failed *[len(ranking)]error
}

// Without returns the choice that is left after a route could not carry the operations.
func (c Choice) Without(route wire.Routes, why error) Choice {
	var failed [len(ranking)]error
	if c.failed != nil {
		failed = *c.failed
	}
	failed[rankOf(route)] = why
	c.failed = &failed
	return c
}

func (c Choice) failure(rank int) error {
	if c.failed == nil {
		return nil
	}
	return c.failed[rank]
}
