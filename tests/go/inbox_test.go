package rdma_test

import (
	"context"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
)

func numbered(prefix string, count int) (messages []string) {
	for i := range count {
		messages = append(messages, prefix+strconv.Itoa(i))
	}
	return messages
}

func (r *rig) notify(inbox rdma.Buffer, messages ...string) *rdma.Transfer {
	return must(notifying(r.Manager, inbox, messages...).Start(patience))
}

func TestMessageArrivesWholeAndAfterItsBatchHasLanded(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) {
		inbox := r.owner.newInbox()
		for i, size := range []int{8, 8, 70_000, mib, 5 * mib} {
			b, data := r.owner.expose(size, 0), pattern(size, uint64(i+1))
			message := string(pattern([]int{1, 0, 64 << 10, 5000, 9}[i], 7))
			action := notifying(r.Manager, inbox, message)
			require.NoError(r, action.Write(b, data))
			sending := must(action.Start(patience))
			require.Equal(r, []string{message}, r.owner.receive(inbox, 1))
			require.True(r, r.owner.holds(b, data))
			require.NoError(r, sending.Wait(r.ctx))
		}
		assert.Empty(r, r.owner.drain(inbox))
	})
}

func TestMessageIsNotDeliveredIfAnythingElseFails(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		inbox, good, gone, signal := r.owner.newInbox(), r.owner.expose(8, 0), r.owner.expose(8, 0), must(r.NewSignal())
		require.NoError(r, r.Drop(r.ctx, gone))
		require.NoError(r, r.Drop(r.ctx, signal))
		for name, add := range map[string]func(*rdma.Action) error{
			"write":  func(a *rdma.Action) error { return a.Write(gone, []byte("x")) },
			"read":   func(a *rdma.Action) error { return a.Read(make([]byte, 8), gone) },
			"atomic": func(a *rdma.Action) error { return a.FetchAdd(gone, make([]byte, 8), 1) },
			"signal": func(a *rdma.Action) error { return a.Signal(signal, 1) },
		} {
			action := notifying(r.Manager, inbox, name)
			require.NoError(r, action.Write(good, []byte("x")))
			require.NoError(r, add(action))
			require.ErrorIs(r, action.Run(r.ctx), rdma.ErrDropped)
		}
		require.NoError(r, r.notify(inbox, "only this").Wait(r.ctx))
		assert.Equal(r, []string{"only this"}, r.owner.drain(inbox))
	})
}

func TestMessagesKeepTheOrderInWhichTheirRunsStarted(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		inbox, data := r.owner.newInbox(), make([]byte, 2*mib)
		senders := map[string]*rdma.Manager{"a": r.Manager, "b": newManager(r, settingsFor(r.route))}
		const count = 3 * inboxCapacity / 5 // so that they wait for room too
		var runs []*rdma.Transfer
		for name, m := range senders {
			for i, message := range numbered(name, count) {
				action := notifying(m, inbox, message)
				if i%200 < 3 { // later runs have less to do first
					size := len(data) >> (i % 200 * 8)
					require.NoError(r, action.Write(r.owner.expose(size, 0), data[:size]))
				}
				runs = append(runs, must(action.Start(patience)))
			}
		}
		got := r.owner.receive(inbox, 2*count)
		for name := range senders {
			own := slices.DeleteFunc(slices.Clone(got), func(m string) bool { return !strings.HasPrefix(m, name) })
			require.Equal(r, numbered(name, count), own)
		}
		for _, run := range runs {
			require.NoError(r, run.Wait(r.ctx))
		}
	})
}

func TestFullInboxHoldsUpOnlyItsSendersUntilThereIsRoomOrADrop(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		full, other, b := r.owner.newInbox(), r.owner.newInbox(), r.owner.expose(8, 1)
		require.NoError(r, r.notify(full, numbered("", inboxCapacity)...).Wait(r.ctx))
		late := must(notifying(r.Manager, full, "late").Start(100 * time.Millisecond))
		require.ErrorIs(r, late.Wait(r.ctx), rdma.ErrTimeout)

		action := notifying(r.Manager, full, "first")
		require.NoError(r, action.Write(b, pattern(8, 2)))
		first, second := must(action.Start(patience)), r.notify(full, "second")
		require.Eventually(r, func() bool { done, _ := first.Progress(); return done >= 8 }, patience, time.Millisecond)
		require.True(r, r.owner.holds(b, pattern(8, 2)))
		require.NoError(r, r.notify(other, "passes").Wait(r.ctx))
		r.requireReads(b, pattern(8, 2))
		r.fetchAdd(b, 0)
		require.NoError(r, r.Drop(r.ctx, b))
		require.False(r, first.Ended())

		require.Equal(r, []string{"0"}, r.owner.receive(full, 1))
		require.NoError(r, first.Wait(r.ctx))
		require.False(r, second.Poll(10*time.Millisecond))
		require.Equal(r, append(numbered("", inboxCapacity)[1:], "first", "second"), r.owner.receive(full, inboxCapacity+1))

		blocked := r.notify(full, make([]string, inboxCapacity+1)...)
		behind := r.notify(full, "")
		require.False(r, blocked.Poll(100*time.Millisecond))
		require.NoError(r, r.Drop(r.ctx, full))
		assert.ErrorIs(r, blocked.Wait(r.ctx), rdma.ErrDropped)
		assert.ErrorIs(r, behind.Wait(r.ctx), rdma.ErrDropped)
	})
}

func TestSenderThatWaitsForRoomLearnsOfTheOwnersDeath(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		inbox := r.owner.newInbox()
		r.owner.call("FillAndWait", inbox, nil)
		waiting := r.notify(inbox, "x")
		require.False(r, waiting.Poll(20*time.Millisecond))
		r.owner.kill()
		assert.ErrorIs(r, waiting.Wait(r.ctx), rdma.ErrUnreachable)
	})
}

func TestMessageIsDeliveredOnceWhereverItsConnectionIsCut(t *testing.T) {
	onNetworkRoutes(t, func(r *rig) {
		owner := startProcess(r, r.route)
		inbox := owner.newInbox()
		p, proxied := newProxy(r, inbox)
		require.NoError(r, r.notify(proxied, "connects").Wait(r.ctx))
		want := []string{"connects"}
		for at := 0; at < 16; at += 3 {
			for _, c := range []cut{{after: at}, {toOwner: true, after: 4 * at}, {toOwner: true, after: 4 * at, linger: make(chan struct{})}} {
				done, message := p.arm(c), strconv.Itoa(len(want))
				require.NoError(r, r.notify(proxied, message).Wait(r.ctx))
				if want = append(want, message); c.linger != nil { // the first copy arrives after the second
					close(c.linger)
				}
				<-done
			}
		}
		time.Sleep(20 * time.Millisecond)
		assert.Equal(r, want, owner.drain(inbox))
	})
}

func TestMessageThatFailedNeverArrivesAfterALaterOperation(t *testing.T) {
	onRoutesAmong(t, []string{"tcp", "tls"}, func(r *rig) {
		owner := startProcess(r, r.route)
		inbox := owner.newInbox()
		p, proxied := newProxy(r, inbox)
		require.NoError(r, r.notify(proxied, "connects").Wait(r.ctx))
		owner.freeze() // so that the message cannot be sent again
		linger := make(chan struct{})
		done, lost := p.arm(cut{toOwner: true, linger: linger}), r.notify(proxied, "stale")
		require.Eventually(r, p.hasCut, patience, time.Millisecond)
		lost.Cancel()
		require.Error(r, lost.Wait(r.ctx))
		owner.resume()
		require.NoError(r, r.Read(r.ctx, make([]byte, 8), proxied))
		close(linger)
		<-done
		time.Sleep(20 * time.Millisecond)
		assert.Equal(r, []string{"connects"}, owner.drain(inbox))
	})
}

func TestReceiveThatGivesUpTakesNothingAndADropEndsOne(t *testing.T) {
	m := newManager(t, settingsFor("memory"))
	inbox := must(m.NewInbox())
	want, got := numbered("", 2*inboxCapacity), []string(nil)
	sending := must(notifying(m, inbox, want...).Start(patience))
	for try := 0; len(got) < len(want); try++ {
		brief, cancel := context.WithTimeout(t.Context(), time.Duration(try%50)*time.Microsecond)
		if message, err := m.Receive(brief, inbox); err == nil {
			got = append(got, string(message))
		} else {
			require.ErrorIs(t, err, rdma.ErrTimeout)
		}
		cancel()
	}
	require.Equal(t, want, got)
	require.NoError(t, sending.Wait(t.Context()))

	waiting := must(m.StartWaitMessage(inbox, patience))
	require.False(t, waiting.Ended())
	require.NoError(t, m.Drop(t.Context(), inbox))
	assert.ErrorIs(t, waiting.Wait(t.Context()), rdma.ErrDropped)
	_, err := m.Receive(t.Context(), inbox)
	assert.ErrorIs(t, err, rdma.ErrDropped)
}

func TestInboxIsCheckedAtTheCallAndByItsOwner(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		inbox, b := r.owner.newInbox(), r.owner.expose(8, 1)
		assert.ErrorContains(r, r.NewAction().Notify(b, nil), "not an inbox")
		assert.ErrorContains(r, r.NewAction().Notify(rdma.Buffer{}, nil), "not an inbox")
		assert.ErrorContains(r, r.NewAction().Notify(inbox, make([]byte, 64<<10+1)), "65537 bytes")
		_, err := r.Receive(r.ctx, inbox)
		assert.ErrorContains(r, err, "only the owner")
		_, err = notifying(r.Manager, inbox, "x").ReadVersion(r.ctx, must(r.NewVersions()))
		assert.ErrorContains(r, err, "more than once")

		claimsToBeOne := handleOf(r, b)
		claimsToBeOne.AnnounceInbox()
		for _, forged := range []rdma.Buffer{forge(r, inbox, func(h []byte) { h[keyAt]++ }), must(rdma.ParseBuffer(claimsToBeOne.Append(nil)))} {
			action := notifying(r.Manager, forged, "x")
			require.NoError(r, action.Write(b, pattern(8, 1)))
			assert.ErrorIs(r, action.Run(r.ctx), rdma.ErrDropped)
		}
		assert.Empty(r, r.owner.drain(inbox))
	})
}

func TestNeitherSideGrowsWithTheMessagesSent(t *testing.T) {
	onRoutesAmong(t, []string{"tcp"}, func(r *rig) {
		const rounds = 500
		holder, b := startProcess(r, r.route), r.owner.expose(8, 0)
		var before, after [2]Holdings
		for range 2 { // the first time fills the caches
			before = after
			for range rounds / 50 {
				inbox := r.owner.newInbox()
				var outcomes []Outcome
				holder.call("SendMessages", Mailing{Inbox: inbox, Target: b, Timeouts: slices.Repeat([]time.Duration{patience}, 50)}, &outcomes)
				require.Len(r, r.owner.receive(inbox, 25), 25)
				require.NoError(r, r.Drop(r.ctx, inbox))
			}
			r.owner.call("Holdings", true, &after[0])
			holder.call("Holdings", true, &after[1])
		}
		for side := range after {
			assert.Less(r, after[side].Objects-before[side].Objects, rounds/2)
			assert.Less(r, after[side].Bytes-before[side].Bytes, 48*rounds)
		}
	})
}
