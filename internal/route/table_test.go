package route

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs"
)

type conn struct {
	transport.Conn
	broken, closed bool
}

func (c *conn) Broken() bool { return c.broken }
func (c *conn) Close()       { c.closed = true }

// rig is a table whose dials succeed, but for the routes in refusals.
type rig struct {
	*Table
	t        *testing.T
	refusals map[wire.Routes]error
	options  *verbs.Options
	closed   bool

	dialled []wire.Routes
	conns   []*conn
	log     []string
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, refusals: map[wire.Routes]error{}, options: new(verbs.Options)}
	router := &Router{
		Dialer: func(route wire.Routes, _ transport.GPUs) transport.Dialer {
			return func(context.Context, *link.Peer) (transport.Conn, error) {
				r.dialled = append(r.dialled, route)
				if err := r.refusals[route]; err != nil {
					return nil, err
				}
				r.conns = append(r.conns, new(conn))
				return r.conns[len(r.conns)-1], nil
			}
		},
		Closed:        func() bool { return r.closed },
		Log:           func(level slog.Level, line string, _ ...slog.Attr) { r.log = append(r.log, level.String()+" "+line) },
		VerbsOptions:  func() *verbs.Options { return r.options },
		VerbsDisabled: func() bool { return true },
	}
	staging := func(gpus transport.GPUs) transport.Dialer { return router.Dialer(wire.Staged, gpus) }
	r.Table = router.NewTable(link.NewPeer(&wire.Owner{Host: "owner"}, false), Options{Staging: staging})
	return r
}

func both(routes wire.Routes) Choice { return Choice{Offers: routes, Allowed: routes} }

func unavailable(why string) error { return fault.Errorf(fault.Unavailable, "%s", why) }

func (r *rig) connect(c Choice) wire.Routes {
	route, _, err := r.Connect(r.t.Context(), c)
	require.NoError(r.t, err)
	return route
}

func TestBestRouteThatBothSidesHaveIsChosen(t *testing.T) {
	const all = wire.SameHost | wire.Verbs | wire.TCP
	for _, c := range []struct {
		gpus                  transport.GPUs
		offers, allowed, want wire.Routes
	}{
		{transport.GPUs{}, all, all, wire.Mapped},
		{transport.GPUs{}, all &^ wire.Mapped, all, wire.Memory},
		{transport.GPUs{}, all, wire.Verbs | wire.Relay | wire.TCP, wire.Verbs},
		{transport.GPUs{}, wire.Relay | wire.TCP, all, wire.Relay},
		{transport.GPUs{}, wire.Memory, wire.TCP, 0},
		{transport.GPUs{Local: 1, Remote: 2}, all, all, wire.IPC},
		{transport.GPUs{Local: 1}, all, all, wire.Verbs},
		{transport.GPUs{Remote: 1}, all, all &^ wire.Verbs, wire.Staged},
	} {
		r := newRig(t)
		route, conn := r.Between(c.gpus).Best(Choice{Offers: c.offers, Allowed: c.allowed})
		assert.Equal(t, c.want, route, "%+v", c)
		assert.Nil(t, conn)
		assert.Empty(t, r.dialled)
	}
}

func TestRouteIsDialledAndLoggedOnceUnlessItBreaks(t *testing.T) {
	r := newRig(t)
	r.connect(both(wire.Memory))
	r.connect(both(wire.Memory))
	require.Len(t, r.conns, 1)
	r.conns[0].broken = true
	r.connect(both(wire.Memory))
	require.Len(t, r.conns, 2)
	assert.True(t, r.conns[0].closed)
	require.Len(t, r.log, 1)
	assert.Contains(t, r.log[0], "INFO using memory to reach owner")
}

func TestRefusalIsRememberedAndOtherErrorsAreNot(t *testing.T) {
	r, c := newRig(t), both(wire.Memory|wire.TCP)
	r.refusals[wire.Memory] = fault.Unreachable
	_, _, err := r.Connect(t.Context(), c)
	require.ErrorIs(t, err, fault.Unreachable)

	r.refusals[wire.Memory] = unavailable("ptrace is forbidden")
	assert.Equal(t, wire.TCP, r.connect(c))
	r.routes[rankOf(wire.Memory)].refusal.when = time.Time{}
	assert.Equal(t, wire.TCP, r.connect(c))
	assert.Equal(t, []wire.Routes{wire.Memory, wire.Memory, wire.TCP}, r.dialled)
	assert.Contains(t, r.log[0], "memory: ptrace is forbidden")
}

func TestRefusalOfIbverbsOrForAShortageExpires(t *testing.T) {
	for route, why := range map[wire.Routes]error{
		wire.Verbs:  unavailable("the link is down"),
		wire.Memory: fmt.Errorf("%w %w", unavailable("the owner is full"), link.ErrForNow),
	} {
		for _, expire := range []func(*rig){
			func(r *rig) { r.routes[rankOf(route)].refusal.when = time.Now().Add(-verbs.Retry) },
			func(r *rig) { r.options = new(verbs.Options) },
		} {
			r, c := newRig(t), both(route|wire.TCP)
			r.refusals[route] = why
			require.Equal(t, wire.TCP, r.connect(c))
			clear(r.refusals)
			r.routes[rankOf(route)].refusal.lasts = verbs.Retry
			require.Equal(t, wire.TCP, r.connect(c))
			expire(r)
			assert.Equal(t, route, r.connect(c))
		}
	}
}

func TestDetourIsAWarningAndLeavesOtherOperationsAlone(t *testing.T) {
	r, c := newRig(t), both(wire.Verbs|wire.TCP)
	require.Equal(t, wire.Verbs, r.connect(c))
	assert.Equal(t, wire.TCP, r.connect(c.Without(wire.Verbs, errors.New("cannot register"))))
	assert.Regexp(t, "^WARN using tcp .*ibverbs: cannot register", r.log[1])
	assert.Equal(t, wire.Verbs, r.connect(c))
}

func TestWithNoRouteTheErrorGivesEachReason(t *testing.T) {
	r := newRig(t)
	r.refusals[wire.Verbs] = unavailable("the link is down")
	_, _, err := r.Connect(t.Context(), Choice{Offers: wire.Memory | wire.Verbs, Allowed: wire.Verbs | wire.TCP})
	assert.ErrorIs(t, err, fault.Unavailable)
	assert.ErrorContains(t, err, "memory: this process has it off (rdma_disable_memory_transport); "+
		"ibverbs: the link is down; tcp: the owner has it off (rdma_allow_tcp_fallback)")
}

func TestNoConnectionIsGivenWhileAFailedWriteMayLand(t *testing.T) {
	r := newRig(t)
	r.connect(both(wire.Memory))
	r.Peer.EndEpoch(r.Peer.Epoch())
	_, conn := r.Best(both(wire.Memory))
	assert.Nil(t, conn)
}

func TestClosingLeavesNoConnection(t *testing.T) {
	r := newRig(t)
	r.connect(both(wire.Memory))
	_, _, err := r.Between(transport.GPUs{Local: 1}).Connect(t.Context(), both(wire.TCP))
	require.NoError(t, err)
	r.closed = true
	r.Close()
	_, _, err = r.Connect(t.Context(), both(wire.TCP))
	assert.ErrorIs(t, err, fault.ErrClosed)
	assert.Equal(t, []*conn{{closed: true}, {closed: true}, {closed: true}}, r.conns)
}
