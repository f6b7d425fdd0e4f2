package wire

// ConnectionSize is the length of a [Connection], after which a [Path] may follow.
const ConnectionSize = 46

// Path is how one side would have a pair of queues cross the fabric. The first release
// neither sends nor reads it.
type Path struct {
	HasTrafficClass, HasServiceLevel bool // a side that has none takes the other's
	NeedsGRH                         bool // its port takes only packets with a global route header
	TrafficClass, ServiceLevel       uint8
	PartitionKey                     uint16 // zero except on InfiniBand
}

// MaxServiceLevel is the highest service level.
const MaxServiceLevel = 15

// Append encodes the path.
func (p *Path) Append(b []byte) []byte {
	flags := flag(p.HasTrafficClass) | flag(p.HasServiceLevel)<<1 | flag(p.NeedsGRH)<<2
	return le.AppendUint16(append(b, flags, p.TrafficClass, p.ServiceLevel), p.PartitionKey)
}

// PathAfterConnection decodes the path that follows a connection, or returns nil if none does.
func PathAfterConnection(b []byte) *Path {
	r := reader{rest: b}
	r.bytes(ConnectionSize)
	flags := r.u8()
	p := &Path{flags&1 != 0, flags&2 != 0, flags&4 != 0, r.u8(), r.u8() & MaxServiceLevel, r.u16()}
	if r.short {
		return nil
	}
	return p
}
