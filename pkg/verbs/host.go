// Package verbs is the route over RDMA devices: InfiniBand, RoCE or EFA.
// Payload moves by RDMA READ and WRITE, with no
// copy and no work by the owner's CPU.
//
// A holder has one stream to each owner, over which it connects a queue pair for
// each rail, a pair of NICs, and asks for the keys of buffers. The owner's queue
// pairs last as long as that stream, which is how a new epoch fences them.
//
// Programs use this package through package rdma.
package verbs

import (
	"errors"
	"fmt"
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
	options func() *Options

	opening sync.Once
	// scanning guards the next six fields until available is set. Then only closed changes.
	scanning sync.Mutex
	devices  []*ibv.Device
	nics     []*nic
	here     topology.Place
	unopened []string // why devices would not open, or why there are none
	problems []string // those, and the ports that are of no use
	closed   bool

	segments segments

	available atomic.Bool
	retryAt   atomic.Pointer[time.Time] // set while there are ports and none of them works
}

// nic is one port of a device.
type nic struct {
	topology.Port
	host   *Host
	name   string
	device *ibv.Device
	// registering keeps two transfers from registering the same memory at once.
	registering   [16]sync.Mutex
	registerFuncs sync.Map // *cuda.Device to the registerFunc that has been proved to work for it
}

// NewHost opens nothing yet. options returns the same pointer until they change.
func NewHost(options func() *Options) *Host { return &Host{options: options} }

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
		if port, err := n.device.Port(n.Number, h.options().GIDIndex); err == nil {
			layer := [...]string{wire.InfiniBand: "InfiniBand", wire.RoCE: "RoCE", wire.EFA: "EFA"}[port.Link]
			if n.device.ReadsOnly() {
				layer += " without RDMA WRITE"
			}
			line += fmt.Sprintf("; port %d active, %s, %g Gb/s, MTU %d, max_msg_sz %d, LID %d, GID[%d] %v",
				n.Number, layer, sysfs.Rate(n.Port), 128<<port.MTU, port.MaxMessage, port.LID, port.GIDIndex, port.GID)
		}
		lines = append(lines, line)
	}
	return append(lines, h.problems...)
}

// Check reports a target that this host, if it has devices at all, does not have.
func (h *Host) Check(o *Options) error {
	if o.Target.kind == "" || !h.Available() {
		return nil
	}
	_, _, err := h.nicFilter(o, nil)
	return err
}

// nicFilter returns the place that NICs should be near, and which of them may be used.
func (h *Host) nicFilter(o *Options, gpu *cuda.Device) (place topology.Place, allowed func(*nic) bool, err error) {
	place, allowed = h.here, func(*nic) bool { return true }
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
		allowed = func(n *nic) bool { return n.name == t.name || n.Device == t.name }
		if !slices.ContainsFunc(h.nics, allowed) {
			var names []string
			for _, n := range h.nics {
				names = append(names, n.name)
			}
			err = fmt.Errorf("this host has no NIC %q, only %s", t.name, strings.Join(names, ", "))
		}
	}
	if err != nil {
		err = fmt.Errorf("rdma_ibverbs_target: %w", err)
	}
	return place, allowed, err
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
		port, err := n.device.Port(n.Number, o.GIDIndex)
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
