package rdma_test

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
)

// newPair returns two managers in this process, which meet by the memory route or by TCP.
func newPair(tb testing.TB, tcp bool) (owner, holder *rdma.Manager) {
	newManager := func() *rdma.Manager {
		m, err := rdma.NewManager(rdma.Settings{
			Host: "127.0.0.1", DisableMemoryTransport: tcp, DisableIbverbs: true, Logger: slog.New(slog.DiscardHandler),
		})
		require.NoError(tb, err)
		tb.Cleanup(func() { require.NoError(tb, m.Close(context.Background())) })
		return m
	}
	return newManager(), newManager()
}

func expose(tb testing.TB, owner *rdma.Manager, memory []byte) (rdma.Buffer, []byte) {
	buffer, err := owner.Expose(memory)
	require.NoError(tb, err)
	handle, err := buffer.MarshalBinary()
	require.NoError(tb, err)
	return buffer, handle
}

func BenchmarkParseAndTry(b *testing.B) {
	shared, err := rdma.NewShared(8)
	require.NoError(b, err)
	defer shared.Free()
	owner, holder := newPair(b, false)
	for name, memory := range map[string][]byte{"mapped": shared.Bytes(), "direct": make([]byte, 8)} {
		buffer, handle := expose(b, owner, memory)
		local := make([]byte, 8)
		require.NoError(b, holder.Write(b.Context(), buffer, local))
		b.Run(name+"/read", func(b *testing.B) {
			for b.Loop() {
				if parsed, _ := rdma.ParseBuffer(handle); !holder.TryRead(local, parsed) {
					b.Fatal("not done at the call")
				}
			}
		})
		b.Run(name+"/write", func(b *testing.B) {
			for b.Loop() {
				if parsed, _ := rdma.ParseBuffer(handle); !holder.TryWrite(parsed, local) {
					b.Fatal("not done at the call")
				}
			}
		})
	}
}

func BenchmarkParseAndAddToLargeAction(b *testing.B) {
	const count, size = 60_000, 64
	owner, holder := newPair(b, false)
	_, handle := expose(b, owner, make([]byte, size))
	memory, order := make([]byte, count*size), rand.New(rand.NewPCG(1, 1)).Perm(count)
	for b.Loop() {
		action := holder.NewAction()
		for _, i := range order {
			if parsed, _ := rdma.ParseBuffer(handle); action.Read(memory[i*size:][:size], parsed) != nil {
				b.Fatal("refused")
			}
		}
	}
	b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*count), "ns/add")
}

// BenchmarkTransfer has each kind of small transfer, above all to count its allocations.
func BenchmarkTransfer(b *testing.B) {
	for route, tcp := range map[string]bool{"memory": false, "tcp": true} {
		owner, holder := newPair(b, tcp)
		buffer, _ := expose(b, owner, make([]byte, 4096))
		signal, err := owner.NewSignal()
		require.NoError(b, err)
		versions, err := owner.NewVersions()
		require.NoError(b, err)
		ctx, local := context.Background(), make([]byte, 4096)
		action := func(err func(*rdma.Action) error) *rdma.Action {
			a := holder.NewAction()
			require.NoError(b, err(a))
			return a
		}
		read := func(a *rdma.Action) error { return a.Read(local, buffer) }
		column := rdma.Layout{ItemSize: 1, Shape: []int64{2048}, Strides: []int64{2}}
		tensor := func(a *rdma.Action) error { return a.ReadTensor(local, column, buffer, column) }
		reading, signalling := action(read), action(read)
		require.NoError(b, signalling.Signal(signal, 1))
		for name, once := range map[string]func(context.Context) error{
			"read":       func(ctx context.Context) error { return holder.Read(ctx, local, buffer) },
			"new action": func(ctx context.Context) error { return action(read).Run(ctx) },
			"new tensor": func(ctx context.Context) error { return action(tensor).Run(ctx) },
			"action":     reading.Run,
			"signal":     signalling.Run,
			"atomic":     action(func(a *rdma.Action) error { return a.FetchAdd(buffer, local, 1) }).Run,
			"strided":    action(tensor).Run,
			"version": func(ctx context.Context) error {
				_, err := reading.ReadVersion(ctx, versions)
				return err
			},
		} {
			require.NoError(b, once(ctx))
			b.Run(route+"/"+name, func(b *testing.B) {
				for b.Loop() {
					if err := once(ctx); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
