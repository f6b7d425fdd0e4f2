package verbs

import (
	"cmp"
	"math/rand/v2"
	"slices"

	"monarch_rdma/internal/wire"
)

// pair is a NIC here and one at the owner.
type pair struct{ local, remote wire.NIC }

func (p pair) tier() int { return int(p.local.Tier) + int(p.remote.Tier) }

// shares reports whether the two pairs have a NIC in common.
func (p pair) shares(other pair) bool {
	return p.local.Index == other.local.Index || p.remote.Index == other.remote.Index
}

// pairID tells apart the pairs to one owner.
type pairID struct{ local, remote uint8 }

func (p pair) id() pairID { return pairID{p.local.Index, p.remote.Index} }

func (p pair) String() string { return p.local.Name + " to " + wire.Printable(p.remote.Name) }

// candidates returns the pairs that may work, best first. Of those equally near,
// NICs of one name come first, since a cluster wires those to the same switch;
// and then chance decides, which spreads holders over an owner's NICs.
func candidates(local, remote []wire.NIC, affinity Affinity) (pairs []pair) {
	for _, l := range local {
		for _, r := range remote {
			if l.Link == r.Link && affinity.allows(l.Name, r.Name) {
				pairs = append(pairs, pair{l, r})
			}
		}
	}
	rand.Shuffle(len(pairs), func(i, j int) { pairs[i], pairs[j] = pairs[j], pairs[i] })
	crossed := func(p pair) int {
		return max(cmp.Compare(p.local.Name, p.remote.Name), cmp.Compare(p.remote.Name, p.local.Name))
	}
	slices.SortStableFunc(pairs, func(a, b pair) int { return cmp.Or(a.tier()-b.tier(), crossed(a)-crossed(b)) })
	return pairs
}

// pick takes up to limit of the nearest candidates, with no NIC twice.
func pick(candidates []pair, limit int) (picked, rest []pair) {
	for _, p := range candidates {
		if len(picked) < limit && p.tier() == candidates[0].tier() && !slices.ContainsFunc(picked, p.shares) {
			picked = append(picked, p)
		} else {
			rest = append(rest, p)
		}
	}
	return picked, rest
}

// improvements returns the candidates that are nearer than the pairs in use, or could join them.
func improvements(candidates, inUse []pair, limit int) []pair {
	first := slices.IndexFunc(candidates, func(p pair) bool {
		return slices.ContainsFunc(inUse, func(used pair) bool { return used.id() == p.id() })
	})
	if first < 0 {
		return candidates
	}
	tier := candidates[first].tier()
	return slices.DeleteFunc(slices.Clone(candidates), func(p pair) bool {
		return p.tier() > tier || p.tier() == tier && (len(inUse) >= limit || slices.ContainsFunc(inUse, p.shares))
	})
}
