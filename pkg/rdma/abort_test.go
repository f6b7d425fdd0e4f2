package rdma

import (
	"context"
	"encoding/binary"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestRunThatIsCancelledBeforeItsTurnSendsNothing(t *testing.T) {
	ctx := t.Context()
	newManager := func() *Manager {
		m, err := NewManager(Settings{Host: "127.0.0.1", DisableMemoryTransport: true, Logger: slog.New(slog.DiscardHandler)})
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, m.Close(context.Background())) })
		return m
	}
	owner, holder := newManager(), newManager()
	word, err := owner.Expose(make([]byte, 8))
	require.NoError(t, err)
	signal, err := owner.NewSignal()
	require.NoError(t, err)
	old := make([]byte, 8)
	adding, signalling := holder.NewAction(), holder.NewAction()
	require.NoError(t, adding.FetchAdd(word, old, 1))
	require.NoError(t, signalling.Signal(signal, 1))

	for _, a := range []*Action{adding, signalling} {
		require.NoError(t, a.Run(ctx)) // so that a stream is ready to send on
		earlier, err := holder.newTransfer(1, NoTimeout)
		require.NoError(t, err)
		a.last = earlier
		queued, err := a.Start(NoTimeout)
		require.NoError(t, err)
		queued.Cancel()
		require.ErrorIs(t, queued.Wait(ctx), context.Canceled)
		earlier.core.Release()
		require.NoError(t, a.Run(ctx))
	}
	require.EqualValues(t, 1, binary.NativeEndian.Uint64(old))
	count, err := owner.Wait(ctx, signal, 0)
	require.NoError(t, err)
	require.EqualValues(t, 2, count)
}
