// Package topology ranks RDMA devices by what sysfs says of their place.
package topology

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Sysfs is the root of a sysfs tree.
type Sysfs string

// Place is where something sits in a host.
type Place struct {
	pci  []string // from its host bridge down to itself; empty if it is not on PCI
	node int      // NUMA; negative if unknown
}

// Node returns the place of a NUMA node's memory.
func Node(node int) Place { return Place{node: node} }

// Here returns the place of the memory that this thread is likely to have touched.
func Here() Place {
	var cpu, node uint32
	_, _, _ = unix.Syscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&cpu)), uintptr(unsafe.Pointer(&node)), 0)
	return Node(int(node))
}

func read(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(text))
}

func placeOf(device string) Place {
	place := Place{node: -1}
	if node, err := strconv.Atoi(read(device, "numa_node")); err == nil {
		place.node = node
	}
	resolved, _ := filepath.EvalSymlinks(device)
	parts := strings.Split(resolved, "/")
	if bridge := slices.IndexFunc(parts, func(part string) bool { return strings.HasPrefix(part, "pci") && strings.Contains(part, ":") }); bridge >= 0 {
		place.pci = parts[bridge:]
	}
	return place
}

// GPU returns the place of an NVIDIA GPU, counted in PCI order among those that
// visible, the value of CUDA_VISIBLE_DEVICES, lists by number.
func (s Sysfs) GPU(index int, visible string) (Place, error) {
	devices, _ := filepath.Glob(filepath.Join(string(s), "bus/pci/devices/*"))
	gpus := slices.DeleteFunc(devices, func(device string) bool {
		return read(device, "vendor") != "0x10de" || !strings.HasPrefix(read(device, "class"), "0x03")
	})
	physical := index
	if visible != "" {
		physical = -1
		if listed := strings.Split(visible, ","); index < len(listed) {
			if number, err := strconv.Atoi(strings.TrimSpace(listed[index])); err == nil {
				physical = number
			}
		}
	}
	if physical < 0 || physical >= len(gpus) {
		return Place{}, fmt.Errorf("cannot find GPU %d among this host's %d (CUDA_VISIBLE_DEVICES=%q)", index, len(gpus), visible)
	}
	return placeOf(gpus[physical]), nil
}

// PCI returns the place of the device at that address.
func (s Sysfs) PCI(address string) Place {
	return placeOf(filepath.Join(string(s), "bus/pci/devices", address))
}

// distance orders what traffic between two places has to cross: PCI switches
// only, by their number; a host bridge; a NUMA node; or the link between nodes.
func distance(a, b Place) int {
	shared := 0
	for shared < min(len(a.pci), len(b.pci)) && a.pci[shared] == b.pci[shared] {
		shared++
	}
	switch {
	case shared > 1:
		return len(a.pci) + len(b.pci) - 2*shared
	case shared == 1:
		return 100
	case a.node == b.node || a.node < 0 || b.node < 0:
		return 200
	}
	return 300
}

// Port names one port of a device.
type Port struct {
	Device string
	Number int
}

// Rate returns a port's speed in Gb/s, or zero.
func (s Sysfs) Rate(p Port) float64 {
	number, _, _ := strings.Cut(read(string(s), "class/infiniband", p.Device, "ports", strconv.Itoa(p.Number), "rate"), " ")
	rate, _ := strconv.ParseFloat(number, 64)
	return rate
}

// Links returns how many links a port has under the interface of one of its GIDs: more than one for a bond.
func (s Sysfs) Links(p Port, gidIndex int) int {
	name := read(string(s), "class/infiniband", p.Device, "ports", strconv.Itoa(p.Number), "gid_attrs/ndevs", strconv.Itoa(gidIndex))
	if members := len(strings.Fields(read(string(s), "class/net", name, "bonding/slaves"))); members > 0 {
		return members
	}
	if strings.Contains(p.Device, "bond") { // under a VLAN, or seen from a container
		return 2
	}
	return 1
}

// Rank gives each port a tier from zero: nearer to the place first, and among
// those equally near, faster first.
func (s Sysfs) Rank(ports []Port, from Place) (tiers []int) {
	type merit struct {
		distance int
		rate     float64
	}
	merits := make([]merit, len(ports))
	for i, p := range ports {
		merits[i] = merit{distance(from, placeOf(filepath.Join(string(s), "class/infiniband", p.Device, "device"))), s.Rate(p)}
	}
	order := slices.Compact(slices.SortedFunc(slices.Values(merits), func(a, b merit) int {
		return cmp.Or(cmp.Compare(a.distance, b.distance), cmp.Compare(b.rate, a.rate))
	}))
	for _, m := range merits {
		tiers = append(tiers, slices.Index(order, m))
	}
	return tiers
}
