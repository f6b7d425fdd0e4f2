package rdma_test

import (
	"bytes"
	"context"
	"hash/crc32"
	"log/slog"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"monarch_rdma/pkg/rdma"
)

// patience bounds a wait for something that has to happen. It measures nothing.
const patience = 2 * time.Minute

const mib = 1 << 20

// routes is those under test: RDMA_TEST_ROUTES, or all that need no device.
func routes() []string {
	if named := os.Getenv("RDMA_TEST_ROUTES"); named != "" {
		return strings.Split(named, ",")
	}
	return []string{"memory", "relay", "tcp", "tls"}
}

// routesAndMapped adds "mapped" to the routes if they include "memory". It is
// the memory route for buffers in shared memory, which the holder maps.
func routesAndMapped() []string {
	if slices.Contains(routes(), "memory") && !useGPU {
		return append(routes(), "mapped")
	}
	return routes()
}

func settingsFor(route string) rdma.Settings {
	return rdma.Settings{
		Host:                   "127.0.0.1",
		DisableMemoryTransport: route != "memory" && route != "mapped" && route != "relay",
		DisableIbverbs:         route != "ibverbs",
		DisableTCPFallback:     route == "ibverbs", // so that no test passes by quietly falling back
		Encrypt:                route == "tls",
		Logger:                 slog.New(slog.DiscardHandler),
	}
}

func newManager(t testing.TB, settings rdma.Settings) *rdma.Manager {
	m, err := rdma.NewManager(settings)
	require.NoError(t, err)
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		require.NoError(t, m.Close(ctx))
	})
	return m
}

// rig is a manager in this process and an owner in another, on one route.
type rig struct {
	*testing.T
	*rdma.Manager
	ctx   context.Context
	route string
	owner *process
}

func onEachRoute(t *testing.T, test func(r *rig)) { onRoutes(t, routes(), test) }

// onEachRouteAndMapped is for the tests of the guarantees, which mapped memory keeps by code of its own.
func onEachRouteAndMapped(t *testing.T, test func(r *rig)) { onRoutes(t, routesAndMapped(), test) }

// onRoutesAmong is onEachRoute for only those that are named.
func onRoutesAmong(t *testing.T, named []string, test func(r *rig)) {
	onRoutes(t, slices.DeleteFunc(routes(), func(route string) bool { return !slices.Contains(named, route) }), test)
}

func onRoutes(t *testing.T, routes []string, test func(r *rig)) {
	if len(routes) == 0 { // or the test would pass without having run
		t.Skip("needs a route that is not in this run: see RDMA_TEST_ROUTES")
	}
	for _, route := range routes {
		t.Run(route, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 3*patience)
			defer cancel()
			r := &rig{t, newManager(t, settingsFor(route)), ctx, route, startProcess(t, route)}
			r.requireRoute(r.owner.expose(1, 0))
			test(r)
		})
	}
}

func (r *rig) Expose(data []byte, options ...rdma.ExposeOption) (rdma.Buffer, error) {
	return exposeOn(r.route, r.Manager, data, options...)
}

func (r *rig) requireRoute(b rdma.Buffer) {
	r.Helper()
	taken, err := r.Transport(r.ctx, b)
	require.NoError(r, err)
	require.Equal(r, r.transport(), taken)
}

func (r *rig) transport() string {
	return strings.NewReplacer("tls", "tcp", "relay", "memory", "mapped", "memory").Replace(r.route)
}

// oneSided reports whether transfers go on while the owner is frozen.
func (r *rig) oneSided() bool {
	return r.route == "memory" && !useGPU || r.route == "mapped" || r.route == "ibverbs"
}

// offHeap returns zeroed memory that this process can expose on the route. The race
// detector does not watch it, so a test may look at it during a transfer.
func (r *rig) offHeap(size int) []byte {
	if r.route == "mapped" {
		shared, err := rdma.NewShared(size)
		require.NoError(r, err)
		r.Cleanup(shared.Free)
		return shared.Bytes()
	}
	mapped, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(r, err)
	r.Cleanup(func() { _ = unix.Munmap(mapped) })
	return mapped
}

func (r *rig) requireReads(b rdma.Buffer, want []byte) {
	r.Helper()
	dst := newGuarded(make([]byte, len(want)))
	require.NoError(r, r.Read(r.ctx, dst.inner(), b))
	require.True(r, bytes.Equal(want, dst.inner()), "read the wrong bytes")
	require.True(r, dst.intact(), "wrote outside the destination")
}

func (r *rig) set(name, text string) {
	s := r.Settings()
	require.NoError(r, s.Set(name, text))
	require.NoError(r, r.Configure(s))
}

// forge changes a handle's bytes as a dishonest holder could. docs/formats.md has the offsets.
func forge(t testing.TB, b rdma.Buffer, change func(handle []byte)) rdma.Buffer {
	forged, err := rewrite(b, change)
	require.NoError(t, err)
	return forged
}

func rewrite(b rdma.Buffer, change func(handle []byte)) (rdma.Buffer, error) {
	handle, err := b.MarshalBinary()
	if err != nil {
		return b, err
	}
	body := handle[:len(handle)-4]
	change(body)
	sum := crc32.Checksum(body, crc32.MakeTable(crc32.Castagnoli))
	return rdma.ParseBuffer(append(body, byte(sum), byte(sum>>8), byte(sum>>16), byte(sum>>24)))
}

const (
	accessAt = 5
	routesAt = 7
	keyAt    = 16
	offsetAt = 32
)
