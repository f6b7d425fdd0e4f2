// Package verbs is the route over RDMA devices: InfiniBand, RoCE or EFA.
// Payload moves by RDMA READ and WRITE, with no
// copy and no work by the owner's CPU.
//
// A holder has one stream to each owner, over which it connects queue pairs for
// each rail, a pair of NICs, and asks for the keys of buffers. The owner's queue
// pairs last as long as that stream, which is how a new epoch fences them.
//
// Programs use this package through package rdma.
package verbs

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs/internal/ibv"
	"monarch_rdma/pkg/verbs/internal/topology"
)

const (
	sysfs   = topology.Sysfs("/sys")
	maxNICs = 255
)

// Host is this process's devices, which it opens on first use.
type Host struct {
	// Log hears of the rails chosen, and of the devices' events. It is set before any use.
	Log func(level slog.Level, format string, args ...any)
	// HasFallback reports whether transfers have another route. It is set before any use.
	HasFallback func() bool

	options    func() *Options
	open       context.Context // ends with Close
	markClosed context.CancelFunc

	opening sync.Once
	// scanning guards the next seven fields until available is set. Then only closed changes.
	scanning sync.Mutex
	devices  []*ibv.Device
	nics     []*nic
	here     topology.Place
	window   uint64   // see ByWindow
	unopened []string // why devices would not open, or why there are none
	problems []string // those, and the ports that are of no use
	closed   bool

	segments  segments
	registrar *registrar
	users     users
	histories sync.Map // destination to *history

	available atomic.Bool
	retryAt   atomic.Pointer[time.Time] // set while there are ports and none of them works
}

// nic is one port of a device.
type nic struct {
	topology.Port
	host   *Host
	name   string
	device *ibv.Device

	registerFuncs sync.Map // proof to the registerFunc that works for it
	pagesOnDemand func() bool
}

func (n *nic) port(o *Options) (ibv.Port, error) {
	return n.device.Port(n.Number, ibv.Preferences{
		GIDIndex: o.GIDIndex, RoCEGIDIndex: o.RoCEGIDIndex, Subnet: o.GIDSubnet,
		PartitionIndex: o.PartitionIndex, Path: o.Path, RetryTime: o.RetryTime,
	})
}

// NewHost opens nothing yet. options returns the same pointer until they change.
func NewHost(options func() *Options) *Host {
	h := &Host{
		Log: func(slog.Level, string, ...any) {}, HasFallback: func() bool { return true },
		options: options, window: maxWindow, registrar: newRegistrar(),
	}
	h.open, h.markClosed = context.WithCancel(context.Background())
	return h
}

// Problems says what was wrong with each device that is of no use, or why there
// are none; and whether there are any to be wrong.
func (h *Host) Problems() (problems string, hasDevices bool) {
	h.Available()
	h.scanning.Lock()
	defer h.scanning.Unlock()
	return strings.Join(h.problems, "; "), len(h.nics) > 0
}

// Describe returns a line for each port and each problem.
func (h *Host) Describe() (lines []string) {
	h.Available()
	h.scanning.Lock()
	defer h.scanning.Unlock()
	for _, n := range h.nics {
		line := fmt.Sprintf("%s: %v", n.name, n.device)
		if port, err := n.port(h.options()); err == nil {
			layer := [...]string{wire.InfiniBand: "InfiniBand", wire.RoCE: "RoCE", wire.EFA: "EFA"}[port.Link]
			if n.device.ReadsOnly() {
				layer += " without RDMA WRITE"
			}
			line += fmt.Sprintf("; port %d active, %s, %g Gb/s, MTU %d, max_msg_sz %d, LID %d, GID[%d] %v",
				n.Number, layer, sysfs.Rate(n.Port), 128<<port.MTU, port.MaxMessage, port.LID, port.GIDIndex, port.GID)
			if port.Link == wire.InfiniBand {
				line += fmt.Sprintf(", partition key %#x", port.Path.PartitionKey)
			}
		} else if _, unusable := n.device.Port(n.Number, ibv.NoPreferences); unusable == nil {
			line += "; " + err.Error()
		}
		if list := h.options().NICs; !list.allows(n) {
			line += "; left out by " + list.source()
		}
		lines = append(lines, line)
	}
	return append(lines, h.problems...)
}

// Check reports a target or a list of NICs that this host, if it has devices at all, does not have.
func (h *Host) Check(o *Options) error {
	if o.Target.kind == "" && (o.NICs.items == "" || o.NICs.FromNCCL) || !h.Available() {
		return nil
	}
	_, _, err := h.nicFilter(o, nil)
	return err
}

// nicFilter returns the place that NICs should be near, and which of them may be used.
func (h *Host) nicFilter(o *Options, gpu *cuda.Device) (place topology.Place, allowed func(*nic) bool, err error) {
	if !slices.ContainsFunc(h.nics, o.NICs.allows) && o.NICs.items != "" {
		return place, nil, fmt.Errorf("%s leaves none of this host's NICs, which are %s", o.NICs.source(), h.names())
	}
	place, allowed = h.here, o.NICs.allows
	switch t := o.Target; t.kind {
	case "":
		if gpu != nil {
			place = sysfs.PCI(gpu.PCIAddress)
		}
	case "cpu":
		place = topology.Node(t.number)
	case "gpu":
		place, err = sysfs.GPU(t.number, o.VisibleGPUs)
	case "nic":
		allowed = func(n *nic) bool { return (n.name == t.name || n.Device == t.name) && o.NICs.allows(n) }
		if !slices.ContainsFunc(h.nics, allowed) {
			err = fmt.Errorf("this host has no NIC %q, only %s", t.name, h.names())
			if slices.ContainsFunc(h.nics, func(n *nic) bool { return n.name == t.name }) {
				err = fmt.Errorf("%s leaves out %s", o.NICs.source(), t.name)
			}
		}
	}
	if err != nil {
		err = fmt.Errorf("rdma_ibverbs_target: %w", err)
	}
	return place, allowed, err
}

func (h *Host) names() string {
	var names []string
	for _, n := range h.nics {
		names = append(names, n.name)
	}
	return strings.Join(names, ", ")
}

// usable returns the NICs that the options allow and that are up now, ranked for
// memory on a GPU or the host. If it leaves one out for being down, it says so in the error.
func (h *Host) usable(o *Options, gpu *cuda.Device) (usable []wire.NIC, down error) {
	place, allowed, err := h.nicFilter(o, gpu)
	if err != nil {
		return nil, err
	}
	var ports []topology.Port
	var problems []string
	for index, n := range h.nics {
		if !allowed(n) {
			continue
		}
		port, err := n.port(o)
		if err != nil {
			problems = append(problems, fmt.Sprintf("%s: %v", n.name, err))
			continue
		}
		usable, ports = append(usable, wire.NIC{Index: uint8(index), Link: port.Link, Name: n.name}), append(ports, n.Port)
	}
	for i, tier := range sysfs.Rank(ports, place) {
		usable[i].Tier = uint8(tier)
	}
	if len(problems) > 0 {
		down = errors.New(strings.Join(problems, ", "))
	}
	return usable, down
}

// Close lets go of the devices, each of which closes with its last user.
func (h *Host) Close() {
	h.markClosed()
	h.users.close()
	h.scanning.Lock()
	defer h.scanning.Unlock()
	if !h.closed {
		h.closed = true
		h.segments.close()
		for _, device := range h.devices {
			device.Close()
		}
	}
}

// Registrations counts the memory regions that this process has registered.
func Registrations() int64 { return ibv.Registrations.Load() }
