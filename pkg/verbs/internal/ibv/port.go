package ibv

// #include "shim.h"
import "C"

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"
	"unsafe"

	"monarch_rdma/internal/wire"
)

// Preferences are how to use a port. A negative index leaves the choice to this package.
type Preferences struct {
	GIDIndex       int
	RoCEGIDIndex   int          // where GIDIndex is negative
	Subnet         netip.Prefix // of a RoCE port's GID, where both are
	PartitionIndex int          // where Path has no partition key
	Path           wire.Path
	RetryTime      time.Duration // zero for the default
}

// NoPreferences leaves every choice to this package.
var NoPreferences = Preferences{GIDIndex: -1, RoCEGIDIndex: -1, PartitionIndex: -1}

// Port is the state of one of a device's ports, and how it is to be used.
type Port struct {
	Number     uint8
	Link       wire.Link
	MTU        uint8 // as the verbs count it: 1 is 256 bytes, and 5 is 4096
	MaxMessage uint32
	Rate       float64 // in Gb/s, though at most 100 a lane
	LID        uint16
	GID        netip.Addr
	GIDIndex   uint8
	Path       wire.Path

	partitions     int // the length of its table
	partitionIndex int
	partitionFixed bool // by a setting
	retryTime      time.Duration
}

// The port attributes' codes for a count of lanes, and for a lane's Gb/s.
var (
	lanes     = map[C.uint8_t]float64{1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
	laneRates = map[C.uint8_t]float64{1: 2.5, 2: 5, 4: 10, 8: 10, 16: 14, 32: 25, 64: 50, 128: 100}
)

// Port returns a port that is active.
func (d *Device) Port(number int, want Preferences) (Port, error) {
	if err := d.retain(); err != nil {
		return Port{}, err
	}
	defer d.Close()
	var attr C.struct_ibv_port_attr
	result := C.call_ibv_query_port(d.context, C.uint8_t(number), (*C.struct__compat_ibv_port_attr)(unsafe.Pointer(&attr)))
	if err := failure("ibv_query_port", result); err != nil {
		return Port{}, err
	}
	if attr.state != C.IBV_PORT_ACTIVE {
		return Port{}, errors.New("its port is down")
	}
	p := Port{
		Number: uint8(number), MTU: uint8(attr.active_mtu), MaxMessage: uint32(attr.max_msg_sz), LID: uint16(attr.lid),
		Rate: lanes[attr.active_width] * laneRates[attr.active_speed], Path: want.Path, retryTime: want.RetryTime,
	}
	p.Path.NeedsGRH, p.Path.PartitionKey = attr.flags&C.IBV_QPF_GRH_REQUIRED != 0, 0
	switch {
	case d.efa != nil:
		p.Link, p.MaxMessage = wire.EFA, uint32(d.efa.max_rdma_size)
	case attr.link_layer == C.IBV_LINK_LAYER_ETHERNET:
		p.Link = wire.RoCE
	default:
		p.partitions = int(attr.pkey_tbl_len)
		if err := d.choosePartition(&p, want); err != nil {
			return p, err
		}
	}
	return p, d.chooseGID(&p, min(int(attr.gid_tbl_len), 256), want)
}

// works reports whether a port is still active, with the addresses that it had.
func (d *Device) works(p Port) bool {
	same := NoPreferences
	same.GIDIndex, same.PartitionIndex = int(p.GIDIndex), p.partitionIndex
	now, err := d.Port(int(p.Number), same)
	return err == nil && now.GID == p.GID && now.LID == p.LID && now.Path.PartitionKey == p.Path.PartitionKey
}

// fullMember is a partition key's top bit. Of two ports that talk, one has to have it.
const fullMember = 0x8000

// SamePartition reports whether two keys differ at most in their membership.
func SamePartition(a, b uint16) bool { return (a^b)&^fullMember == 0 }

func (d *Device) partitionKey(p *Port, index int) uint16 {
	var bigEndian [2]byte
	var key C.uint16_t
	if C.call_ibv_query_pkey(d.context, C.uint8_t(p.Number), C.int(index), &key) != 0 {
		return 0
	}
	binary.NativeEndian.PutUint16(bigEndian[:], uint16(key))
	return binary.BigEndian.Uint16(bigEndian[:])
}

// findPartition returns the port's entry for a partition, or for zero any, preferring
// full membership. The key is zero if it has none.
func (d *Device) findPartition(p *Port, wanted uint16) (index int, key uint16) {
	for i := 0; i < p.partitions && key&fullMember == 0; i++ {
		listed := d.partitionKey(p, i)
		if !SamePartition(listed, 0) && (wanted == 0 || SamePartition(listed, wanted)) && (key == 0 || listed&fullMember != 0) {
			index, key = i, listed
		}
	}
	return index, key
}

func (d *Device) choosePartition(p *Port, want Preferences) error {
	key := want.Path.PartitionKey
	p.partitionFixed = key != 0 || want.PartitionIndex >= 0
	if key == 0 && want.PartitionIndex >= 0 {
		p.partitionIndex, p.Path.PartitionKey = want.PartitionIndex, d.partitionKey(p, want.PartitionIndex)
		if p.partitionIndex > 0 && SamePartition(p.Path.PartitionKey, 0) {
			return fmt.Errorf("it has no partition key at index %d (NCCL_IB_PKEY)", want.PartitionIndex)
		}
		return nil
	}
	p.partitionIndex, p.Path.PartitionKey = d.findPartition(p, key)
	if key != 0 && p.Path.PartitionKey == 0 {
		return fmt.Errorf("it is not in partition %#x (rdma_partition_key)", key)
	}
	return nil
}

// chooseGID takes the GID that is asked for, or else the best that this process can send from.
func (d *Device) chooseGID(p *Port, count int, want Preferences) error {
	roce, only, source := p.Link == wire.RoCE, want.GIDIndex, "rdma_gid_index"
	if only < 0 && roce {
		only, source = want.RoCEGIDIndex, "NCCL_IB_GID_INDEX"
	}
	filtered := roce && only < 0 && want.Subnet.IsValid()
	type candidate struct {
		gid          netip.Addr
		index, merit int
	}
	take := func(c candidate) { p.GID, p.GIDIndex = c.gid, uint8(c.index) }
	works := func(c candidate) bool {
		take(c)
		return !roce || only >= 0 || d.canSendFrom(p)
	}
	var others []candidate
	for index := range count {
		var entry C.struct_ibv_gid_entry
		if only >= 0 && index != only ||
			C.call__ibv_query_gid_ex(d.context, C.uint32_t(p.Number), C.uint32_t(index), &entry, 0, C.sizeof_struct_ibv_gid_entry) != 0 {
			continue
		}
		gid := netip.AddrFrom16(*(*[16]byte)(unsafe.Pointer(&entry.gid)))
		c := candidate{gid, index, gidMerit(gid, roce, entry.gid_type == C.IBV_GID_TYPE_ROCE_V2)}
		if c.merit == 0 || filtered && !want.Subnet.Contains(gid.Unmap()) {
			continue
		}
		if c.merit == bestGID && works(c) {
			return nil
		}
		others = append(others, c)
	}
	slices.SortStableFunc(others, func(a, b candidate) int { return cmp.Compare(b.merit, a.merit) })
	switch {
	case slices.ContainsFunc(others, func(c candidate) bool { return c.merit < bestGID && works(c) }):
	case len(others) > 0: // the probe will say what is wrong with it
		take(others[0])
	case only >= 0:
		return fmt.Errorf("it has no GID at index %d (%s)", only, source)
	case filtered:
		return fmt.Errorf("it has no GID in %v (rdma_gid_subnet, or NCCL_IB_ADDR_RANGE)", want.Subnet)
	default:
		return errors.New("it has no GID")
	}
	return nil
}

// canSendFrom tests the port's GID. The table also lists those of other network namespaces.
func (d *Device) canSendFrom(p *Port) bool {
	self := p.addressOf(wire.Endpoint{GID: p.GID.As16()}, wire.Path{})
	address := C.call_ibv_create_ah(d.pd, &self)
	if address != nil {
		C.call_ibv_destroy_ah(address)
	}
	return address != nil
}

const bestGID = 4

// gidMerit prefers what routers carry: RoCE v2 over IPv4, then over IPv6.
func gidMerit(gid netip.Addr, ethernet, v2 bool) int {
	switch {
	case gid.IsUnspecified():
		return 0
	case !ethernet, v2 && gid.Is4In6() && !gid.IsLinkLocalUnicast():
		return bestGID
	case v2 && !gid.IsLinkLocalUnicast():
		return 3
	case v2:
		return 2
	}
	return 1
}
