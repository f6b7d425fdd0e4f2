package shm

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// This process plays one that has taken over a dead owner's pid: it has memory at the
// buffer's address, and no canary.
func TestCopyThatReachesAnotherProcessMovesNothing(t *testing.T) {
	owners, err := mapCanary()
	require.NoError(t, err)
	c := &conn{pid: os.Getpid(), canary: transport.AddressOf(owners.secret[:]), secret: owners.secret}
	c.owner = new(wire.Owner)
	owners.close()

	for _, kind := range []wire.Kind{wire.Read, wire.Write} {
		remote, local := []byte("remote"), []byte("local!")
		err := c.move(kind, new(call), []leased{*pieceAt(transport.AddressOf(remote), local)})
		require.ErrorIs(t, err, link.ErrGone)
		require.Equal(t, "remote local!", string(remote)+" "+string(local))
	}
}
