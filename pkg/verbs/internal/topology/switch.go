package topology

import "path/filepath"

// SharesSwitch reports whether traffic between a port and a place crosses only PCI switches.
func (s Sysfs) SharesSwitch(p Port, place Place) bool {
	ours := placeOf(filepath.Join(string(s), "class/infiniband", p.Device, "device")).pci
	// Both start with a host bridge and one of its root ports.
	return len(ours) > 1 && len(place.pci) > 1 && ours[0] == place.pci[0] && ours[1] == place.pci[1]
}
