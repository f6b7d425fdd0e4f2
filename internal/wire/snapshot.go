package wire

import (
	"fmt"
	"math"
	"strings"
)

// The methods that the model service has for gates that serve snapshots.
const (
	PinMethod   Method = 30 + iota // an Enter of a reader, answered by a Pinned
	RenewMethod                    // a place's number, answered by a GateState
)

// MaxSnapshots is the most copies that one rank can serve.
const MaxSnapshots = 8

// snapshotExtension follows modelExtension in the handle of a gate that serves snapshots. It
// is required, since a holder that went by the table's own buffers would find them dropped.
const (
	snapshotExtension = "\x01\x09" + snapshotsName + "\x00\x00"
	snapshotsName     = "snapshots"
)

// AnnounceSnapshots marks a gate's handle, which already announces the model service.
func (h *Handle) AnnounceSnapshots() {
	h.extensions = modelExtension + snapshotExtension + strings.TrimPrefix(h.extensions, modelExtension)
}

// HasSnapshots reports whether a gate's handle is so marked.
func (h *Handle) HasSnapshots() bool {
	return strings.HasPrefix(h.extensions, modelExtension+snapshotExtension)
}

// Snapshot is the copy of a rank's tensors that a reader has been let into.
type Snapshot struct {
	// Buffer replaces that of every shard in the rank's table. Their offsets stay the same.
	Buffer Handle
	// Older lists the earlier intact copies that have the same table, newest first.
	Older []OlderSnapshot
}

// OlderSnapshot is a copy that nothing keeps for the reader: it may be overwritten at any time.
type OlderSnapshot struct {
	Stamp  Stamp
	Buffer Range
}

// Pinned is the state of a place at a gate that serves snapshots.
type Pinned struct {
	GateState
	// These are set only if the place is inside.
	Buffer Range
	Offers Routes
	Older  []OlderSnapshot
}

// Append encodes the reply.
func (p *Pinned) Append(b []byte) []byte {
	if b = p.GateState.Append(b); !p.Inside {
		return b
	}
	b = append(p.Buffer.Append(b), byte(p.Offers), byte(len(p.Older)))
	for i := range p.Older {
		b = p.Older[i].Buffer.Append(p.Older[i].Stamp.append(b))
	}
	return b
}

// ParsePinned decodes the reply.
func ParsePinned(b []byte) (Pinned, error) {
	r := reader{rest: b}
	p := Pinned{GateState: r.gateState()}
	if p.Inside {
		p.Buffer, p.Offers = ParseRange(r.bytes(RangeSize)), Routes(r.u8())
		for left := r.u8(); left > 0 && !r.short; left-- {
			p.Older = append(p.Older, OlderSnapshot{r.stamp(), ParseRange(r.bytes(RangeSize))})
		}
		if p.Buffer.Size == 0 || !p.Buffer.Within(math.MaxInt64) {
			return Pinned{}, fmt.Errorf("%w: a snapshot of %d bytes", ErrProtocol, p.Buffer.Size)
		}
	}
	return p, r.check("state of a snapshot")
}

// Snapshot returns the copy that the place is inside, which is that owner's, or the zero value.
func (p *Pinned) Snapshot(owner *Owner) Snapshot {
	if !p.Inside {
		return Snapshot{}
	}
	return Snapshot{Handle{Range: p.Buffer, Owner: owner, Offers: p.Offers}, p.Older}
}
