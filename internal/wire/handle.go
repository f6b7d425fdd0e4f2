package wire

import (
	"crypto/subtle"
	"fmt"
	"hash/crc32"
	"math"

	"monarch_rdma/internal/fault"
)

const (
	handleMagic   = "MRDH"
	handleVersion = 1
	maxHandleSize = 1 << 16
	cudaMemory    = 0x7f // plus a GPU, as the kind of memory; plain memory is zero
)

// Key is the secret that grants access to a buffer.
type Key [16]byte

// Equal compares in constant time.
func (k *Key) Equal(other *Key) bool { return subtle.ConstantTimeCompare(k[:], other[:]) == 1 }

// Format keeps keys out of logs and errors.
func (Key) Format(f fmt.State, _ rune) { _, _ = f.Write([]byte("[key]")) }

// BufferID names a buffer within its owner, and is never reused: the low half
// is a slot in the owner's table, and the high half counts that slot's uses
// from one.
type BufferID uint64

// NewBufferID returns the id of the given use of a slot.
func NewBufferID(slot, use uint32) BufferID { return BufferID(use)<<32 | BufferID(slot) }

// Slot returns the buffer's place in its owner's table.
func (id BufferID) Slot() uint32 { return uint32(id) }

// Access is what holders may do with a buffer besides reading it.
type Access uint8

// The access bits.
const (
	Writable  Access = 1 << iota // holders may write
	Droppable                    // holders other than the owner may drop
	View                         // the handle is a slice of a buffer
	Countable                    // holders may do atomics, though not write: a signal
)

// skewShift is where an Access keeps its buffer's address modulo 8, by which a
// holder can tell what is aligned.
const skewShift = 4

// WithSkew returns the access of a buffer at that address.
func (a Access) WithSkew(address uintptr) Access { return a | Access(address%8)<<skewShift }

// Skew returns the buffer's address modulo 8.
func (a Access) Skew() uint8 { return uint8(a>>skewShift) % 8 }

// Routes is a set of transports.
type Routes uint8

// The transports.
const (
	Memory Routes = 1 << iota
	Verbs
	TCP
	Mapped // the memory route, for memory that holders can map
	Relay  // the memory route where the kernel refuses direct copies
	IPC    // the memory route from one GPU to another
	Staged // never offered: a GPU's last resort, which goes on by one of the others
)

// SameHost is all the routes that users know as "memory".
const SameHost = IPC | Mapped | Memory | Relay

// String names a single route as users see it.
func (r Routes) String() string {
	switch r {
	case Memory, Mapped, Relay, IPC:
		return "memory"
	case Staged:
		return "staging"
	case Verbs:
		return "ibverbs"
	case TCP:
		return "tcp"
	}
	return "none"
}

// Names lists the routes as users know them, from the fastest.
func (r Routes) Names() (names []string) {
	if r&SameHost != 0 {
		r |= Memory
	}
	for _, route := range [...]Routes{Memory, Verbs, TCP} {
		if r&route != 0 {
			names = append(names, route.String())
		}
	}
	return names
}

// Range is a run of bytes in a buffer, with the key that opens it.
type Range struct {
	ID           BufferID
	Key          Key
	Offset, Size uint64
}

// RangeSize is the encoded size of a Range.
const RangeSize = 40

// Append encodes the range.
func (r *Range) Append(b []byte) []byte {
	b = append(le.AppendUint64(b, uint64(r.ID)), r.Key[:]...)
	return le.AppendUint64(le.AppendUint64(b, r.Offset), r.Size)
}

// ParseRange decodes the first RangeSize bytes of b.
func ParseRange(b []byte) Range {
	return Range{BufferID(le.Uint64(b)), Key(b[8:24]), le.Uint64(b[24:]), le.Uint64(b[32:])}
}

// Within reports whether the range fits in a buffer of the given size.
func (r *Range) Within(size uint64) bool { return r.Offset <= size && r.Size <= size-r.Offset }

// Handle is everything that a holder needs to reach a buffer.
type Handle struct {
	Range
	Owner  *Owner
	Access Access
	Offers Routes // for a GPU's memory, with those by which it can be staged
	GPU    GPU

	// extensions are those that this version skips, kept so that a handle
	// passes through it whole.
	extensions string
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Append encodes the handle.
func (h *Handle) Append(b []byte) []byte {
	start := len(b)
	b = append(append(b, handleMagic...), handleVersion, byte(h.Access), flag(h.GPU != 0)*cudaMemory+byte(h.GPU), byte(h.Offers))
	b = append(h.Range.Append(b), 0, 0)
	ownerAt := len(b)
	b = h.Owner.append(b)
	le.PutUint16(b[ownerAt-2:], uint16(len(b)-ownerAt))
	b = append(b, h.extensions...)
	return le.AppendUint32(b, crc32.Checksum(b[start:], castagnoli))
}

var errDamaged = fault.Errorf(fault.Invalid, "the handle is damaged: it was cut short or changed on its way here")

// Parse decodes b into h, and keeps no reference to b.
func (h *Handle) Parse(b []byte) error {
	if len(b) <= len(handleMagic) || len(b) > maxHandleSize || string(b[:4]) != handleMagic {
		return wrongKind(b, handleMagic)
	}
	if b[4] != handleVersion {
		return needsUpgrade(fmt.Sprintf("has format version %d, and this release reads version %d", b[4], handleVersion))
	}
	end := len(b) - 4
	if end < 8 || crc32.Checksum(b[:end], castagnoli) != le.Uint32(b[end:]) {
		return errDamaged
	}
	if h.GPU = 0; b[6] > cudaMemory && b[6] <= cudaMemory+MaxGPU {
		h.GPU = GPU(b[6] - cudaMemory)
	} else if b[6] != 0 {
		return needsUpgrade(fmt.Sprintf("describes memory of unknown kind %d", b[6]))
	}
	r := reader{rest: b[8:end]}
	h.Access, h.Offers, h.Range = Access(b[5]), Routes(b[7]), ParseRange(r.bytes(RangeSize))
	var ok bool
	h.Owner, ok = owners.parse(r.bytes(int(r.u16())))
	if !ok || r.short || h.Size == 0 || !h.Within(math.MaxInt64) {
		return errDamaged
	}
	h.extensions = string(r.rest)
	return checkExtensions(&r)
}

func checkExtensions(r *reader) error {
	for len(r.rest) > 0 {
		required, name := r.u8() != 0, r.text()
		r.bytes(int(r.u16()))
		if r.short {
			return errDamaged
		}
		if required && name != snapshotsName && name != inboxName {
			return needsUpgrade(fmt.Sprintf("needs the extension %q", name))
		}
	}
	return nil
}

func needsUpgrade(why string) error {
	return fault.Errorf(fault.Invalid, "the handle %s: upgrade monarch_rdma in this process", why)
}
