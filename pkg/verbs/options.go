package verbs

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Options are the ibverbs settings.
type Options struct {
	Target      Target
	Affinity    Affinity
	VisibleGPUs string // CUDA_VISIBLE_DEVICES
	MaxNICs     int    // for one transfer; zero is no limit
	GIDIndex    int    // negative to choose
	InitTimeout time.Duration
	BusyPoll    time.Duration
}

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
