package gate

import "monarch_rdma/internal/wire"

// Aim is the stamp that a reader asks ranks for, when some of them serve snapshots.
//
// Such ranks never wait for a reader. If they step quicker than it can ask, each has passed
// the others' stamp by the time that it hears of it. So a reader that keeps missing asks, every
// other time, for a step that is still to come, and is there first. That lead doubles
// until it is enough.
type Aim struct {
	Target wire.Stamp

	misses  int
	lead    int64
	leading bool       // Target was beyond every rank when it was chosen
	inTime  bool       // and the last such was still to come when they heard of it
	seen    wire.Stamp // the last newest
}

const (
	// plainMisses is how often a reader follows the newest step before it first leads.
	plainMisses = 2
	maxLead     = 1 << 40
)

// Adjust takes the result of [Target] for ranks that do not agree, and whether the reader is
// inside any of them. waited says that it has given them time to reach its target.
func (a *Aim) Adjust(newest wire.Stamp, inside, waited bool) {
	stopped := waited && newest == a.seen
	a.seen = newest
	switch passed := newest.Reaches(a.Target); {
	case newest == a.Target:
	case inside && (a.leading || a.misses < plainMisses):
		a.Target, a.leading, a.misses = newest, false, a.misses+1
	case inside || passed && a.leading:
		if !a.inTime {
			a.lead = min(max(2*a.lead, 1), maxLead)
		}
		a.Target, a.leading, a.inTime = beyond(newest, a.lead), true, false
	case passed: // whatever is served next will do
	case stopped || !a.leading:
		*a = Aim{Target: newest, seen: newest}
	default:
		a.inTime = true
	}
}

// beyond returns a stamp at least lead steps on. It is a multiple of that, so that readers
// who ask at about the same time meet in the same copies.
func beyond(s wire.Stamp, lead int64) wire.Stamp {
	roundUp := func(n int64) int64 { return (n + 2*lead - 1) / lead * lead }
	if s.Version > 0 {
		return wire.Stamp{Version: roundUp(s.Version)}
	}
	return wire.Stamp{Mark: wire.Mark{Step: roundUp(s.Step)}}
}
