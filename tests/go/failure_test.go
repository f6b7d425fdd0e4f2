package rdma_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

func TestKilledOwnerIsUnreachable(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		b, dst := r.owner.expose(16*mib, 1), make([]byte, 16*mib)
		r.requireReads(b, pattern(16*mib, 1))
		transfer, err := r.StartRead(dst, b, patience)
		require.NoError(r, err)
		r.owner.kill()
		if err := transfer.Wait(r.ctx); err != nil {
			assert.ErrorIs(r, err, rdma.ErrUnreachable)
		}
		if r.route == "mapped" { // the mapping outlasts its owner, until the holder has seen the socket close
			require.Eventually(r, func() bool { return r.Write(r.ctx, b, dst[:8]) != nil }, patience, time.Millisecond)
		}
		assert.ErrorIs(r, r.Write(r.ctx, b, dst[:8]), rdma.ErrUnreachable)
		assert.ErrorIs(r, r.Read(r.ctx, dst, b), rdma.ErrUnreachable)
	})
}

func TestNewProcessOnTheSamePortIsNotTheOwner(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		env := "MONARCH_RDMA_PORT=" + freePort(r)
		first := startProcess(r, r.route, env)
		old := first.expose(8, 1)
		r.requireReads(old, pattern(8, 1))
		first.kill()
		second := startProcess(r, r.route, env)
		current := second.expose(8, 2)

		err := r.Write(r.ctx, old, []byte("mistaken"))
		assert.ErrorIs(r, err, rdma.ErrUnreachable)
		assert.ErrorContains(r, err, "is another process")
		r.requireReads(current, pattern(8, 2))
	})
}

func freePort(t testing.TB) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	require.NoError(t, l.Close())
	return strconv.Itoa(l.Addr().(*net.TCPAddr).Port)
}

func TestTimedOutReadLeavesItsDestinationAlone(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		for _, size := range []int{8, 900 << 10, 24 * mib} {
			b, dst := r.owner.expose(size, 1), make([]byte, size)
			r.requireReads(b, pattern(size, 1))
			r.owner.freeze()
			transfer, err := r.StartRead(dst, b, time.Millisecond)
			require.NoError(r, err)
			if err := transfer.Wait(r.ctx); err != nil || !r.oneSided() {
				require.ErrorIs(r, err, rdma.ErrTimeout)
			}
			clear(dst)
			r.owner.resume()
			r.requireReads(b, pattern(size, 1))
			assert.True(r, bytes.Equal(make([]byte, size), dst))
		}
	})
}

func TestTimedOutWriteNeverLandsLate(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		for _, size := range []int{8, 50 << 10, 900 << 10, 24 * mib} {
			b := r.owner.expose(size, 1)
			require.NoError(r, r.Write(r.ctx, b, pattern(size, 1)))
			r.owner.freeze()
			transfer, err := r.StartWrite(b, pattern(size, 2), 2*time.Millisecond)
			require.NoError(r, err)
			if err := transfer.Wait(r.ctx); err != nil || !r.oneSided() {
				require.ErrorIs(r, err, rdma.ErrTimeout)
			}
			later, err := r.StartWrite(b, pattern(size, 3), patience)
			require.NoError(r, err)
			r.owner.resume()
			require.NoError(r, later.Wait(r.ctx))
			time.Sleep(30 * time.Millisecond)
			require.True(r, r.owner.holds(b, pattern(size, 3)), "size %d", size)
		}
	})
}

func TestFailedWriteFencesTheOtherRoutesToo(t *testing.T) {
	onRoutesAmong(t, []string{"relay", "tcp", "tls"}, func(r *rig) {
		r.set("rdma_disable_memory_transport", "false")
		owner := startProcess(r, "memory", "MONARCH_RDMA_ENCRYPT="+strconv.FormatBool(r.route == "tls"))
		only := map[string]wire.Routes{"relay": wire.Relay, "tcp": wire.TCP, "tls": wire.TCP}[r.route]
		// The later write would need nothing of the owner: it is a direct copy, or one to mapped memory.
		for _, shared := range []bool{false, true} {
			b := owner.exposeAll(Exposure{Size: 5, Seed: 1, Shared: shared})[0]
			bySocket := forge(r, b, func(h []byte) { h[routesAt] = byte(only) })
			r.requireReads(b, pattern(5, 1))
			r.requireReads(bySocket, pattern(5, 1))
			owner.freeze()
			stale, err := r.StartWrite(bySocket, []byte("stale"), 20*time.Millisecond)
			require.NoError(r, err)
			require.ErrorIs(r, stale.Wait(r.ctx), rdma.ErrTimeout)

			fresh, err := r.StartWrite(b, []byte("fresh"), patience)
			require.NoError(r, err)
			require.False(r, fresh.Poll(100*time.Millisecond), "overtook a write that the owner has yet to read")
			owner.resume()
			require.NoError(r, fresh.Wait(r.ctx))
			assert.True(r, owner.holds(b, []byte("fresh")))
		}
	})
}

// A device may still deliver what a destroyed queue pair had sent, until the owner has ended its own.
func TestCancelledWriteOverIbverbsFencesTheOtherRoutesToo(t *testing.T) {
	onRoutesAmong(t, []string{"ibverbs"}, func(r *rig) {
		const size = 32 * mib
		owner, src := startProcess(r, r.route, "MONARCH_RDMA_DISABLE_MEMORY_TRANSPORT=0"), r.offHeap(size)
		b, backing := owner.exposeAll(Exposure{Size: size})[0], rdma.NewBacking(src)
		defer backing.Release()
		r.set("rdma_disable_memory_transport", "false")
		require.NoError(r, r.Write(r.ctx, b, src[:8]))
		r.set("rdma_disable_memory_transport", "true")
		require.NoError(r, r.Write(r.ctx, b, src, rdma.Within(backing)))
		owner.freeze()
		var err error
		for tries := 0; err == nil && tries < 100; tries++ { // it may be done before it can be cancelled
			stale := must(r.StartWrite(b, src, patience, rdma.Within(backing)))
			stale.Cancel()
			err = stale.Wait(r.ctx)
		}
		require.ErrorIs(r, err, context.Canceled)

		r.set("rdma_disable_memory_transport", "false")
		fresh := must(r.StartWrite(b, []byte("fresh"), patience))
		// A real device may have completed all that was posted by then, which leaves nothing to wait for.
		if overtook := fresh.Poll(100 * time.Millisecond); os.Getenv("RDMA_TEST_STANDINS") != "" {
			require.False(r, overtook, "overtook a write that may still be in the network")
		}
		owner.resume()
		require.NoError(r, fresh.Wait(r.ctx))
		r.requireReads(must(b.Slice(0, 5)), []byte("fresh"))
	})
}

func TestOneTimeoutSpoilsNoOtherOperation(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		healthy := startProcess(r, r.route).expose(8, 2)
		for _, size := range []int{8, 6 * mib} {
			b, dst := r.owner.expose(size, 1), make([]byte, size)
			r.requireReads(b, pattern(size, 1))
			r.owner.freeze()
			patient, err := r.StartRead(dst, b, patience)
			require.NoError(r, err)
			hasty, err := r.StartWrite(b, pattern(size, 1), time.Millisecond)
			require.NoError(r, err)
			<-hasty.Done()
			r.requireReads(healthy, pattern(8, 2))
			r.owner.resume()
			require.NoError(r, patient.Wait(r.ctx))
			assert.True(r, bytes.Equal(pattern(size, 1), dst))
		}
	})
}

// pastTheEndOfAFile returns memory that has an address and no pages.
func pastTheEndOfAFile(t testing.TB, size int) []byte {
	file, err := unix.MemfdCreate("empty", unix.MFD_CLOEXEC)
	require.NoError(t, err)
	mapped, err := unix.Mmap(file, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, errors.Join(err, unix.Close(file)))
	t.Cleanup(func() { _ = unix.Munmap(mapped) })
	return mapped
}

func TestBadLocalMemoryFailsAlone(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		const size = 8192
		hole := pastTheEndOfAFile(r, size)
		buffers := r.owner.exposeAll(Exposure{Size: size, Count: 3})
		local := [][]byte{make([]byte, size), hole, make([]byte, size)}
		reads, writes := r.NewAction(), r.NewAction()
		for i, b := range buffers {
			require.NoError(r, reads.Read(local[i], b))
			require.NoError(r, writes.Write(buffers[2-i], local[i]))
		}
		for _, action := range []*rdma.Action{reads, writes} {
			err := action.Run(r.ctx)
			require.ErrorContains(r, err, "1 of 3 operations failed:\n  operation 1,")
			require.ErrorContains(r, err, "local memory")
		}
		for i, b := range buffers {
			assert.True(r, r.owner.holds(b, pattern(size, uint64(2-i))))
		}
	})
}

func TestNoRouteInCommonNamesTheSide(t *testing.T) {
	r := &rig{t, newManager(t, settingsFor("tcp")), t.Context(), "tcp", startProcess(t, "tcp")}
	b, dst := r.owner.expose(8, 1), make([]byte, 8)
	r.set("rdma_allow_tcp_fallback", "false")
	err := r.Read(r.ctx, dst, b)
	assert.ErrorIs(t, err, rdma.ErrUnavailable)
	assert.ErrorContains(t, err, "tcp: this process has it off (rdma_allow_tcp_fallback)")

	r.set("rdma_allow_tcp_fallback", "true")
	r.owner.call("Set", [2]string{"rdma_allow_tcp_fallback", "false"}, nil)
	err = r.Read(r.ctx, dst, b)
	assert.ErrorIs(t, err, rdma.ErrUnavailable)
	assert.ErrorContains(t, err, "tcp: the owner has turned it off")
	assert.NoError(t, r.Drop(r.ctx, b), "control messages still go")
}

func TestRouteIsLoggedOnceWithTheReason(t *testing.T) {
	var log bytes.Buffer
	settings := settingsFor("memory")
	settings.Logger = slog.New(slog.NewTextHandler(&log, nil))
	r := &rig{t, newManager(t, settings), t.Context(), "tcp", startProcess(t, "tcp")}
	for range 3 {
		r.requireReads(r.owner.exposeAll(Exposure{Size: 8, Seed: 1})[0], pattern(8, 1))
	}
	assert.Equal(t, 1, strings.Count(log.String(), "\n"))
	assert.Regexp(t, `using tcp to reach .*memory: the owner has it off`, log.String())
}

func TestEachRouteIsNamedInTheLog(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		var log bytes.Buffer
		settings := settingsFor(r.route)
		settings.Logger = slog.New(slog.NewTextHandler(&log, nil))
		b := r.owner.exposeAll(Exposure{Size: 8})[0]
		require.NoError(r, newManager(r, settings).Read(r.ctx, make([]byte, 8), b))
		name := r.transport()
		if r.route == "relay" {
			name += ", by a relay that copies twice,"
		}
		assert.Contains(r, log.String(), "using "+name+" to reach "+b.Owner())
	})
}

func descriptors(t testing.TB) int {
	open, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(open)
}

func TestNothingGrowsWithOperationsOrOutlivesClose(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		b := r.owner.expose(mib, 1)
		small, err := b.Slice(0, 8)
		require.NoError(r, err)
		fds, goroutines := descriptors(r), runtime.NumGoroutine()
		m, dst := newManager(r, settingsFor(r.route)), make([]byte, mib)
		for range 100 {
			own, err := m.Expose(dst)
			require.NoError(r, err)
			require.NoError(r, m.Read(r.ctx, dst, b))
			require.NoError(r, m.Write(r.ctx, small, dst[:8]))
			require.NoError(r, m.Drop(r.ctx, own))
		}
		assert.Less(r, descriptors(r), fds+25)

		require.NoError(r, m.Close(context.Background()))
		require.Eventually(r, func() bool { return descriptors(r) <= fds && runtime.NumGoroutine() <= goroutines+1 }, patience, time.Millisecond)
	})
}
