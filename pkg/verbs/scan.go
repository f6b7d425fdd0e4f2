package verbs

import (
	"fmt"
	"strings"
	"sync"
	"time"

	"monarch_rdma/internal/panics"
	"monarch_rdma/pkg/verbs/internal/ibv"
	"monarch_rdma/pkg/verbs/internal/topology"
)

// scanPause is the least time between two looks at ports that were all down.
const scanPause = 2 * time.Second

// Available reports whether a device has been found with a working port. It is
// cheap: while every port is down, it only starts another scan now and then.
func (h *Host) Available() bool {
	h.opening.Do(h.scan)
	if due := h.retryAt.Load(); due != nil && time.Until(*due) < 0 && h.retryAt.CompareAndSwap(due, nil) {
		panics.Go(h.scan)
	}
	return h.available.Load()
}

// AvailableNow is [Host.Available] after a new scan, which also finds a first device.
func (h *Host) AvailableNow() bool {
	h.scan()
	h.opening.Do(func() {})
	return h.available.Load()
}

// scan looks for a working port, unless one has been found.
func (h *Host) scan() {
	h.scanning.Lock()
	defer h.scanning.Unlock()
	if h.closed || h.available.Load() {
		return
	}
	if len(h.devices) == 0 {
		h.openDevices()
	}
	h.problems = append([]string(nil), h.unopened...)
	works := false
	for _, n := range h.nics {
		if err := n.try(); err != nil {
			h.problems = append(h.problems, fmt.Sprintf("%s: %v", n.name, err))
		} else {
			works = true
		}
	}
	h.available.Store(works)
	if !works && len(h.nics) > 0 {
		h.retryAt.Store(new(time.Now().Add(scanPause)))
	}
}

func (h *Host) openDevices() {
	var err error
	h.unopened = nil
	if h.devices, err = ibv.OpenAll(); err != nil {
		h.unopened = strings.Split(err.Error(), "\n")
	}
	h.here = topology.Here()
	for _, device := range h.devices {
		h.window = min(h.window, windowFor(device))
		for number := 1; number <= device.Ports && len(h.nics) < maxNICs; number++ {
			n := &nic{Port: topology.Port{Device: device.Name, Number: number}, host: h, name: device.Name, device: device}
			if number > 1 {
				n.name = fmt.Sprintf("%s:%d", device.Name, number)
			}
			n.pagesOnDemand = sync.OnceValue(n.proveOnDemand)
			h.nics = append(h.nics, n)
		}
	}
}

// try makes a queue pair, which some devices that are listed cannot.
func (n *nic) try() error {
	port, err := n.device.Port(n.Number, ibv.NoPreferences)
	if err != nil {
		return err
	}
	qp, err := n.device.NewTarget(port)
	if err != nil {
		return err
	}
	return qp.Close()
}
