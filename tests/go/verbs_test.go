//go:build guest

// These tests change the devices of the guest that tools/rxe-vm makes, and run only there.

package rdma_test

import (
	"bytes"
	"log/slog"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
	"monarch_rdma/pkg/verbs"
)

func shell(t testing.TB, script string) string {
	host, _ := os.Hostname()
	require.Equal(t, "rxe-vm", host, "this would change a real host's network")
	out, err := exec.Command("sh", "-ec", script).CombinedOutput()
	require.NoError(t, err, "%s", out)
	return string(out)
}

// packetsDuring returns how many packets rxe0 and rxe1 sent.
func packetsDuring(t testing.TB, f func()) (sent [2]int) {
	count := func(sign int) {
		time.Sleep(20 * time.Millisecond) // the kernel caches counters
		for i := range sent {
			text, err := os.ReadFile("/sys/class/infiniband/rxe" + strconv.Itoa(i) + "/ports/1/hw_counters/sent_pkts")
			require.NoError(t, err)
			n, _ := strconv.Atoi(strings.TrimSpace(string(text)))
			sent[i] += sign * n
		}
	}
	count(-1)
	f()
	count(1)
	return sent
}

type sharedLog struct {
	sync.Mutex
	lines strings.Builder
}

func (l *sharedLog) Write(p []byte) (int, error) {
	l.Lock()
	defer l.Unlock()
	return l.lines.Write(p)
}

func (l *sharedLog) String() string {
	l.Lock()
	defer l.Unlock()
	return l.lines.String()
}

// verbsRig allows the TCP fallback, and takes settings for the owner's environment.
func verbsRig(t *testing.T, env ...string) (*rig, *sharedLog) {
	log, settings := new(sharedLog), settingsFor("ibverbs")
	settings.DisableTCPFallback, settings.Logger = false, slog.New(slog.NewTextHandler(log, nil))
	owner := startProcess(t, "ibverbs", append(env, "MONARCH_RDMA_ALLOW_TCP_FALLBACK=1")...)
	return &rig{t, newManager(t, settings), t.Context(), "ibverbs", owner}, log
}

func TestVerbsStripesLargeOperationsOverBothDevices(t *testing.T) {
	r, _ := verbsRig(t)
	require.Equal(t, "ibverbs", r.Backend())
	b := r.owner.expose(16*mib, 1)
	read := func() { r.requireReads(b, pattern(16*mib, 1)) }
	sent := packetsDuring(t, read)
	assert.Greater(t, min(sent[0], sent[1]), 1000, "of 4,096 packets")

	r.set("rdma_max_nics_per_buffer", "1")
	sent = packetsDuring(t, read)
	assert.Zero(t, min(sent[0], sent[1]))
	assert.Greater(t, max(sent[0], sent[1]), 4096)
}

func TestVerbsCrossesFromOneDeviceToTheOther(t *testing.T) {
	r, _ := verbsRig(t, "MONARCH_RDMA_IBVERBS_TARGET=nic:rxe1")
	r.set("rdma_ibverbs_target", "nic:rxe0")
	b := r.owner.expose(4*mib, 1)
	assert.Greater(t, packetsDuring(t, func() { r.requireReads(b, pattern(4*mib, 1)) })[1], 1024)
	assert.Greater(t, packetsDuring(t, func() { require.NoError(t, r.Write(r.ctx, b, pattern(4*mib, 2))) })[0], 1024)
	assert.True(t, r.owner.holds(b, pattern(4*mib, 2)))

	s := r.Settings()
	s.IbverbsTarget = "nic:mlx5_0"
	assert.ErrorContains(t, r.Configure(s), `no NIC "mlx5_0", only rxe0, rxe1`)

	r.set("rdma_peer_device_affinity", "match_name")
	r.route = "tcp"
	r.requireRoute(b)
}

func TestVerbsCarriesOnWhenOneDeviceGoesDown(t *testing.T) {
	r, _ := verbsRig(t, "MONARCH_RDMA_GID_INDEX=1")
	r.set("rdma_gid_index", "1")
	r.set("rdma_allow_tcp_fallback", "false")
	const size = 48 * mib
	b, want := r.owner.expose(size, 1), pattern(size, 2)
	r.requireReads(b, pattern(size, 1))
	transfer, err := r.StartWrite(b, want, patience)
	require.NoError(t, err)
	shell(t, "ip address del 192.0.2.2/24 dev veth1")
	defer shell(t, "ip address add 192.0.2.2/24 dev veth1; sleep 1")
	require.NoError(t, transfer.Wait(r.ctx))
	assert.True(t, r.owner.holds(b, want))
	sent := packetsDuring(t, func() { r.requireReads(b, want) })
	assert.Greater(t, sent[0], size/4096)
	assert.Zero(t, sent[1])
}

func TestVerbsFallsBackWhileThePortsAreDownAndThenReturns(t *testing.T) {
	r, log := verbsRig(t)
	b := r.owner.expose(mib, 1)
	r.requireRoute(b)
	func() {
		shell(t, "ip link set veth1 down; sleep 0.5")
		defer shell(t, "ip link set veth1 up; sleep 1")
		r.requireReads(b, pattern(mib, 1))
		assert.Regexp(t, `WARN.*using tcp.*rxe0: its port is down`, log.String())
		assert.Equal(t, "tcp", newManager(t, rdma.Settings{}).Backend())
	}()
	require.Eventually(t, func() bool {
		route, _ := r.Transport(r.ctx, b)
		return route == "ibverbs"
	}, patience, 100*time.Millisecond)
}

func TestVerbsWithNoFallbackResumesWhenTheLinkComesBack(t *testing.T) {
	r, _ := verbsRig(t)
	r.set("rdma_allow_tcp_fallback", "false")
	const size = 32 * mib
	b, want := r.owner.expose(size, 1), pattern(size, 2)
	r.requireReads(b, pattern(size, 1))
	transfer, err := r.StartWrite(b, want, patience)
	require.NoError(t, err)
	shell(t, "ip link set veth1 down; sleep 3; ip link set veth1 up")
	require.NoError(t, transfer.Wait(r.ctx))
	assert.True(t, r.owner.holds(b, want))
}

func TestVerbsIsAvoidedWhenEitherSideEncrypts(t *testing.T) {
	plain, _ := verbsRig(t, "MONARCH_RDMA_ENCRYPT=1")
	plain.route = "tcp"
	plain.requireRoute(plain.owner.expose(8, 1))
	encrypting, _ := verbsRig(t)
	encrypting.set("rdma_encrypt", "1")
	encrypting.route = "tcp"
	encrypting.requireRoute(encrypting.owner.expose(8, 1))
}

func TestVerbsPathThatSwallowsPacketsFailsItsProbe(t *testing.T) {
	r, log := verbsRig(t, "MONARCH_RDMA_IBVERBS_TARGET=nic:rxe1")
	r.set("rdma_ibverbs_target", "nic:rxe0")
	shell(t, "echo 0 | tee /proc/sys/net/ipv4/conf/*/accept_local")
	defer shell(t, "echo 1 >/proc/sys/net/ipv4/conf/all/accept_local; ip neighbour flush all")
	r.requireReads(r.owner.expose(8, 1), pattern(8, 1))
	assert.Regexp(t, `WARN.*using tcp.*rxe0 to rxe1: `, log.String())
}

func TestVerbsMemoryThatCannotBeLockedFallsBackAloneAndNamesUlimit(t *testing.T) {
	r, log := verbsRig(t)
	r.owner.call("LimitLockedMemory", uint64(mib), nil)
	small, large := r.owner.expose(100<<10, 1), r.owner.expose(2*mib, 1)
	r.requireReads(large, pattern(2*mib, 1))
	assert.Regexp(t, `WARN.*using tcp.*owner's memory cannot be registered.*ulimit -l`, log.String())

	r.set("rdma_allow_tcp_fallback", "false")
	r.requireReads(small, pattern(100<<10, 1))
	err := r.Read(r.ctx, make([]byte, 2*mib), large)
	assert.ErrorIs(t, err, rdma.ErrUnavailable)
	assert.ErrorContains(t, err, "ulimit -l")
}

func TestVerbsNamesTheSideWithoutADevice(t *testing.T) {
	r := &rig{t, newManager(t, settingsFor("ibverbs")), t.Context(), "ibverbs", startProcess(t, "tcp")}
	err := r.Read(r.ctx, make([]byte, 8), r.owner.expose(8, 1))
	assert.ErrorIs(t, err, rdma.ErrUnavailable)
	assert.Regexp(t, `ibverbs: the owner has no RDMA device.*tcp: this process has it off`, err)
}

func TestVerbsOneActionMixesAllThreeRoutes(t *testing.T) {
	m := newManager(t, rdma.Settings{Host: "127.0.0.1", Logger: slog.New(slog.DiscardHandler)})
	action, local := m.NewAction(), make([]byte, 3*mib)
	var want []byte
	for i, route := range []string{"memory", "ibverbs", "tcp"} {
		b := startProcess(t, route).expose(mib, uint64(i))
		(&rig{T: t, Manager: m, ctx: t.Context(), route: route}).requireRoute(b)
		require.NoError(t, action.Read(local[i*mib:][:mib], b))
		want = append(want, pattern(mib, uint64(i))...)
	}
	require.NoError(t, action.Run(t.Context()))
	assert.True(t, bytes.Equal(want, local))
}

func regions(t testing.TB) int { return strings.Count(shell(t, "rdma resource show mr"), "\n") }

func TestVerbsCachedKeyNeverReachesALaterBuffer(t *testing.T) {
	r, _ := verbsRig(t)
	old := r.owner.expose(64, 1)
	r.requireReads(old, pattern(64, 1))
	before := regions(t)
	r.owner.call("Drop", old, nil)
	assert.Equal(t, before-1, regions(t))

	// Another holder has the owner register many more, so that any recycling of keys has its chance.
	later, other := r.owner.exposeAll(Exposure{Size: 64, Count: 600, Seed: 2}), newManager(t, settingsFor("ibverbs")).NewAction()
	for _, b := range later {
		require.NoError(t, other.Read(make([]byte, 64), b))
	}
	require.NoError(t, other.Run(r.ctx))
	require.ErrorIs(t, r.Write(r.ctx, old, make([]byte, 64)), rdma.ErrDropped)
	for i, b := range later {
		require.True(t, r.owner.holds(b, pattern(64, uint64(2+i))))
	}
}

func TestVerbsStaleKeyFailsNoneOfThoseFlushedWithIt(t *testing.T) {
	r, _ := verbsRig(t)
	r.set("rdma_allow_tcp_fallback", "false")
	buffers := r.owner.exposeAll(Exposure{Size: 16, Count: 300})
	local, action := make([]byte, 300*16), r.NewAction()
	for i, b := range buffers {
		require.NoError(t, action.Write(b, local[i*16:][:16]))
	}
	require.NoError(t, action.Run(r.ctx))
	r.owner.call("Drop", buffers[7], nil)
	copy(local, pattern(len(local), 1))
	require.ErrorContains(t, action.Run(r.ctx), "1 of 300 operations failed:\n  operation 7,")
	for i, b := range buffers {
		require.Equal(t, i != 7, r.owner.holds(b, local[i*16:][:16]))
	}
}

func smallReads(t testing.TB, m *rdma.Manager, owner *process, count int) (*rdma.Action, []byte) {
	local, action := make([]byte, count*64), m.NewAction()
	for i, b := range owner.exposeAll(Exposure{Size: 64, Count: count}) {
		require.NoError(t, action.Read(local[i*64:][:64], b))
	}
	require.NoError(t, action.Run(t.Context()))
	return action, local
}

func TestVerbsSecondRunRegistersNothingAndNeedsNoOwner(t *testing.T) {
	r, _ := verbsRig(t)
	const count = 5000 // more than the queue holds, and than one request resolves
	action, local := smallReads(t, r.Manager, r.owner, count)
	clear(local)
	before := verbs.Registrations()
	r.owner.freeze()
	require.NoError(t, action.Run(r.ctx))
	assert.Equal(t, before, verbs.Registrations())
	for i := range count {
		require.Equal(t, pattern(64, uint64(i)), local[i*64:][:64])
	}

	held := regions(t)
	action.Release()
	assert.Equal(t, held-count, regions(t))
}

func TestVerbsViewsOfOneBackingRegisterOnce(t *testing.T) {
	r, _ := verbsRig(t)
	b, memory := r.owner.expose(100, 1), make([]byte, 1000)
	r.requireReads(b, pattern(100, 1))
	backing, before, held := rdma.NewBacking(memory), verbs.Registrations(), regions(t)
	for at := 0; at < len(memory); at += 100 {
		require.NoError(t, r.Read(r.ctx, memory[at:][:100], b, rdma.Within(backing)))
		require.NoError(t, r.Write(r.ctx, b, memory[at:][:100], rdma.Within(backing)))
	}
	assert.Equal(t, bytes.Repeat(pattern(100, 1), 10), memory)
	assert.Equal(t, before+1, verbs.Registrations())
	backing.Release()
	assert.Equal(t, held, regions(t))
	assert.ErrorIs(t, r.Read(r.ctx, make([]byte, 100), b, rdma.Within(backing)), rdma.ErrInvalid)
}

func TestVerbsFreesEverythingOnClose(t *testing.T) {
	count := func() string { return shell(t, "rdma resource show") }
	before := count()
	t.Run("use", func(t *testing.T) {
		r, _ := verbsRig(t)
		own, err := r.Expose(pattern(mib, 1))
		require.NoError(t, err)
		r.requireReads(own, pattern(mib, 1))
		r.requireReads(r.owner.expose(mib, 2), pattern(mib, 2))
		require.NotEqual(t, before, count())
	})
	require.Eventually(t, func() bool { return count() == before }, patience, 100*time.Millisecond)
}

func BenchmarkVerbsThousandSmallReads(b *testing.B) {
	action, _ := smallReads(b, newManager(b, settingsFor("ibverbs")), startProcess(b, "ibverbs"), 1000)
	b.ReportAllocs()
	calls := runtime.NumCgoCall()
	for b.Loop() {
		require.NoError(b, action.Run(b.Context()))
	}
	b.ReportMetric(float64(runtime.NumCgoCall()-calls)/float64(b.N), "cgo-calls/op")
}
