package model

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/wire"
)

// vector is a local tensor of bytes.
func vector(key string, address uintptr, size int64) Local {
	return Local{key, shard.Local{DType: "uint8", Layout: shard.Layout{ItemSize: 1, Shape: []int64{size}, Strides: []int64{1}}}, address}
}

func (l Local) partOf(whole, origin int64) Local {
	l.Whole, l.Origin = []int64{whole}, []int64{origin}
	return l
}

func (l Local) as(dtype string) Local {
	l.DType = dtype
	return l
}

// tablesOf exposes each rank's tensors, in buffers that are numbered by their addresses.
func tablesOf(t testing.TB, ranks ...[]Local) (tables []*wire.Table) {
	for rank, locals := range ranks {
		owner, table := &wire.Owner{Instance: wire.Instance{byte(rank)}, PID: uint32(rank)}, new(wire.Table)
		for _, l := range locals {
			tensor, err := l.Exposed(wire.Handle{Range: wire.Range{ID: wire.BufferID(l.Address), Size: 1 << 30}, Owner: owner})
			require.NoError(t, err)
			table.Entries = append(table.Entries, wire.Entry{Key: l.Key, Tensor: tensor})
		}
		tables = append(tables, table)
	}
	return tables
}

func merge(t *testing.T, ranks ...[]Local) *Merged {
	m, err := Merge(tablesOf(t, ranks...))
	require.NoError(t, err)
	return m
}

func plan(t *testing.T, m *Merged, kind wire.Kind, locals ...Local) *Plan {
	p, err := m.Plan(&Request{Kind: kind, Locals: locals}, nil)
	require.NoError(t, err)
	return p
}

func moved(p *Plan) (locals []int) {
	for _, move := range p.Moves {
		locals = append(locals, move.Local)
	}
	return locals
}

func TestMergeKeepsTheOrderOfKeysAndTheSourceOfEachShard(t *testing.T) {
	m := merge(t, []Local{vector("b", 1, 2).partOf(5, 0), vector("a", 2, 1)}, []Local{vector("c", 1, 1), vector("b", 2, 3).partOf(5, 2)})
	assert.Equal(t, []string{"b", "a", "c"}, m.Keys)
	assert.Equal(t, []Source{{0, 0}, {1, 1}}, m.Tensor("b").Sources)
	assert.Nil(t, m.Tensor("d"))
	assert.True(t, m.SameKinds(merge(t, []Local{vector("a", 7, 1), vector("b", 8, 5), vector("c", 9, 1)})))
	assert.False(t, m.SameKinds(merge(t, []Local{vector("a", 7, 1), vector("b", 8, 6), vector("c", 9, 1)})))
	assert.False(t, m.SameKinds(merge(t, []Local{vector("a", 7, 1), vector("b", 8, 5), vector("d", 9, 1)})))
}

func TestMergeNamesEveryKeyOnWhichRanksContradictEachOther(t *testing.T) {
	_, err := Merge(tablesOf(t,
		[]Local{vector("shape", 1, 2), vector("dtype", 2, 2), vector("box", 3, 3).partOf(4, 0), vector("fine", 4, 1)},
		[]Local{vector("shape", 1, 3), vector("dtype", 2, 2).as("int8"), vector("box", 3, 2).partOf(4, 2), vector("fine", 4, 1)}))
	require.ErrorIs(t, err, fault.Invalid)
	assert.EqualError(t, err, `cannot merge:
  shape: the ranks have uint8[2] and uint8[3]
  dtype: the ranks have uint8[2] and int8[2]
  box: the ranks' shards overlap without being the same`)
}

func TestJoinTakesEachRankOnce(t *testing.T) {
	rank := func(owner byte, gate wire.BufferID) *wire.Model {
		return &wire.Model{Ranks: []wire.Rank{{Versions: wire.Handle{Range: wire.Range{ID: gate}, Owner: &wire.Owner{Instance: wire.Instance{owner}}}}}}
	}
	joined, err := Join([]*wire.Model{rank(1, 1), rank(2, 1), rank(1, 1), rank(1, 2)})
	require.NoError(t, err)
	assert.Len(t, joined.Ranks, 3)
	_, err = Join(nil)
	assert.ErrorIs(t, err, fault.Invalid)
}

func TestPlanListsEveryMismatchAtOnce(t *testing.T) {
	m := merge(t, []Local{vector("theirs", 1, 1), vector("shape", 2, 2), vector("dtype", 3, 1)})
	request := Request{Kind: wire.Read, Strict: true, Locals: []Local{
		vector("ours", 1, 1), vector("shape", 2, 3), vector("dtype", 3, 1).as("int8"), vector("shape", 4, 3),
	}}
	_, err := m.Plan(&request, nil)
	assert.EqualError(t, err, Mismatch+`:
  ours: missing in the owner
  shape: is there twice
  theirs: missing here
  shape: shape (3,) here, (2,) in the owner
  dtype: dtype int8 here, uint8 in the owner`)
	assert.Equal(t, []int{1}, moved(plan(t, m, wire.Read, vector("ours", 1, 1), vector("shape", 2, 2))))

	_, err = merge(t, []Local{vector("half", 1, 2).partOf(4, 0)}).Plan(&Request{Kind: wire.Read, Locals: []Local{vector("half", 1, 4)}}, nil)
	assert.ErrorContains(t, err, "half: this handle has only 2 of the 4")
}

func TestErrorStaysShortHoweverManyKeysAreWrong(t *testing.T) {
	var problems Problems
	for i := range maxListed + 7 {
		problems.Add(fmt.Sprint("line\nbreak", i), "is wrong")
	}
	assert.Equal(t, maxListed+1, strings.Count(problems.Text("heading"), "\n"))
	assert.ErrorContains(t, problems.Err("heading"), "and 7 more")
}

// Each side has tensors of two bytes, many of them tied, and may hold only one byte of each.
func TestMovesInOrderEndAsCopyingEveryKeyInOrderWould(t *testing.T) {
	type element struct{ buffer, at int64 }
	for seed := range uint64(500) {
		random, kind := rand.New(rand.NewPCG(seed, 0)), []wire.Kind{wire.Read, wire.Write}[seed%2]
		theirs, ours := make([]Local, 6), make([]Local, 6)
		want, got := map[element]element{}, map[element]element{}
		copyOne := func(into map[element]element, here, there element) {
			if kind == wire.Read {
				into[here] = there
			} else {
				into[there] = here
			}
		}
		for i, at := range random.Perm(6) {
			theirs[i] = vector(fmt.Sprint(i), uintptr(random.IntN(3)), 2)
			origin := random.Int64N(2)
			ours[at] = vector(fmt.Sprint(i), uintptr(random.IntN(3)), 1+random.Int64N(2-origin)).partOf(2, origin)
			for n := range ours[at].Layout.Shape[0] {
				copyOne(want, element{0, int64(ours[at].Address) + n}, element{int64(theirs[i].Address), origin + n})
			}
		}
		for _, move := range plan(t, merge(t, theirs), kind, ours...).Moves {
			c := move.Copies[0]
			for n := range c.Local.Shape[0] {
				copyOne(got, element{0, int64(ours[move.Local].Address) + c.Local.Offset + n}, element{int64(c.Buffer.ID), c.Remote.Offset + n})
			}
		}
		require.Equal(t, want, got, "seed %d", seed)
	}
}

func TestTiedTensorsMoveOnceAndAreComparedUnlessTheOwnerTiesThemToo(t *testing.T) {
	tied, untied := []Local{vector("embed", 8, 4), vector("head", 8, 4)}, []Local{vector("embed", 8, 4), vector("head", 16, 4)}
	p := plan(t, merge(t, tied), wire.Read, tied...)
	assert.Equal(t, []int{1}, moved(p))
	assert.Empty(t, p.Comparisons)
	assert.Equal(t, []int{1}, moved(plan(t, merge(t, tied), wire.Write, untied...)))
	assert.Equal(t, []int{0, 1}, moved(plan(t, merge(t, tied), wire.Read, untied...)))

	p = plan(t, merge(t, untied), wire.Read, tied...)
	require.Equal(t, []Comparison{{"embed", "head", []Source{{0, 0}, {0, 1}}}}, p.Comparisons)
	_, warnings := Judge(p.Comparisons, map[Source]uint64{{0, 0}: 1, {0, 1}: 1})
	assert.Empty(t, warnings)
	_, warnings = Judge(p.Comparisons, map[Source]uint64{{0, 0}: 1, {0, 1}: 2})
	require.Len(t, warnings, 1)
	assert.Contains(t, warnings[0], "embed: is tied here to head")
}

func TestRanksThatMayDifferAreComparedAndThenTheFirstIsRead(t *testing.T) {
	locals := []Local{vector("small", 1, 8), vector("large", 100, spreadSize), vector("placed", 1<<20, 8).partOf(8, 0), vector("empty", 0, 0)}
	m := merge(t, locals, locals, locals)
	sources := func(differing map[string]bool) (ranks []uint32, comparisons []Comparison) {
		p, err := m.Plan(&Request{Kind: wire.Read, Locals: locals, Choice: shard.Choice{Seed: 2}}, differing)
		require.NoError(t, err)
		for _, move := range p.Moves[:3] {
			ranks = append(ranks, move.Copies[0].Buffer.Owner.PID)
		}
		return ranks, p.Comparisons
	}
	ranks, comparisons := sources(nil)
	assert.Equal(t, []uint32{0, 2, 2}, ranks)
	require.Equal(t, []Comparison{{"small", "", []Source{{0, 0}, {1, 0}, {2, 0}}}, {"large", "", []Source{{0, 1}, {1, 1}, {2, 1}}}}, comparisons)

	differing, warnings := Judge(comparisons, map[Source]uint64{{0, 0}: 5, {2, 0}: 5, {0, 1}: 7, {1, 1}: 7, {2, 1}: 8})
	assert.Equal(t, map[string]bool{"large": true}, differing)
	require.Len(t, warnings, 1)
	assert.Contains(t, warnings[0], "TensorShard:\n  large: rank 2 differs from rank 0")
	ranks, _ = sources(differing)
	assert.Equal(t, []uint32{0, 0, 2}, ranks)
}

func TestUnmatchedSpeaksOnlyOfLikelyMistakes(t *testing.T) {
	for _, c := range []struct{ ours, theirs, want string }{
		{"a b", "a c", ""},
		{"", "a", ""},
		{"a module.a", "a module.a", ""},
		{"a mymodule.b", "a b", ""},
		{"x", "y", "matches no key"},
		{"a b", "a module.b", "b: the owner calls it module.b"},
		{"_orig_mod.a", "a", "_orig_mod.a: the owner calls it a"},
		{"a q.weight", "a base_model.model.q.base_layer.weight", "q.weight: the owner calls it"},
	} {
		if got := Unmatched(strings.Fields(c.ours), strings.Fields(c.theirs)); c.want == "" {
			assert.Empty(t, got, c)
		} else {
			assert.Contains(t, got, c.want)
		}
	}
}
