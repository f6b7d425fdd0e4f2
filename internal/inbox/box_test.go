package inbox

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
)

func TestRoomIsKeptForTheSenderThatHasWaitedButNotForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, woken := new(Box), make(chan wire.Status, 2)
		for range Capacity {
			require.Equal(t, wire.OK, b.put(nil, false))
		}
		require.Equal(t, wire.Full, b.put(nil, true))
		for range 2 {
			b.watch(&b.senders, func(status wire.Status) { woken <- status })
		}
		b.Take()
		require.Len(t, woken, 1)
		assert.Equal(t, wire.Full, b.put(nil, false))
		assert.Equal(t, wire.OK, b.put(nil, true))

		b.Take() // and the second never comes
		require.Len(t, woken, 2)
		assert.Equal(t, wire.Full, b.put(nil, false))
		time.Sleep(3 * claimTime)
		assert.Equal(t, wire.OK, b.put(nil, false))
	})
}

func TestMessageWakesOneReceiverAndAllTheRestIfThatNeverComes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, woken := new(Box), make(chan wire.Status, 100)
		for range cap(woken) {
			b.WatchMessages(func(status wire.Status) { woken <- status })
		}
		for count := 1; count <= 3; count++ {
			b.put(nil, false)
			b.Take()
			time.Sleep(3 * claimTime)
			require.Len(t, woken, count)
		}
		b.put(nil, false)
		require.Len(t, woken, 4)
		time.Sleep(claimTime + 1)
		assert.Len(t, woken, cap(woken))
	})
}
