package model

import (
	"slices"

	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/wire"
)

// Local is a tensor of a state in this process.
type Local struct {
	Key string
	shard.Local
	Address uintptr // of the memory that its layout is within
}

// Request is what to plan.
type Request struct {
	Kind   wire.Kind
	Locals []Local
	// Strict refuses a key that only one side has. Otherwise such keys are left out.
	Strict bool
	Choice shard.Choice
}

// Plan is a request, matched with a model.
type Plan struct {
	// Moves are in the order of the model's keys. Where the memory of two overlaps, the
	// later one has to win, as it would in load_state_dict.
	Moves []Move
	// Comparisons are of tensors that the plan takes to be equal.
	Comparisons []Comparison
}

// Move is the copies of one tensor.
type Move struct {
	Local  int // its place in the request
	Copies []shard.Copy
	// Aliased is set for a write that may overlap another such write in the owner.
	Aliased bool
}

// spreadSize is the least that is worth reading from a replica other than the first.
// Small tensors are the ones that ranks let drift apart, such as BatchNorm's statistics.
const spreadSize = 64 << 10

// Plan matches a request with the model, and lists every mismatch at once. The keys in
// differing are read from the first rank that has them.
func (m *Merged) Plan(r *Request, differing map[string]bool) (*Plan, error) {
	matched, err := m.match(r)
	if err != nil {
		return nil, err
	}
	// Tied tensors move once, by their last key.
	destinations, last := make([]string, len(matched)), make(map[string]int, len(matched))
	for i, at := range matched {
		destinations[i] = m.destination(r.Kind, &r.Locals[at])
		last[destinations[i]] = at
	}
	plan := &Plan{Moves: make([]Move, 0, len(last))}
	var problems Problems
	for i, at := range matched {
		local := &r.Locals[at]
		t, choice := m.byKey[local.Key], r.Choice
		if winner := last[destinations[i]]; winner != at {
			if r.Kind == wire.Read {
				plan.compareTied(m, local.Key, r.Locals[winner].Key)
			}
			continue
		}
		if r.Kind == wire.Read && !t.Placed && len(t.Shards) > 1 {
			plan.compareRanks(local.Key, t)
			if differing[local.Key] || shard.Elements(t.Shape)*t.ItemSize < spreadSize {
				choice = shard.Choice{}
			}
		}
		copies, err := shard.Copies(r.Kind, &t.Tensor, &local.Local, choice)
		if err != nil {
			problems.Add(local.Key, "%v", err)
		}
		plan.Moves = append(plan.Moves, Move{at, copies, r.Kind == wire.Write && t.Aliased})
	}
	return plan, problems.Err(CannotTransfer)
}

// The headings of errors.
const (
	Mismatch       = "the state dicts do not match"
	CannotTransfer = "cannot transfer the state dict"
)

// match returns the places of the request's tensors that the model has, in the model's order.
func (m *Merged) match(r *Request) (matched []int, err error) {
	var problems Problems
	places := make(map[string]int, len(r.Locals))
	for at := range r.Locals {
		key := r.Locals[at].Key
		if _, twice := places[key]; twice {
			problems.Add(key, "is there twice")
		} else if r.Strict && m.byKey[key] == nil {
			problems.Add(key, "missing in the owner")
		}
		places[key] = at
	}
	for _, key := range m.Keys {
		at, ok := places[key]
		if !ok {
			if r.Strict {
				problems.Add(key, "missing here")
			}
			continue
		}
		local, t := &r.Locals[at], m.byKey[key]
		if !slices.Equal(local.Shape(), t.Shape) {
			problems.Add(key, "shape %s here, %s in the owner", shard.Format(local.Shape()), shard.Format(t.Shape))
		}
		if local.DType != t.DType {
			problems.Add(key, "dtype %s here, %s in the owner", local.DType, wire.Printable(t.DType))
		}
		matched = append(matched, at)
	}
	return matched, problems.Err(Mismatch)
}

// destination is equal for two keys whose moves would write the same elements.
func (m *Merged) destination(kind wire.Kind, local *Local) string {
	var name []byte
	if kind == wire.Write {
		for _, s := range m.byKey[local.Key].Shards {
			name = appendPlace(name, &s)
		}
		return string(appendNumbers(appendNumbers(name, local.Origin), local.Layout.Shape)) + local.DType
	}
	if shard.Elements(local.Layout.Shape) == 0 { // which has no address of its own
		return "empty " + local.Key
	}
	name = wire.AppendValue(name, int64(local.Address)+local.Layout.Offset)
	for _, numbers := range [][]int64{local.Layout.Shape, local.Layout.Strides, local.Whole, local.Origin} {
		name = appendNumbers(name, numbers)
	}
	return string(name) + local.DType
}

// appendPlace names the memory of a shard.
func appendPlace(name []byte, s *wire.Shard) []byte {
	name = append(name, s.Buffer.Owner.Instance[:]...)
	name = appendNumbers(name, []int64{int64(s.Buffer.ID), int64(s.Buffer.Offset) + s.Offset})
	return appendNumbers(appendNumbers(appendNumbers(name, s.Origin), s.Shape), s.Strides)
}

func appendNumbers(name []byte, numbers []int64) []byte {
	name = append(name, byte(len(numbers)))
	for _, n := range numbers {
		name = wire.AppendValue(name, n)
	}
	return name
}

// A Comparison is of shards that should hold the same bytes.
type Comparison struct {
	Key     string
	TiedTo  string // the key that is read in place of Key, or empty if this is among ranks
	Sources []Source
}

func (p *Plan) compareRanks(key string, t *Tensor) {
	if shard.Elements(t.Shape) == 0 {
		return
	}
	sources := map[*wire.Shard]Source{}
	for i := range t.Shards {
		sources[&t.Shards[i]] = t.Sources[i]
	}
	for _, replicas := range shard.Replicas(t.Shards) {
		c := Comparison{Key: key}
		for _, s := range replicas {
			c.Sources = append(c.Sources, sources[s])
		}
		if len(c.Sources) > 1 {
			p.Comparisons = append(p.Comparisons, c)
		}
	}
}

// compareTied compares two of the owner's tensors, box by box, unless it ties them too.
func (p *Plan) compareTied(m *Merged, key, winner string) {
	a, b := m.byKey[key], m.byKey[winner]
	boxes := map[string]int{}
	for i := range slices.Backward(b.Shards) {
		boxes[shard.BoxName(&b.Shards[i])] = i
	}
	for i := range a.Shards {
		name := shard.BoxName(&a.Shards[i])
		j, ok := boxes[name]
		delete(boxes, name)
		if ok && !a.Shards[i].Empty() && string(appendPlace(nil, &a.Shards[i])) != string(appendPlace(nil, &b.Shards[j])) {
			p.Comparisons = append(p.Comparisons, Comparison{key, winner, []Source{a.Sources[i], b.Sources[j]}})
		}
	}
}

// Judge returns the keys whose ranks differ, and warnings. Entries that have no hash are passed over.
func Judge(comparisons []Comparison, hashes map[Source]uint64) (differing map[string]bool, warnings []string) {
	differing, untied := map[string]bool{}, map[string]bool{}
	var amongRanks, amongKeys Problems
	for _, c := range comparisons {
		known := slices.DeleteFunc(slices.Clone(c.Sources), func(s Source) bool { _, ok := hashes[s]; return !ok })
		at := slices.IndexFunc(known, func(s Source) bool { return hashes[s] != hashes[known[0]] })
		switch {
		case at < 0:
		case c.TiedTo == "" && !differing[c.Key]:
			differing[c.Key] = true
			amongRanks.Add(c.Key, "rank %d differs from rank %d", known[at].Rank, known[0].Rank)
		case c.TiedTo != "" && !untied[c.Key]:
			untied[c.Key] = true
			amongKeys.Add(c.Key, "is tied here to %s, whose value it gets", wire.Printable(c.TiedTo))
		}
	}
	for _, text := range []string{
		amongRanks.Text("the merged ranks hold different tensors under one key, so every reader gets the first rank's. " +
			"If they are parts of one tensor, expose each as a TensorShard"),
		amongKeys.Text("tensors that differ in the owner share their memory here"),
	} {
		if text != "" {
			warnings = append(warnings, text)
		}
	}
	return differing, warnings
}
