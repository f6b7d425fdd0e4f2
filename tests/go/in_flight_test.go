package rdma_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
)

func TestStuckRunIsSeenAndItsCancelSaysHowFarItGot(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		stuck := startProcess(r, r.route)
		near, far := r.owner.expose(mib, 1), stuck.expose(100, 2)
		stuck.freeze()
		action, dst := r.NewAction(), make([]byte, mib+100)
		defer action.Release()
		require.NoError(r, action.Read(dst[:mib], near))
		require.NoError(r, action.Read(dst[mib:], far))
		run := must(action.Start(patience))
		require.Eventually(r, func() bool { done, _ := run.Progress(); return done == mib }, patience, time.Millisecond)

		all := r.InFlight()
		require.Len(r, all, 1)
		assert.Positive(r, all[0].Age)
		want := rdma.Activity{Operation: "read", Peer: near.Owner() + ", " + far.Owner(), Route: r.transport(), Bytes: mib + 100, Done: mib, Age: all[0].Age}
		assert.Equal(r, want, all[0])

		run.Cancel()
		err := run.Wait(r.ctx)
		assert.ErrorIs(r, err, context.Canceled)
		assert.ErrorContains(r, err, fmt.Sprintf("cancelled at %d of %d bytes", mib, mib+100))
		assert.Empty(r, r.InFlight())

		soon, stop := context.WithTimeout(r.ctx, time.Millisecond)
		defer stop()
		assert.ErrorContains(r, must(r.StartRead(dst, far, patience)).Wait(soon), "deadline exceeded at 0 of 100 bytes")
	})
}

func TestOwnerSeesWhoIsInsideItsBuffer(t *testing.T) {
	onRoutes(t, slices.DeleteFunc(routesAndMapped(), func(route string) bool { return route == "ibverbs" || useGPU }), func(r *rig) {
		const size = 8 * mib
		b := must(r.Expose(r.offHeap(size)))
		r.owner.call("HammerWrites", b, nil)
		var seen rdma.Activity
		require.Eventually(r, func() bool {
			all := r.InFlight()
			at := slices.IndexFunc(all, func(a rdma.Activity) bool { return a.Bytes > 0 })
			if at >= 0 {
				seen = all[at]
			}
			return at >= 0
		}, patience, time.Millisecond)

		assert.Equal(r, []any{true, "write", r.transport()}, []any{seen.Incoming, seen.Operation, seen.Route})
		if r.transport() == "memory" {
			assert.Equal(r, fmt.Sprint("pid ", r.owner.cmd.Process.Pid), seen.Peer)
		} else {
			assert.Regexp(r, `^127\.0\.0\.1:\d+$`, seen.Peer)
		}
		r.owner.kill()
		require.Eventually(r, func() bool { return len(r.InFlight()) == 0 }, patience, time.Millisecond)
	})
}
