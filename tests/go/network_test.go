package rdma_test

import (
	"bytes"
	"context"
	"hash/crc32"
	"io"
	"net"
	"net/rpc"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

// onNetworkRoutes is onEachRoute for the routes that use a network.
func onNetworkRoutes(t *testing.T, test func(r *rig)) {
	onRoutesAmong(t, []string{"tcp", "tls", "ibverbs"}, test)
}

func TestConnectionCutAtAnyByteResumes(t *testing.T) {
	onNetworkRoutes(t, func(r *rig) {
		p, b := newProxy(r, r.owner.expose(24, 0))
		// Far enough to cover the handshake and both frames. TLS and ibverbs have more
		// to say, and are slower to say it, so they are sampled.
		last, step := 200, 1
		if r.route != "tcp" {
			last, step = map[string]int{"tls": 2400, "ibverbs": 300}[r.route], map[string]int{"tls": 37, "ibverbs": 29}[r.route]
		}
		cuts := 0
		for at := 0; at < last; at += step {
			for _, toOwner := range []bool{true, false} {
				done := p.arm(cut{toOwner: toOwner, after: at})
				fresh := &rig{r.T, newManager(r, settingsFor(r.route)), r.ctx, r.route, r.owner}
				want := pattern(24, uint64(cuts))
				require.NoError(r, fresh.Write(r.ctx, b, want), "cut at %d", at)
				fresh.requireReads(b, want)
				require.NoError(r, fresh.Close(r.ctx))
				select {
				case <-done:
					cuts++
				default:
				}
			}
		}
		assert.Greater(r, cuts, last/step)
	})
}

// Over ibverbs the payload does not pass the proxy: verbs_test.go takes its links down instead.
func TestBulkTransferSurvivesCuts(t *testing.T) {
	onRoutesAmong(t, []string{"tcp", "tls"}, func(r *rig) {
		owner := startProcess(r, r.route)
		p, b := newProxy(r, owner.expose(10*mib, 0))
		for round := 1; round <= 3; round++ {
			want := pattern(10*mib, uint64(round))
			p.arm(cut{toOwner: true, after: round * 2_500_001})
			require.NoError(r, r.Write(r.ctx, b, want))
			require.True(r, p.hasCut(), "the write was not cut")
			require.True(r, owner.holds(b, want))

			p.arm(cut{after: round * 2_500_001})
			r.requireReads(b, want)
			require.True(r, p.hasCut(), "the read was not cut")
		}
	})
}

func TestWriteDelayedInTheNetworkNeverLandsOverALaterOne(t *testing.T) {
	for _, route := range []string{"tcp", "tls"} {
		r := &rig{t, newManager(t, settingsFor(route)), t.Context(), route, startProcess(t, route)}
		p, b := newProxy(t, r.owner.expose(5, 1))
		r.requireReads(b, pattern(5, 1))
		linger := make(chan struct{})
		delivered := p.arm(cut{toOwner: true, linger: linger})
		require.NoError(t, r.Write(r.ctx, b, []byte("stale")), "resumed on a new connection")
		require.NoError(t, r.Write(r.ctx, b, []byte("fresh")))
		close(linger)
		<-delivered
		time.Sleep(50 * time.Millisecond)
		assert.True(t, r.owner.holds(b, []byte("fresh")))
	}
}

func TestRightAddressWinsAmongWrongOnes(t *testing.T) {
	onNetworkRoutes(t, func(r *rig) {
		direct := startProcess(r, r.route).expose(8, 1)
		silent := serve(r, func(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) })
		echo := serve(r, func(conn net.Conn) { _, _ = io.Copy(conn, conn) })
		another, refusing := handleOf(r, r.owner.expose(8, 2)).Owner.Local, "127.0.0.1:"+freePort(r)

		err := newManager(r, settingsFor(r.route)).Read(r.ctx, make([]byte, 8), elsewhere(r, direct, nil, another, refusing, "nonsense"))
		require.ErrorIs(r, err, rdma.ErrUnreachable)
		assert.ErrorContains(r, err, another+" is another process; "+refusing+" refused the connection; nonsense: ")
		r.requireReads(elsewhere(r, direct, nil, silent, echo, another, refusing, handleOf(r, direct).Owner.Local), pattern(8, 1))
	})
}

func TestOwnerReplacedByExecIsUnreachable(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		b := r.owner.expose(mib, 1)
		r.requireReads(b, pattern(mib, 1))
		replaced := r.owner.rpc.Go("Child.Exec", true, nil, nil)
		dst := make([]byte, mib)
		var err error
		for err == nil {
			if err = r.Read(r.ctx, dst, b); err == nil {
				require.True(r, bytes.Equal(pattern(mib, 1), dst))
			}
		}
		assert.ErrorIs(r, err, rdma.ErrUnreachable)
		assert.Empty(r, replaced.Done)
	})
}

func TestOwnerKilledAtAnyMomentOfFirstContactIsAnErrorAndNeverAHang(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		for round := range 12 {
			owner := startProcess(r, r.route)
			b, dst := owner.expose(100, 1), make([]byte, 100)
			if round == 0 {
				owner.freeze()
			}
			transfer, err := r.StartRead(dst, b, patience)
			require.NoError(r, err)
			time.Sleep(time.Duration(round*round) * 20 * time.Microsecond)
			owner.kill()
			if err := transfer.Wait(r.ctx); err != nil || round == 0 {
				require.ErrorIs(r, err, rdma.ErrUnreachable)
			} else {
				require.Equal(r, pattern(100, 1), dst)
			}
		}
	})
}

func TestHolderKilledAtAnyMomentOfFirstContactHoldsUpNoDrop(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		for round := range 12 {
			holder := startProcess(r, r.route)
			b, err := r.Expose(make([]byte, 4*mib))
			require.NoError(r, err)
			holder.expose(1, 0)
			holder.rpc.Go("Child.Hammer", b, nil, nil)
			time.Sleep(time.Duration(round*round) * 40 * time.Microsecond)
			holder.kill()
			require.NoError(r, r.Drop(r.ctx, b))
		}
	})
}

func TestThirtyTwoProcessesMakeFirstContactAtOnce(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		var all []*process
		var buffers []rdma.Buffer
		var want []uint32
		count := uint64(32)
		if testing.Short() { // every queue pair costs an emulated device dearly
			count = 10
		}
		for seed := range count {
			all = append(all, startProcess(r, r.route, "MONARCH_RDMA_MAX_NICS_PER_BUFFER=1"))
			buffers, want = append(buffers, all[seed].expose(1000, seed)), append(want, crc32.ChecksumIEEE(pattern(1000, seed)))
		}
		var calls []*rpc.Call
		for _, p := range all {
			calls = append(calls, p.rpc.Go("Child.ReadAll", buffers, new([]uint32), nil))
		}
		for _, call := range calls {
			require.NoError(r, (<-call.Done).Error)
			require.Equal(r, &want, call.Reply)
		}
	})
}

func TestSourceRefilledAfterATimeoutNeverReachesTheOwner(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		const size = 24 * mib
		b, src := r.owner.expose(size, 1), pattern(size, 1)
		require.NoError(r, r.Write(r.ctx, b, src))
		r.owner.freeze()
		brief, cancel := context.WithTimeout(r.ctx, time.Millisecond)
		defer cancel()
		if err := r.Write(brief, b, src); err != nil || !r.oneSided() {
			require.ErrorIs(r, err, rdma.ErrTimeout)
		}
		clear(src)
		r.owner.resume()
		time.Sleep(100 * time.Millisecond)
		assert.True(r, r.owner.holds(b, pattern(size, 1)))
	})
}

func TestCaptureShowsNeitherPayloadNorKeyIfEitherSideEncrypts(t *testing.T) {
	for _, c := range [][2]string{{"tcp", "tcp"}, {"tls", "tcp"}, {"tcp", "tls"}} {
		r := &rig{t, newManager(t, settingsFor(c[0])), t.Context(), "tcp", startProcess(t, c[1])}
		p, b := newProxy(t, r.owner.expose(mib, 1))
		r.requireReads(b, pattern(mib, 1))
		require.NoError(t, r.Write(r.ctx, b, pattern(mib, 2)))
		require.NoError(t, r.Drop(r.ctx, b))
		key := handleOf(t, b).Key
		for _, secret := range [][]byte{key[:], pattern(16, 1), pattern(16, 2)} {
			assert.Equal(t, c == [2]string{"tcp", "tcp"}, bytes.Contains(p.capture(), secret), "holder, owner: %v", c)
		}
	}
}

func TestNeitherSideCanBeTalkedDownToPlaintext(t *testing.T) {
	b := startProcess(t, "tls").expose(8, 1)
	h := handleOf(t, b)
	downgraded := elsewhere(t, b, func(o *wire.Owner) { o.Encrypts = false }, h.Owner.Local)
	assert.ErrorContains(t, newManager(t, settingsFor("tcp")).Read(t.Context(), make([]byte, 8), downgraded), "only encrypted")

	// One impostor knows the instance and answers in plaintext. The other has TLS, and another key.
	heard := make(chan []byte, 100)
	plaintext := serve(t, func(conn net.Conn) {
		_, _ = conn.Write((&wire.Welcome{Version: wire.Version, Instance: h.Owner.Instance}).Append(nil))
		all, _ := io.ReadAll(conn)
		heard <- all
	})
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	for _, impostor := range []string{plaintext, serveTLS(t)} {
		err := newManager(t, settingsFor("tcp")).Read(ctx, make([]byte, 8), elsewhere(t, b, nil, impostor))
		assert.ErrorContains(t, err, "is another process")
	}
	assert.False(t, bytes.Contains(<-heard, h.Key[:]))
}

func TestEncryptionCannotChangeOnceInUse(t *testing.T) {
	m := newManager(t, settingsFor("tcp"))
	require.NoError(t, m.Read(t.Context(), make([]byte, 8), startProcess(t, "tcp").expose(8, 1)))
	assert.ErrorContains(t, m.Configure(settingsFor("tls")), "rdma_encrypt can no longer take effect")
}
