package rdma_test

import (
	"bytes"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
)

// ridden is a buffer, a signal and an inbox of one owner, behind one proxy.
type ridden struct {
	*proxy
	owner                 *process
	buffer, signal, inbox rdma.Buffer
}

func newRidden(r *rig) ridden {
	owner := startProcess(r, r.route)
	p, buffer := newProxy(r, owner.expose(8, 0))
	require.NoError(r, r.Write(r.ctx, buffer, pattern(8, 0)))
	return ridden{p, owner, buffer, elsewhere(r, owner.newSignal(), nil, p.address), elsewhere(r, owner.newInbox(), nil, p.address)}
}

// write returns an action that ends with a message, or with a signal if that is empty.
func (x ridden) write(r *rig, data []byte, message string) *rdma.Action {
	action := r.NewAction()
	require.NoError(r, action.Write(x.buffer, data))
	if message == "" {
		require.NoError(r, action.Signal(x.signal, 1))
	} else {
		require.NoError(r, action.Notify(x.inbox, []byte(message)))
	}
	return action
}

func TestSignalOrMessageTravelsWithAWriteButNotWithARead(t *testing.T) {
	onRoutesAmong(t, []string{"tcp"}, func(r *rig) {
		x := newRidden(r)
		hellos := func() int { return bytes.Count(x.capture(), []byte("MRD?")) }
		before := hellos()
		require.NoError(r, x.write(r, pattern(8, 1), "").Run(r.ctx))
		require.NoError(r, x.write(r, pattern(8, 2), "written").Run(r.ctx))
		require.Equal(r, before, hellos(), "neither needed a stream of its own")

		reading := notifying(r.Manager, x.inbox, "read")
		require.NoError(r, reading.Read(make([]byte, 8), x.buffer))
		require.NoError(r, reading.Run(r.ctx))
		assert.Equal(r, before+1, hellos())
		assert.Equal(r, []string{"written", "read"}, x.owner.drain(x.inbox))
		assert.EqualValues(r, 1, must(r.Wait(r.ctx, x.signal, 0)))
	})
}

func TestRiderIsAppliedOnceWhereverItsFrameIsCut(t *testing.T) {
	onRoutesAmong(t, []string{"tcp", "tls"}, func(r *rig) {
		x := newRidden(r)
		var want []string
		for at := 0; at < 24; at += 4 {
			for _, c := range []cut{{after: at}, {toOwner: true, after: 7 * at}} {
				want = append(want, strconv.Itoa(len(want)))
				for i, message := range []string{"", want[len(want)-1]} {
					done, data := x.arm(c), pattern(8, uint64(2*len(want)+i))
					require.NoError(r, x.write(r, data, message).Run(r.ctx))
					require.True(r, x.owner.holds(x.buffer, data))
					require.NoError(r, r.Write(r.ctx, x.buffer, data)) // meets the cut, if that has not
					<-done
				}
			}
		}
		assert.Equal(r, want, x.owner.drain(x.inbox))
		assert.EqualValues(r, len(want), must(r.Wait(r.ctx, x.signal, 0)))
	})
}

func TestRiderOfAWriteThatTimedOutIsNotAppliedWhenItsOwnerResumes(t *testing.T) {
	onRoutesAmong(t, []string{"tcp", "tls", "relay"}, func(r *rig) {
		x := ridden{buffer: r.owner.expose(8, 0), inbox: r.owner.newInbox()}
		require.NoError(r, x.write(r, pattern(8, 1), "in time").Run(r.ctx))
		r.owner.freeze()
		require.ErrorIs(r, must(x.write(r, pattern(8, 2), "late").Start(50*time.Millisecond)).Wait(r.ctx), rdma.ErrTimeout)
		r.owner.resume()
		time.Sleep(50 * time.Millisecond)
		assert.Equal(r, []string{"in time"}, r.owner.drain(x.inbox))
	})
}
