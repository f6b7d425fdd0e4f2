package verbs

import (
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/verbs/internal/ibv"
)

// Options are the ibverbs settings.
type Options struct {
	Target      Target
	NICs        NICList
	Affinity    Affinity
	VisibleGPUs string // CUDA_VISIBLE_DEVICES
	MaxNICs     int    // for one transfer; zero is no limit

	GIDIndex       int          // negative to choose
	RoCEGIDIndex   int          // for RoCE alone, where that is negative
	GIDSubnet      netip.Prefix // to choose within
	Path           wire.Path
	PartitionIndex int // where Path has no partition key; negative to choose

	QueuePairs          int    // for each rail; zero to choose
	ConnectedQueuePairs int    // the same for any but EFA, where that is zero
	MinStripe           uint64 // in bytes

	InitTimeout time.Duration
	RetryTime   time.Duration // zero to choose
	IdleTimeout time.Duration // zero to choose, and negative for none
	BusyPoll    time.Duration

	NoDMABuf, OnDemand, RegisterEarly bool
}

// MaxQueuePairs is the most for one rail.
const MaxQueuePairs = 16

// RetryTime returns how long a request is tried for, given the exponent that queue pairs take.
func RetryTime(exponent int) time.Duration { return ibv.RetryTime(exponent) }

// Target is what NICs should be near. The zero value is the memory that moves.
type Target struct {
	kind, name string
	number     int
}

// ParseTarget reads nic:NAME, cpu:N or gpu:N.
func ParseTarget(text string) (Target, error) {
	kind, name, _ := strings.Cut(text, ":")
	kind, name = strings.ToLower(strings.TrimSpace(kind)), strings.TrimSpace(name)
	number, err := strconv.ParseUint(name, 10, 16)
	switch {
	case text == "", text == "nearest":
		return Target{}, nil
	case kind == "nic" && name != "":
		return Target{kind: kind, name: name}, nil
	case (kind == "cpu" || kind == "gpu") && err == nil:
		return Target{kind: kind, number: int(number)}, nil
	}
	return Target{}, errors.New("expected nic:NAME, cpu:N or gpu:N")
}

// IsNIC reports whether the target names one NIC.
func (t Target) IsNIC() bool { return t.kind == "nic" }

// Affinity says which NICs can reach which. The zero value is any.
type Affinity struct {
	sameName bool
	groups   string // names between commas, and groups between bars, with no spaces
}

// ParseAffinity reads any, match_name or groups:a,b|c,d.
func ParseAffinity(text string) (Affinity, error) {
	text = strings.Join(strings.Fields(text), "")
	groups, grouped := strings.CutPrefix(text, "groups:")
	switch {
	case text == "", text == "any":
		return Affinity{}, nil
	case text == "match_name":
		return Affinity{sameName: true}, nil
	case grouped && !slices.Contains(strings.Split(strings.ReplaceAll(groups, "|", ","), ","), ""):
		return Affinity{groups: groups}, nil
	}
	return Affinity{}, errors.New("expected any, match_name or groups:a,b|c,d")
}

func (a Affinity) allows(local, remote string) bool {
	if a.groups == "" {
		return !a.sameName || local == remote
	}
	for group := range strings.SplitSeq(a.groups, "|") {
		if names := strings.Split(group, ","); slices.Contains(names, local) && slices.Contains(names, remote) {
			return true
		}
	}
	return false
}
