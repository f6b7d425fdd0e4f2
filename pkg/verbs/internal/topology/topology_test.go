package topology

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// eightByEight builds a host of two NUMA nodes with two host bridges each. Under
// each bridge are two switches, and under each switch a GPU and a 400 Gb/s NIC.
// A ninth NIC, for storage, is on node 0 and slower.
func eightByEight(t *testing.T) (Sysfs, []Port) {
	root := t.TempDir()
	write := func(path, text string) {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, path)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(root, path), []byte(text+"\n"), 0o644))
	}
	link := func(from, to string) {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(root, from)), 0o755))
		require.NoError(t, os.Symlink(filepath.Join(root, to), filepath.Join(root, from)))
	}
	device := func(path, vendor, class string, node int) {
		write(path+"/vendor", vendor)
		write(path+"/class", class)
		write(path+"/numa_node", fmt.Sprint(node))
		link("bus/pci/devices/"+filepath.Base(path), path)
	}
	var ports []Port
	nic := func(path, rate string, node int) {
		name := fmt.Sprintf("mlx5_%d", len(ports))
		device(path, "0x15b3", "0x020700", node)
		write("class/infiniband/"+name+"/ports/1/rate", rate)
		link("class/infiniband/"+name+"/device", path)
		ports = append(ports, Port{name, 1})
	}
	for i := range 8 {
		bridge, bus := 0x10+i/2*0x20, 0x11+i/2*0x20+i%2*8
		upstream := fmt.Sprintf("devices/pci0000:%02x/0000:%02x:%02x.0/0000:%02x:00.0", bridge, bridge, 1+i%2, bus)
		device(fmt.Sprintf("%s/0000:%02x:00.0/0000:%02x:00.0", upstream, bus+1, bus+2), "0x10de", "0x030200", i/4)
		nic(fmt.Sprintf("%s/0000:%02x:01.0/0000:%02x:00.0", upstream, bus+1, bus+3), "400 Gb/sec (4X NDR)", i/4)
	}
	nic("devices/pci0000:00/0000:00:01.0/0000:01:00.0", "100 Gb/sec (2X HDR)", 0)
	device("devices/pci0000:00/0000:00:02.0/0000:02:00.0", "0x10de", "0x068000", 0) // an NVSwitch
	return Sysfs(root), ports
}

func TestEachGPUHasItsOwnNICNearest(t *testing.T) {
	sysfs, ports := eightByEight(t)
	for gpu := range 8 {
		place, err := sysfs.GPU(gpu, "")
		require.NoError(t, err)
		assert.Equal(t, place, sysfs.PCI(place.pci[len(place.pci)-1]), "by the address that CUDA gives")
		for nic, tier := range sysfs.Rank(ports, place) {
			assert.Equal(t, nic == gpu, tier == 0, "GPU %d, NIC %d", gpu, nic)
		}
	}
}

func TestOrderIsSwitchThenBridgeThenNodeThenSpeed(t *testing.T) {
	sysfs, ports := eightByEight(t)
	place, err := sysfs.GPU(0, "2,5")
	require.NoError(t, err)
	assert.Equal(t, []int{2, 2, 0, 1, 4, 4, 4, 4, 3}, sysfs.Rank(ports, place))
	assert.Equal(t, []int{0, 0, 0, 0, 2, 2, 2, 2, 1}, sysfs.Rank(ports, Node(0)))
	assert.Equal(t, []int{1, 1, 1, 1, 0, 0, 0, 0, 2}, sysfs.Rank(ports, Node(1)))
}

func TestMissingGPUIsAnError(t *testing.T) {
	sysfs, _ := eightByEight(t)
	for index, visible := range map[int]string{8: "", 2: "0,1", 0: "GPU-8f6b"} {
		_, err := sysfs.GPU(index, visible)
		assert.ErrorContains(t, err, "cannot find GPU")
	}
}

func TestDevicesThatSysfsDoesNotPlaceAreEquallyNear(t *testing.T) {
	assert.Equal(t, []int{0, 0}, Sysfs(t.TempDir()).Rank([]Port{{"rxe0", 1}, {"rxe1", 1}}, Node(1)))
}
