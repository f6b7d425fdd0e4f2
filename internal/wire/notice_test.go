package wire

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	goldenInbox  = resealed(func(b []byte) []byte { return append(b, unhex("01 05 696e626f78 0000")...) })
	goldenNotice = unhex("15 000000 3b000000 0300000000000000 303132333435363738393a3b3c3d3e3f " + goldenRangeHex + "01 6869")
)

func readNotice(b []byte) (Notice, error) {
	m, err := ReadLongMessage(bytes.NewReader(b), 2*MaxNoticeBody)
	if err != nil {
		return Notice{}, err
	}
	return ParseNotice(m)
}

func appendNotice(n *Notice, b []byte) []byte {
	m := n.Message()
	return m.Append(b)
}

func TestInboxFormatsMatchGolden(t *testing.T) {
	var h Handle
	require.NoError(t, h.Parse(goldenHandle))
	require.False(t, h.IsInbox())
	h.AnnounceInbox()
	assert.Equal(t, goldenInbox, h.Append(nil))
	require.NoError(t, h.Parse(goldenInbox))
	assert.True(t, h.IsInbox())

	matches(t, goldenNotice, Notice{NotifyMethod, Serial{counting(0x30), 3}, goldenRange, true, []byte("hi")}, readNotice, appendNotice)
	assert.Equal(t, []int{13, 20, 21, 11, 65536}, []int{int(InboxService), int(RoomMethod), int(NotifyMethod), int(Full), MaxMessage})
}

func TestNoticeThatIsShortOrLongOrHasNoNumberIsRefused(t *testing.T) {
	for _, m := range []Message{{ID: 1, Body: make([]byte, 56)}, {ID: 1, Body: make([]byte, MaxNoticeBody+1)}, {Body: make([]byte, 57)}} {
		_, err := ParseNotice(m)
		assert.ErrorIs(t, err, ErrProtocol)
	}
}

func FuzzNotice(f *testing.F) { roundTrips(f, readNotice, appendNotice, goldenNotice) }
