package route

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// announce logs a route's first use. It is a warning if a better route has failed
// that both sides have, and that could have been expected to work.
func (t *Table) announce(rank int, c Choice) {
	route := ranking[rank]
	if route&(wire.IPC|wire.Mapped|wire.Memory) != 0 {
		t.Router.Log(slog.LevelInfo, fmt.Sprintf("using memory to reach %s: it is on this host", t.destination()))
		return
	}
	level, expected := slog.LevelInfo, wire.Routes(0)
	for _, better := range ranking[:rank] {
		expected |= t.joining(c.Offers&c.Allowed) & better
	}
	if !t.Peer.SameHost() {
		expected &^= wire.SameHost
	}
	if c.Offers&wire.Verbs != 0 && route == wire.TCP && !t.Peer.Encrypts && !t.Router.VerbsDisabled() {
		if _, hasDevices := t.Router.Verbs.Problems(); hasDevices {
			expected |= wire.Verbs
		}
	}
	if expected != 0 {
		level = slog.LevelWarn
	}
	name := route.String()
	if route == wire.Relay {
		name += ", by a relay that copies twice,"
	}
	line := fmt.Sprintf("using %s to reach %s (%s)", name, t.destination(), t.reasons(c, rank))
	t.mu.Lock()
	repeated := line == t.lastLine
	t.lastLine = line
	t.mu.Unlock()
	if !repeated {
		t.Router.Log(level, line)
	}
}

func (t *Table) destination() string {
	if t.GPUs == (transport.GPUs{}) {
		return t.Peer.Owner.String()
	}
	return fmt.Sprintf("%v of %s from %v", t.GPUs.Remote, t.Peer.Owner, t.GPUs.Local)
}

// reasons says why each of the best count routes was passed over.
func (t *Table) reasons(c Choice, count int) string {
	t.mu.Lock()
	states := t.routes
	t.mu.Unlock()
	var reasons []string
	for rank, route := range ranking[:count] {
		var why error
		switch refused := states[rank].refusal.err; {
		case t.joining(route)&route == 0:
		case route == wire.Staged:
			why = c.failure(rank)
		case route == wire.Mapped, route == wire.Relay && !errors.Is(refused, link.ErrForNow):
			// The reason given for wire.Memory covers these.
		case route == wire.Verbs && t.Peer.Encrypts:
			why = errors.New("it cannot encrypt (rdma_encrypt)")
		case c.Allowed&route == 0 && route == wire.Verbs && !t.Router.VerbsDisabled():
			problems, _ := t.Router.Verbs.Problems()
			why = errors.New("this process has no usable RDMA device: " + problems)
		case c.Allowed&route == 0:
			why = errors.New("this process " + lacks[route])
		case c.Offers&route == 0:
			why = errors.New("the owner " + lacks[route])
		case refused != nil:
			why = refused
		default:
			why = c.failure(rank)
		}
		if why != nil {
			reasons = append(reasons, fmt.Sprintf("%s: %v", route, why))
		}
	}
	return strings.Join(reasons, "; ")
}

var lacks = map[wire.Routes]string{
	wire.IPC:    "has it off (rdma_disable_memory_transport)",
	wire.Memory: "has it off (rdma_disable_memory_transport)",
	wire.Verbs:  "has no RDMA device, or has it off (rdma_disable_ibverbs)",
	wire.TCP:    "has it off (rdma_allow_tcp_fallback)",
}
