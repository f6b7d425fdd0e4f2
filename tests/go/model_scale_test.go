package rdma_test

import (
	"bytes"
	"context"
	"fmt"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
)

// cost is what this whole process has spent. Unlike time on the clock, it depends little on other processes.
type cost struct {
	cpu       time.Duration
	allocated uint64
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	must(0, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func costOf(f func()) (c cost) {
	runtime.GC()
	_, c.allocated = allocationsOf(func() {
		start := cpuTime()
		f()
		c.cpu = cpuTime() - start
	})
	return c
}

var (
	// spreads are the ways that ranks share a model: each has keys of its own, a row of every key, or all of every key.
	spreads = []string{"apart", "sharded", "replicated"}
	// phases are the life of a model, in order. To read for the first time is also to compare replicas.
	phases = []string{"expose", "merge", "fetch", "plan", "read", "reread", "write", "drop"}
)

// scaledModel has small tensors, as many on each of its ranks, which are managers in this process.
type scaledModel struct {
	spread string
	ranks  []*rdma.Manager
	each   int
}

const scaledRow = 64 // bytes

func newScaledModel(t testing.TB, spread string, ranks int) *scaledModel {
	s := &scaledModel{spread: spread}
	for range ranks {
		s.ranks = append(s.ranks, newManager(t, settingsFor(routes()[0])))
	}
	return s
}

func (s *scaledModel) key(rank, i int) string {
	if s.spread != "apart" {
		rank = 0
	}
	return fmt.Sprintf("model.layers.%d.experts.%d.weight", rank, i)
}

// part returns a rank's tensors, which are filled with one byte.
func (s *scaledModel) part(rank int, fill byte) (arrays state) {
	for i := range s.each {
		a := bytesArray(s.key(rank, i), bytes.Repeat([]byte{fill}, scaledRow), 1, scaledRow)
		if s.spread == "sharded" {
			a.Value.Whole, a.Value.Origin = []int64{int64(len(s.ranks)), scaledRow}, []int64{int64(rank), 0}
		}
		arrays = append(arrays, a)
	}
	return arrays
}

func (s *scaledModel) expose(rank int, arrays state) (tensors []rdma.Named[rdma.Tensor]) {
	for _, a := range arrays {
		tensors = append(tensors, rdma.Named[rdma.Tensor]{Key: a.Key, Value: must(s.ranks[rank].ExposeTensor(a.Value))})
	}
	return tensors
}

// live takes a model of that many tensors through every phase, and returns the cost of each to its owners and its reader.
func (s *scaledModel) live(t testing.TB, reader *rdma.Manager, tensors int) map[string]cost {
	ctx, cancel := context.WithTimeout(t.Context(), 3*patience)
	defer cancel()
	s.each = tensors / len(s.ranks)
	costs, parts := map[string]cost{}, make([]state, len(s.ranks))
	owners, handles := make([]*rdma.ModelOwner, len(s.ranks)), make([][]byte, len(s.ranks))
	for rank := range parts {
		parts[rank] = s.part(rank, 0)
	}
	costs["expose"] = costOf(func() {
		for rank, m := range s.ranks {
			owners[rank] = must(m.ExposeModel(s.expose(rank, parts[rank]), rdma.ModelOptions{}))
			handles[rank] = must(owners[rank].Model().MarshalBinary())
		}
	})
	var model rdma.Model
	costs["merge"] = costOf(func() {
		var models []rdma.Model
		for _, handle := range handles {
			models = append(models, must(rdma.ParseModel(handle)))
		}
		model = must(rdma.MergeModels(models...))
	})

	for rank, owner := range owners {
		update := must(owner.StartUpdate(patience))
		require.NoError(t, update.Ready.Wait(ctx))
		update.Begin()
		require.NoError(t, owner.SetTensors(s.expose(rank, s.part(rank, 1))))
		update.End(true)
	}
	session := must(reader.OpenModel(model))
	costs["fetch"] = costOf(func() { require.NoError(t, must(session.StartRefresh(3*patience)).Wait(ctx)) })

	var local state
	for _, key := range model.Keys() {
		tensor, _ := model.Tensor(key)
		local = append(local, bytesArray(key, make([]byte, tensor.Shape()[0]*scaledRow), tensor.Shape()...))
	}
	var plan *rdma.ModelPlan
	costs["plan"] = costOf(func() { plan = must(session.PlanRead(local, rdma.PlanOptions{})) })
	defer plan.Release()
	for _, phase := range []string{"read", "reread"} {
		costs[phase] = costOf(func() { require.EqualValues(t, 1, must(plan.Run(ctx))) })
		for _, a := range local {
			require.True(t, bytes.Count(a.Value.Data, []byte{1}) == len(a.Value.Data), a.Key)
			clear(a.Value.Data)
		}
	}
	costs["write"] = costOf(func() {
		write := must(session.PlanWrite(local, rdma.PlanOptions{}))
		defer write.Release()
		require.EqualValues(t, 2, must(write.Run(ctx)))
	})
	costs["drop"] = costOf(func() {
		for _, b := range model.Buffers() {
			require.NoError(t, reader.Drop(ctx, b))
		}
	})
	return costs
}

// BenchmarkModelScale compares 100,000 tensors over 64 ranks with 10,000, by the least cost
// of each phase in its runs. It logs them, and reports the ratios of their sums.
//
//	go test ./tests/go -run '^$' -bench ModelScale -benchtime 3x
func BenchmarkModelScale(b *testing.B) {
	for _, spread := range spreads {
		b.Run(spread, func(b *testing.B) {
			s, reader := newScaledModel(b, spread, 64), newManager(b, settingsFor(routes()[0]))
			s.live(b, reader, 64) // connects
			least := map[int]map[string]cost{10_000: {}, 100_000: {}}
			for b.Loop() {
				for _, tensors := range []int{10_000, 100_000} {
					for phase, c := range s.live(b, reader, tensors) {
						if old, ok := least[tensors][phase]; ok {
							c = cost{min(c.cpu, old.cpu), min(c.allocated, old.allocated)}
						}
						least[tensors][phase] = c
					}
				}
			}
			var few, many cost
			for _, phase := range phases {
				f, m := least[10_000][phase], least[100_000][phase]
				b.Logf("%-6s  CPU %6.1f ms to %7.1f ms, %4.1f times;  allocated %5.1f MB to %6.1f MB, %4.1f times", phase,
					1e3*f.cpu.Seconds(), 1e3*m.cpu.Seconds(), float64(m.cpu)/float64(f.cpu),
					float64(f.allocated)/1e6, float64(m.allocated)/1e6, float64(m.allocated)/float64(f.allocated))
				few, many = cost{few.cpu + f.cpu, few.allocated + f.allocated}, cost{many.cpu + m.cpu, many.allocated + m.allocated}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(many.cpu)/float64(few.cpu), "CPU-ratio")
			b.ReportMetric(float64(many.allocated)/float64(few.allocated), "memory-ratio")
		})
	}
}

func TestModelAllocatesInProportionToItsTensors(t *testing.T) {
	needHostRoutes(t)
	for _, spread := range spreads {
		s, reader := newScaledModel(t, spread, 4), newManager(t, settingsFor(routes()[0]))
		few, many := s.live(t, reader, 200), s.live(t, reader, 2000)
		for _, phase := range phases {
			// Slices and maps grow in steps. A square would be a hundred times.
			assert.Less(t, many[phase].allocated, 25*few[phase].allocated, "%s, %s", spread, phase)
		}
	}
}
