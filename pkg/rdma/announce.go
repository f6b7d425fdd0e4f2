package rdma

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// announce logs a route's first use. It is a warning if a better route failed
// that both sides had, and that could have been expected to work.
func (p *peer) announce(index int, c choice) {
	if routeOrder[index]&(wire.IPC|wire.Mapped|wire.Memory) != 0 {
		p.manager.log(slog.LevelInfo, "using memory to reach %s: it is on this host", p.destination())
		return
	}
	level, expected := slog.LevelInfo, wire.Routes(0)
	for _, better := range routeOrder[:index] {
		expected |= p.narrow(c.offers&c.allowed) & better
	}
	if !p.SameHost() {
		expected &^= sameHost
	}
	if c.offers&wire.Verbs != 0 && routeOrder[index] == wire.TCP && !p.Encrypts && !p.manager.settings.Load().DisableIbverbs {
		if _, hasDevices := p.manager.verbs.Problems(); hasDevices {
			expected |= wire.Verbs
		}
	}
	if expected != 0 {
		level = slog.LevelWarn
	}
	name := routeOrder[index].String()
	if routeOrder[index] == wire.Relay {
		name += ", by a relay that copies twice,"
	}
	line := fmt.Sprintf("using %s to reach %s (%s)", name, p.destination(), p.reasons(c, index))
	p.mu.Lock()
	repeated := line == p.lastLine
	p.lastLine = line
	p.mu.Unlock()
	if !repeated {
		p.manager.log(level, "%s", line)
	}
}

func (p *peer) destination() string {
	if p.gpus == (transport.GPUs{}) {
		return p.Owner.String()
	}
	return fmt.Sprintf("%v of %s from %v", p.gpus.Remote, p.Owner, p.gpus.Local)
}

// reasons says why each of the first count routes was passed over.
func (p *peer) reasons(c choice, count int) string {
	p.mu.Lock()
	refusals := p.refusals
	p.mu.Unlock()
	var reasons []string
	for i, route := range routeOrder[:count] {
		var why error
		switch {
		case p.narrow(route)&route == 0:
		case route == wire.Staged:
			if c.setbacks != nil {
				why = c.setbacks[i]
			}
		case route == wire.Mapped, route == wire.Relay && !errors.Is(refusals[i].err, link.ErrForNow): // what stops these stops Memory too
		case route == wire.Verbs && p.Encrypts:
			why = errors.New("it cannot encrypt (rdma_encrypt)")
		case c.allowed&route == 0 && route == wire.Verbs && !p.manager.settings.Load().DisableIbverbs:
			problems, _ := p.manager.verbs.Problems()
			why = errors.New("this process has no usable RDMA device: " + problems)
		case c.allowed&route == 0:
			why = errors.New("this process " + lacks[route])
		case c.offers&route == 0:
			why = errors.New("the owner " + lacks[route])
		case refusals[i].err != nil:
			why = refusals[i].err
		case c.setbacks != nil:
			why = c.setbacks[i]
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
