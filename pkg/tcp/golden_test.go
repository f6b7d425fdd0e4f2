package tcp

import (
	"encoding/hex"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/wire"
)

// TestOwnerSpeaksVersion1 plays a holder byte by byte. These bytes never change.
func TestOwnerSpeaksVersion1(t *testing.T) {
	regions := region.NewTable()
	listener, err := link.Listen(link.Binding{Host: "127.0.0.1"}, map[wire.Service]link.Service{
		wire.TCPService: NewServer(regions, wire.TCP, func() bool { return true }, nil).Service(),
	})
	require.NoError(t, err)
	defer listener.Close()
	r, err := regions.Expose([]byte("abcdefgh"), nil, wire.Writable, wire.TCP, nil)
	require.NoError(t, err)
	conn, err := net.Dial("tcp", listener.Owner().Local)
	require.NoError(t, err)
	defer func() { _ = conn.Close() }()
	require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))

	instance := listener.Owner().Instance
	alias := instance.Alias()
	fill := strings.NewReplacer(" ", "", "\n", "", "\t", "", "BUFFER", "0000000001000000"+hex.EncodeToString(r.Key[:]),
		"ALIAS", hex.EncodeToString(alias[:]), "INSTANCE", hex.EncodeToString(instance[:]))
	exchange := func(request, reply string) {
		t.Helper()
		_, err := io.Copy(conn, hex.NewDecoder(strings.NewReader(fill.Replace(request))))
		require.NoError(t, err)
		got := make([]byte, len(fill.Replace(reply))/2)
		_, err = io.ReadFull(conn, got)
		require.NoError(t, err)
		assert.Equal(t, fill.Replace(reply), hex.EncodeToString(got))
	}

	exchange("4d52443f 01 01 03 00 ALIAS 303132333435363738393a3b3c3d3e3f 0900000000000000", "4d524421 01 00 0000 INSTANCE")
	// Write 2 bytes past the end, and "XY" at 1.
	exchange(`02000000 02000000 0900000000000000 0000000000000000
		BUFFER 0700000000000000 0200000000000000  BUFFER 0100000000000000 0200000000000000  2121 5859`,
		"02000000 02000000 0900000000000000 0000000000000000  02 00")
	// Read 4 bytes at 0, 2 at an offset that wraps, and 1 at 7.
	exchange(`01000000 03000000 0900000000000000 0100000000000000
		BUFFER 0000000000000000 0400000000000000  BUFFER ffffffffffffffff 0200000000000000  BUFFER 0700000000000000 0100000000000000`,
		"01000000 03000000 0900000000000000 0100000000000000  00 02 00  61585964 68  00 02 00")
}
