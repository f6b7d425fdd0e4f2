package gate

import (
	"math"
	"slices"

	"monarch_rdma/internal/wire"
)

// Target returns the least stamp at which ranks in these states can all be read together,
// and whether each is inside its gate at that stamp now.
//
// Until an update has failed somewhere, ranks are matched by version. After that their
// versions may differ for good, and they are matched by mark; unless some rank has no marks.
func Target(states []wire.GateState, haveMarks bool) (target wire.Stamp, agreed bool) {
	byMark := haveMarks && slices.ContainsFunc(states, func(s wire.GateState) bool { return s.Next.Missed > 0 })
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
	missedByAll := int64(math.MaxInt64)
	for _, s := range states {
		missedByAll = min(missedByAll, s.Committed.Missed)
	}
	version = math.MaxInt64
	for i, s := range states {
		if reached := s.Committed.Version + s.Committed.Missed - missedByAll; reached < version {
			rank, version = i, reached
		}
	}
	return rank, min(version, Version(states))
}
