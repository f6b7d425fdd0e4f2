package wire

// MaxSources is how many sources one reply can name.
const MaxSources = 32

// Report is a replica's progress, for the owner that says who copies from whom.
type Report struct {
	Gate Range // of the model's first rank
	// Round names the version, and the one that patches start from. It is zero from a
	// replica that would share, if the owner had snapshots.
	Member, Round, Layout uint64
	Host                  Site
	Contact               Handle // has no Owner if the replica cannot listen
	Done, Total           int64
	Starved               bool   // the last source that answered it had to wait
	Failed                uint64 // a source that it has given up on, or zero
	// Known is the Digest of the sources that it has. While those stand, the reply waits a while.
	Known uint64
}

// Append encodes the request.
func (r *Report) Append(b []byte) []byte {
	e := encoder{b: r.Gate.Append(b)}
	for _, n := range []uint64{r.Member, r.Round, r.Layout, r.Host.Host, r.Host.Network, r.Failed, r.Known} {
		e.b = le.AppendUint64(e.b, n)
	}
	e.numbers(r.Done, r.Total)
	if e.flags(r.Starved, r.Contact.Owner != nil); r.Contact.Owner != nil {
		e.text(string(r.Contact.Append(nil)))
	}
	return e.b
}

// ParseReport decodes the request.
func ParseReport(b []byte) (r Report, err error) {
	err = decode(b, "report", func(d *decoder) {
		r.Gate = ParseRange(d.bytes(RangeSize))
		r.Member, r.Round, r.Layout, r.Host, r.Failed, r.Known = d.u64(), d.u64(), d.u64(), Site{d.u64(), d.u64()}, d.u64(), d.u64()
		r.Done, r.Total = d.number(), d.number()
		var listens bool
		if d.flags(&r.Starved, &listens); listens {
			r.Contact = d.contact()
		}
		d.require(r.Member != 0 && 0 <= r.Done && r.Done <= r.Total)
	})
	return r, err
}

// maxContactSize has room for an owner with every address at its longest.
const maxContactSize = 16 << 10

func (d *decoder) contact() (h Handle) {
	d.require(h.Parse(d.bytes(d.count(maxContactSize))) == nil)
	return h
}

// Sources tells a replica where to take its blocks: each from the first that has it, or else from the owner.
type Sources struct {
	Digest  uint64 // never zero, and the same while All is
	Members int64  // of the round
	All     []Source
}

// Source is another replica.
type Source struct {
	Member, Layout uint64
	Contact        Handle
}

// Append encodes the reply.
func (s *Sources) Append(b []byte) []byte {
	e := encoder{b: le.AppendUint64(b, s.Digest)}
	e.numbers(s.Members, int64(len(s.All)))
	for i := range s.All {
		e.b = le.AppendUint64(le.AppendUint64(e.b, s.All[i].Member), s.All[i].Layout)
		e.text(string(s.All[i].Contact.Append(nil)))
	}
	return e.b
}

// ParseSources decodes the reply.
func ParseSources(b []byte) (s Sources, err error) {
	err = decode(b, "list of sources", func(d *decoder) {
		s.Digest, s.Members = d.u64(), d.number()
		for left := d.count(MaxSources); left > 0 && d.err == nil; left-- {
			s.All = append(s.All, Source{d.u64(), d.u64(), d.contact()})
		}
		d.require(s.Digest != 0 && 0 <= s.Members && s.Members < 1<<30)
	})
	return s, err
}
