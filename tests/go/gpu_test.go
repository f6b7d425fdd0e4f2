package rdma_test

import (
	"bytes"
	"context"
	"log/slog"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

// The other tests of the guarantees keep their local memory on the host. These have both
// sides on a GPU, which makes "memory" CUDA IPC, "ibverbs" GPUDirect and "tcp" staging.

func needGPU(t *testing.T) {
	if !useGPU {
		t.Skip("needs a GPU or its stand-in: see scripts/test-gpu")
	}
}

func betweenGPUs(t *testing.T, test func(r *rig)) {
	needGPU(t)
	onEachRoute(t, test)
}

func overIPC(t *testing.T, test func(r *rig)) {
	needGPU(t)
	onRoutesAmong(t, []string{"memory"}, test)
}

// gpuMemory is local memory on a GPU.
type gpuMemory struct {
	placed
	within rdma.Option
}

func (r *rig) onGPU(contents []byte) gpuMemory {
	memory := place(contents, false, true)
	backing := memory.gpu.NewBacking(memory.guarded)
	r.Cleanup(func() {
		backing.Release()
		memory.free()
	})
	return gpuMemory{memory, rdma.Within(backing)}
}

func (m gpuMemory) holds(want []byte) bool { return bytes.Equal(newGuarded(want), m.load()) }

func (r *rig) readToGPU(dst gpuMemory, b rdma.Buffer) error {
	return r.Read(r.ctx, dst.inner(), b, dst.within)
}

func (r *rig) writeFromGPU(b rdma.Buffer, src gpuMemory) error {
	return r.Write(r.ctx, b, src.inner(), src.within)
}

func TestGPUWriteHasLandedWhenItEnds(t *testing.T) {
	betweenGPUs(t, func(r *rig) {
		for _, size := range []int{8, 6 * mib} {
			b := r.owner.expose(size, 1)
			require.NoError(r, r.writeFromGPU(b, r.onGPU(pattern(size, 2))))
			require.True(r, r.owner.holds(b, pattern(size, 2)))
		}
	})
}

func TestGPUReadThatIsCancelledLeavesItsDestinationAlone(t *testing.T) {
	betweenGPUs(t, func(r *rig) {
		// Many small copies take long to queue, so that a cancel can fall among them.
		const pieces, piece, reused = 4000, 16, 2
		b, dst := r.owner.expose(2*pieces*piece, 1), r.onGPU(make([]byte, pieces*piece))
		action := r.NewAction()
		defer action.Release()
		for i := range pieces {
			require.NoError(r, action.Read(dst.inner()[i*piece:][:piece], must(b.Slice(2*i*piece, (2*i+1)*piece)), dst.within))
		}
		require.NoError(r, action.Run(r.ctx))
		cancelled := 0
		for round := 0; cancelled < 30 && round < 1000; round++ {
			transfer := must(action.Start(patience))
			transfer.Poll(time.Duration(round%10) * 100 * time.Microsecond)
			transfer.Cancel()
			err := transfer.Wait(r.ctx)
			dst.fill(reused)
			if err != nil {
				require.ErrorIs(r, err, context.Canceled)
				cancelled++
				time.Sleep(5 * time.Millisecond)
				require.True(r, dst.holds(bytes.Repeat([]byte{reused}, pieces*piece)), "the destination was written after the end")
			}
		}
		require.Positive(r, cancelled)
	})
}

// Here the roles are reversed: this process owns, and the other one holds.
func TestIPCDropWaitsForItsHolderAndThenRevokes(t *testing.T) {
	overIPC(t, func(r *rig) {
		holder, memory := r.owner, r.onGPU(pattern(100, 1))
		b := must(r.Expose(memory.inner(), rdma.OnGPU(memory.gpu)))
		do := func(kind string) (o Outcome) {
			holder.call("Do", Step{Kind: kind, Buffer: b, Pieces: 1, GPU: true, Seed: 2, Timeout: patience}, &o)
			return o
		}
		require.Empty(r, do("read").Message)
		holder.freeze()
		err := r.dropWithin(100*time.Millisecond, b)
		holder.resume()
		assert.ErrorIs(r, err, rdma.ErrTimeout)
		require.NoError(r, r.dropWithin(patience, b))
		assert.Equal(r, []string{"dropped"}, do("write").Kinds)
		assert.True(r, memory.holds(pattern(100, 1)))
	})
}

func TestGPUWriteNeverLandsAfterADrop(t *testing.T) {
	betweenGPUs(t, func(r *rig) {
		const size = 4096
		src := r.onGPU(pattern(size, 2))
		for range 40 {
			b, ended := r.owner.expose(size, 1), make(chan error, 1)
			require.NoError(r, r.writeFromGPU(b, src))
			go func() {
				var err error
				for err == nil {
					err = r.writeFromGPU(b, src)
				}
				ended <- err
			}()
			time.Sleep(time.Millisecond)
			r.owner.call("Drop", b, nil)
			require.ErrorIs(r, <-ended, rdma.ErrDropped)
			require.True(r, r.owner.holds(b, make([]byte, size)))
		}
	})
}

func TestIPCWriteWaitsBehindOneThatFailedOverTCP(t *testing.T) {
	overIPC(t, func(r *rig) {
		b, src := r.owner.expose(5, 1), r.onGPU([]byte("fresh"))
		byTCP := forge(r, r.owner.exposeAll(Exposure{Size: 5, Seed: 1})[0], func(h []byte) { h[routesAt] = byte(wire.TCP) })
		require.NoError(r, r.writeFromGPU(b, src))
		r.requireReads(byTCP, pattern(5, 1))
		r.owner.freeze()
		require.ErrorIs(r, must(r.StartWrite(byTCP, []byte("stale"), 20*time.Millisecond)).Wait(r.ctx), rdma.ErrTimeout)

		fresh := must(r.StartWrite(b, src.inner(), patience, src.within))
		assert.False(r, fresh.Poll(100*time.Millisecond), "overtook a write that the owner has yet to read")
		r.owner.resume()
		require.NoError(r, fresh.Wait(r.ctx))
	})
}

func TestGPUOldHandleReachesNeitherALaterBufferNorADeadOwner(t *testing.T) {
	betweenGPUs(t, func(r *rig) {
		old, local := r.owner.expose(100, 1), r.onGPU(make([]byte, 100))
		require.NoError(r, r.readToGPU(local, old))
		r.owner.call("Drop", old, nil)
		later := r.owner.expose(100, 2)
		assert.ErrorIs(r, r.writeFromGPU(old, local), rdma.ErrDropped)
		assert.True(r, r.owner.holds(later, pattern(100, 2)))

		require.NoError(r, r.readToGPU(local, later))
		r.owner.kill()
		assert.ErrorIs(r, r.readToGPU(local, later), rdma.ErrUnreachable)
	})
}

func TestGPUOwnerEnforcesKeyBoundsAndAccess(t *testing.T) {
	betweenGPUs(t, func(r *rig) {
		b := r.owner.exposeAll(Exposure{Size: 100, Seed: 1, ReadOnly: true, GPU: true})[0]
		local := r.onGPU(make([]byte, 100))
		assert.ErrorContains(r, r.writeFromGPU(forge(r, b, func(h []byte) { h[accessAt] = 3 }), local), "read-only")
		assert.ErrorIs(r, r.readToGPU(local, forge(r, b, func(h []byte) { h[keyAt]++ })), rdma.ErrDropped)
		assert.ErrorContains(r, r.readToGPU(local, forge(r, b, func(h []byte) { h[offsetAt]++ })), "outside the buffer")
		assert.True(r, local.holds(make([]byte, 100)))
		assert.True(r, r.owner.holds(b, pattern(100, 1)))
	})
}

func TestGPUFailureSpoilsNothingElse(t *testing.T) {
	betweenGPUs(t, func(r *rig) {
		buffers, local := r.owner.exposeAll(Exposure{Size: 64, Count: 3, GPU: true}), r.onGPU(make([]byte, 3*64))
		r.owner.call("Drop", buffers[1], nil)
		action := r.NewAction()
		defer action.Release()
		for i, b := range buffers {
			require.NoError(r, action.Read(local.inner()[i*64:][:64], b, local.within))
		}
		require.ErrorContains(r, action.Run(r.ctx), "1 of 3 operations failed:\n  operation 1,")
		assert.True(r, local.holds(bytes.Join([][]byte{pattern(64, 0), make([]byte, 64), pattern(64, 2)}, nil)))
	})
}

func TestGPURoutesPollNothingAtRest(t *testing.T) {
	needGPU(t)
	if os.Getenv("RDMA_TEST_STANDINS") == "" {
		t.Skip("needs the stand-ins, since a real driver has threads of its own")
	}
	// All the routes rest at the same time.
	var all []*process
	for _, route := range routes() {
		owner, holder := startProcess(t, route), startProcess(t, route)
		// A holder that frees memory which a NIC has used watches its segment for a while.
		holder.call("Repeat", Repetition{Buffer: owner.expose(mib, 1), Rounds: 2, GPU: true, Keep: true}, nil)
		all = append(all, owner, holder)
	}
	requireRest(t, all...)
}

func TestGPURoutesGrowNeitherSideWithTheOperationsDone(t *testing.T) {
	betweenGPUs(t, func(r *rig) { r.requireNoGrowth(Repetition{Buffer: r.owner.expose(64, 1), GPU: true}) })
}

func TestGPURouteIsNamedInTheLog(t *testing.T) {
	betweenGPUs(t, func(r *rig) {
		var log bytes.Buffer
		settings := settingsFor(r.route)
		settings.Logger = slog.New(slog.NewTextHandler(&log, nil))
		b, dst := r.owner.expose(8, 1), r.onGPU(make([]byte, 8))
		require.NoError(r, newManager(r, settings).Read(r.ctx, dst.inner(), b, dst.within))
		name := strings.Replace(r.transport(), "tcp", "staging", 1)
		if os.Getenv("RDMA_TEST_STANDINS") == "" { // a real host may lack the direct way
			name += "|staging"
		}
		assert.Regexp(r, "using ("+name+") to reach GPU 0 of "+regexp.QuoteMeta(b.Owner())+" from GPU 0", log.String())
	})
}
