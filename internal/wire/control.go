package wire

import "fmt"

// The control methods that the first release lacks. Its owners answer them with BadRequest.
const (
	CancelMethod  Method = 18 + iota // nothing, under the id of a request that is no longer wanted; not answered
	HoldersMethod                    // a Range, answered by the Holders that hold up its drop
)

// MaxNamedHolders is how many pids a Holders has at most.
const MaxNamedHolders = 8

// Holders is the processes on an owner's host that hold up a drop.
type Holders struct {
	Count uint32
	PIDs  []uint32 // of the first of them, as the owner sees them; zero for one in another pid namespace
}

// Append encodes the holders.
func (h *Holders) Append(b []byte) []byte {
	b = le.AppendUint32(b, h.Count)
	for _, pid := range h.PIDs {
		b = le.AppendUint32(b, pid)
	}
	return b
}

// ParseHolders decodes holders.
func ParseHolders(b []byte) (Holders, error) {
	r := reader{rest: b}
	h := Holders{Count: r.u32()}
	for range min(h.Count, MaxNamedHolders) {
		h.PIDs = append(h.PIDs, r.u32())
	}
	if len(r.rest) > 0 {
		return h, fmt.Errorf("%w: more pids than holders", ErrProtocol)
	}
	return h, r.check("list of holders")
}
