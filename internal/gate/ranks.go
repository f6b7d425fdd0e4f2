package gate

import (
	"math"
	"slices"

	"monarch_rdma/internal/wire"
)

// needsMarks reports whether a rank's version may equal that of a rank at another step: an
// update has failed, has had the owner's own number, or has come after a holder's write.
//
// Until then ranks are matched by version, so that some may be written while others step.
func needsMarks(s wire.Stamp) bool {
	return s.Missed > 0 || s.Numbered || s.Version != s.Step+s.Writes
}

// Target returns the least stamp at which ranks in these states can all be read together,
// and whether each is inside its gate at that stamp now.
// Owners of the first release have no marks, and leave only versions to match by.
func Target(states []wire.GateState, haveMarks bool) (target wire.Stamp, agreed bool) {
	byMark := haveMarks && slices.ContainsFunc(states, func(s wire.GateState) bool { return needsMarks(s.Next) })
	key := func(s wire.Stamp) wire.Stamp {
		if byMark {
			return wire.Stamp{Mark: s.Mark}
		}
		return wire.Stamp{Version: s.Version}
	}
	for _, s := range states {
		if next := key(s.Next); next.Reaches(target) {
			target = next
		}
	}
	return target, !slices.ContainsFunc(states, func(s wire.GateState) bool { return !s.Inside || key(s.Committed) != target })
}

// Version returns the number that ranks which agree are known by: the highest of theirs.
func Version(states []wire.GateState) (version int64) {
	for _, s := range states {
		version = max(version, s.Committed.Version)
	}
	return version
}

// Slowest returns the rank that is furthest behind, and the [Version] that it has
// caught up with. Updates that a rank has missed do not keep it behind for good.
func Slowest(states []wire.GateState) (rank int, version int64) {
	highest, missedByAll, byMark := Version(states), int64(math.MaxInt64), false
	var newest wire.Mark
	for _, s := range states {
		missedByAll, byMark = min(missedByAll, s.Committed.Missed), byMark || needsMarks(s.Committed)
		if s.Committed.Compare(newest) > 0 {
			newest = s.Committed.Mark
		}
	}
	version = math.MaxInt64
	for i, s := range states {
		reached := s.Committed.Version
		switch {
		case !byMark:
		case s.Committed.Mark == newest:
			reached = highest
		default:
			reached = max(reached, min(reached+s.Committed.Missed-missedByAll, highest-1))
		}
		if reached < version || reached == version && s.Committed.Compare(states[rank].Committed.Mark) < 0 {
			rank, version = i, reached
		}
	}
	return rank, version
}
