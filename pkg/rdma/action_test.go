package rdma

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
)

func BenchmarkAddToLargeAction(b *testing.B) {
	const count, size = 60_000, 64
	m, err := NewManager(Settings{})
	require.NoError(b, err)
	remote := Buffer{wire.Handle{Range: wire.Range{Size: size}, Owner: &wire.Owner{}}}
	memory, order := make([]byte, count*size), rand.New(rand.NewPCG(1, 1)).Perm(count)
	for b.Loop() {
		action := m.NewAction()
		for _, i := range order {
			if err := action.Read(memory[i*size:][:size], remote); err != nil {
				b.Fatal(err)
			}
		}
	}
	b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*count), "ns/add")
}
