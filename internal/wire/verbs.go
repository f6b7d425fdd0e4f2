package wire

import "fmt"

// The methods of the verbs service.
const (
	ListMethod    Method = 2 + iota // the GPU of the buffers, answered by an Offer
	ConnectMethod                   // a Connection, answered by another
	ResolveMethod                   // a NIC's index and Ranges, answered by Grants
)

// Link is a kind of fabric. Only NICs on the same kind can reach each other.
type Link uint8

// The kinds of fabric.
const (
	InfiniBand Link = iota
	RoCE
	EFA
)

// NIC is one port of an owner's.
type NIC struct {
	Index uint8 // how requests name it
	Tier  uint8 // zero for the nearest
	Link  Link
	Name  string
}

// Offer is the NICs that an owner can use now.
type Offer struct {
	MaxNICs uint8 // for one transfer; zero is no limit
	NICs    []NIC
}

// Append encodes the offer.
func (o *Offer) Append(b []byte) []byte {
	b = append(b, o.MaxNICs, byte(len(o.NICs)))
	for _, nic := range o.NICs {
		b = appendText(append(b, nic.Index, nic.Tier, byte(nic.Link)), nic.Name)
	}
	return b
}

// ParseOffer decodes an offer.
func ParseOffer(b []byte) (Offer, error) {
	r := reader{rest: b}
	o := Offer{MaxNICs: r.u8()}
	for range r.u8() {
		o.NICs = append(o.NICs, NIC{r.u8(), r.u8(), Link(r.u8()), r.text()})
	}
	return o, r.check("offer")
}

func (r *reader) check(what string) error {
	if r.short {
		return fmt.Errorf("%w: a short %s", ErrProtocol, what)
	}
	return nil
}

// Endpoint is one end of a pair of queues.
type Endpoint struct {
	Number, Sequence uint32 // the queue pair's, and its first packet's; on EFA, its queue key
	LID              uint16
	GID              [16]byte
	MTU, ReadDepth   uint8
	MaxMessage       uint32
	ReadsOnly        bool // the device has no RDMA WRITE
}

// Connection is one side's half of joining two queue pairs.
type Connection struct {
	NIC uint8 // the owner's
	Endpoint
	// In the owner's half: a page that the holder may read and write, which starts as its half over and over.
	PageAddress uint64
	PageKey     uint32
}

// Append encodes the connection.
func (c *Connection) Append(b []byte) []byte {
	b = le.AppendUint32(le.AppendUint32(append(b, c.NIC), c.Number), c.Sequence)
	b = append(append(le.AppendUint16(b, c.LID), c.GID[:]...), c.MTU, c.ReadDepth)
	b = append(le.AppendUint32(b, c.MaxMessage), flag(c.ReadsOnly))
	return le.AppendUint32(le.AppendUint64(b, c.PageAddress), c.PageKey)
}

// ParseConnection decodes a connection.
func ParseConnection(b []byte) (Connection, error) {
	r := reader{rest: b}
	c := Connection{r.u8(), Endpoint{r.u32(), r.u32(), r.u16(), [16]byte(r.bytes(16)), r.u8(), r.u8(), r.u32(), r.u8() != 0}, r.u64(), r.u32()}
	if !r.short && (c.MTU < 1 || c.MTU > 5 || c.ReadDepth == 0 || c.MaxMessage < 4096) {
		return c, fmt.Errorf("%w: a queue pair that could carry nothing", ErrProtocol)
	}
	return c, r.check("connection")
}

// MaxGrants is how many buffers one request can resolve.
const MaxGrants = 1600

// Grant is how one NIC reaches one whole buffer.
type Grant struct {
	Status        Status
	Access        Access
	Key           uint32
	Address, Size uint64
}

// Append encodes the grant.
func (g *Grant) Append(b []byte) []byte {
	b = le.AppendUint32(append(b, byte(g.Status), byte(g.Access)), g.Key)
	return le.AppendUint64(le.AppendUint64(b, g.Address), g.Size)
}

// ParseGrants decodes that many grants, and the owner's reason for any that is
// Unregistered, which follows them.
func ParseGrants(b []byte, count int) (grants []Grant, reason string, err error) {
	r := reader{rest: b}
	grants = make([]Grant, count)
	for i := range grants {
		grants[i] = Grant{Status(r.u8()), Access(r.u8()), r.u32(), r.u64(), r.u64()}
	}
	return grants, Printable(string(r.rest)), r.check("list of grants")
}
