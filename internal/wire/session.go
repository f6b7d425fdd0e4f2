package wire

import (
	"cmp"
	"fmt"
)

// The methods of the model service.
const (
	EnterMethod  Method = 24 + iota // an Enter, answered by a GateState
	LookMethod                      // a Range, answered likewise
	StartMethod                     // a place's number, answered likewise
	ExitMethod                      // an Exit, answered likewise
	FetchMethod                     // a Fetch, answered by a Page
	DigestMethod                    // a Digest, answered by Hashes
)

// Mark orders the updates of a rank. Ranks are matched by it once their versions cannot be trusted to.
type Mark struct {
	Step   int64 // the owner's own number for its last update, or else how many it has run
	Writes int64 // updates from afar since then
}

// Compare orders marks.
func (m Mark) Compare(other Mark) int {
	return cmp.Or(cmp.Compare(m.Step, other.Step), cmp.Compare(m.Writes, other.Writes))
}

// Stamp says which state of a rank its tensors hold.
type Stamp struct {
	Version int64
	Mark
	Missed   int64 // updates that failed, and so left Version behind that of other ranks
	Numbered bool  // the owner has given an update its own number
}

// Reaches reports whether the stamp is at least that version and mark.
func (s Stamp) Reaches(least Stamp) bool {
	return s.Version >= least.Version && s.Compare(least.Mark) >= 0
}

func (s *Stamp) append(b []byte) []byte {
	return append(appendValues(b, s.Version, s.Step, s.Writes, s.Missed), flag(s.Numbered))
}

func (r *reader) stamp() Stamp { return Stamp{r.i64(), Mark{r.i64(), r.i64()}, r.i64(), r.u8() != 0} }

func (r *reader) i64() int64 { return int64(r.u64()) }

func appendValues(b []byte, values ...int64) []byte {
	for _, value := range values {
		b = AppendValue(b, value)
	}
	return b
}

// Enter asks for a place at a gate. Asking again under the same number keeps a place
// whose Least is the same, or that is inside at the new Least, and otherwise replaces it.
type Enter struct {
	Gate  Range
	Place int64 // chosen by the holder, and unique on its stream
	Least Stamp // that a reader is let in at
	// These are in nanoseconds from now.
	Wait     int64 // before the reply, unless the holder is let in sooner
	Deadline int64 // after which the holder is put out; zero for never
	Patience int64 // of a writer, after which the readers are put out
	Write    bool
	// Disposable is set by a writer whose holder id serves this write alone, and whose
	// routes the owner can all cut. Only such a writer can be put out.
	Disposable bool
}

// Append encodes the request.
func (e *Enter) Append(b []byte) []byte {
	b = e.Least.append(AppendValue(e.Gate.Append(b), e.Place))
	return append(appendValues(b, e.Wait, e.Deadline, e.Patience), flag(e.Write), flag(e.Disposable))
}

// ParseEnter decodes the request.
func ParseEnter(b []byte) (Enter, error) {
	r := reader{rest: b}
	e := Enter{ParseRange(r.bytes(RangeSize)), r.i64(), r.stamp(), r.i64(), r.i64(), r.i64(), r.u8() != 0, r.u8() != 0}
	return e, r.check("request to enter")
}

// Exit gives up a place.
type Exit struct {
	Place int64
	// Writes is above zero from a writer that commits, and is then the rank's new [Mark.Writes].
	Writes int64
}

// Append encodes the request.
func (e *Exit) Append(b []byte) []byte { return appendValues(b, e.Place, e.Writes) }

// ParseExit decodes the request.
func ParseExit(b []byte) (Exit, error) {
	r := reader{rest: b}
	e := Exit{r.i64(), r.i64()}
	return e, r.check("request to exit")
}

// GateState is what the model service says of a gate, and of a place there.
type GateState struct {
	Committed Stamp // of the last update that succeeded
	Next      Stamp // that a reader who came now would be let in at
	// The generations of the rank's documents.
	Table, Outline int64
	Inside         bool // the place is, or for an Exit was until now
}

// Append encodes the state.
func (s *GateState) Append(b []byte) []byte {
	return append(appendValues(s.Next.append(s.Committed.append(b)), s.Table, s.Outline), flag(s.Inside))
}

// ParseGateState decodes the state.
func ParseGateState(b []byte) (GateState, error) {
	r := reader{rest: b}
	s := r.gateState()
	return s, r.check("state of a gate")
}

func (r *reader) gateState() GateState {
	return GateState{r.stamp(), r.stamp(), r.i64(), r.i64(), r.u8() != 0}
}

// PageSize is the most of a document that one reply holds.
const PageSize = 60 << 10

// Fetch asks for a page of a rank's table or outline. The reply is empty if that
// generation has been replaced.
type Fetch struct {
	Gate               Range
	Generation, Offset int64
	Outline            bool
}

// Append encodes the request.
func (f *Fetch) Append(b []byte) []byte {
	return append(appendValues(f.Gate.Append(b), f.Generation, f.Offset), flag(f.Outline))
}

// ParseFetch decodes the request.
func ParseFetch(b []byte) (Fetch, error) {
	r := reader{rest: b}
	f := Fetch{ParseRange(r.bytes(RangeSize)), r.i64(), r.i64(), r.u8() != 0}
	return f, r.check("request for a page")
}

// Page is part of a document.
type Page struct {
	Size int64 // of the whole document
	Text []byte
}

// Append encodes the reply.
func (p *Page) Append(b []byte) []byte { return append(AppendValue(b, p.Size), p.Text...) }

// ParsePage decodes the reply to a request at that offset, which is not negative. Its Text is part of b.
func ParsePage(b []byte, offset int64) (Page, error) {
	r := reader{rest: b}
	p := Page{Size: r.i64()}
	if p.Text = r.rest; r.short || p.Size < offset || int64(len(p.Text)) != min(p.Size-offset, PageSize) {
		return Page{}, fmt.Errorf("%w: a page that does not fit its document", ErrProtocol)
	}
	return p, nil
}

// MaxDigests is how many entries one Digest can name.
const MaxDigests = 4096

// Digest asks, from a place that is inside, for the hashes of some entries of the table.
// The reply is empty if the place has been put out.
type Digest struct {
	Place   int64
	Entries []int64
}

// Append encodes the request.
func (d *Digest) Append(b []byte) []byte { return appendValues(AppendValue(b, d.Place), d.Entries...) }

// ParseDigest decodes the request.
func ParseDigest(b []byte) (Digest, error) {
	r := reader{rest: b}
	d := Digest{Place: r.i64()}
	for len(r.rest) > 0 && len(d.Entries) < MaxDigests {
		d.Entries = append(d.Entries, r.i64())
	}
	return d, r.check("request for hashes")
}

// Hashes has one for each entry of a [Digest].
type Hashes []uint64

// Append encodes the reply.
func (h *Hashes) Append(b []byte) []byte {
	for _, hash := range *h {
		b = le.AppendUint64(b, hash)
	}
	return b
}

// ParseHashes decodes the reply to a request for that many.
func ParseHashes(b []byte, count int) (Hashes, error) {
	if len(b) != 8*count {
		return nil, fmt.Errorf("%w: %d bytes for %d hashes", ErrProtocol, len(b), count)
	}
	h := make(Hashes, count)
	for i := range h {
		h[i] = le.Uint64(b[8*i:])
	}
	return h, nil
}
