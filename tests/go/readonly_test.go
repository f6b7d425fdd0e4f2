package rdma_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"monarch_rdma/internal/wire"
)

// On the one-sided routes a holder refuses to write a read-only buffer by itself.
// These tests take that check away, to see that the owner does not rely on it.

func receiveDescriptor(t *testing.T, conn *net.UnixConn) int {
	control := make([]byte, unix.CmsgSpace(4))
	_, size, _, _, err := conn.ReadMsgUnix(make([]byte, 1), control)
	require.NoError(t, err)
	messages, err := unix.ParseSocketControlMessage(control[:size])
	require.NoError(t, err)
	require.Len(t, messages, 1)
	files, err := unix.ParseUnixRights(&messages[0])
	require.NoError(t, err)
	t.Cleanup(func() { _ = unix.Close(files[0]) })
	return files[0]
}

func TestReadOnlySharedMemoryCannotBeMappedForWriting(t *testing.T) {
	owner := startProcess(t, "memory")
	for readOnly, want := range map[bool]error{false: nil, true: unix.EACCES} {
		h := handleOf(t, owner.exposeAll(Exposure{Size: 8, Shared: true, ReadOnly: readOnly})[0])
		conn := dial(t, "unix", fmt.Sprintf("@monarch_rdma/%x", h.Owner.Instance.Alias())).(*net.UnixConn)
		_, err := conn.Write((&wire.Message{Code: byte(wire.MapMethod), Body: h.Range.Append(nil)}).Append(hello(h, wire.MappedService)))
		require.NoError(t, err)
		_, err = wire.ReadWelcome(conn)
		require.NoError(t, err)
		receiveDescriptor(t, conn) // the board
		receiveDescriptor(t, conn) // the directory
		reply, err := wire.ReadMessage(conn)
		require.NoError(t, err)
		require.EqualValues(t, wire.OK, reply.Code)

		mapped, err := unix.Mmap(receiveDescriptor(t, conn), 0, 8, unix.PROT_WRITE, unix.MAP_SHARED)
		assert.Equal(t, want, err, "read-only: %v", readOnly)
		_ = unix.Munmap(mapped)
	}
}

func TestDeviceRefusesToWriteAReadOnlyBuffer(t *testing.T) {
	onRoutesAmong(t, []string{"ibverbs"}, func(r *rig) {
		const size = 0x1234
		b := r.owner.exposeAll(Exposure{Size: size, Seed: 1, ReadOnly: true})[0]
		target := handleOf(r, b).Owner.Local
		// The proxy makes the owner's grant, which ends with the size, say that it may be written.
		address := serve(r, func(holder net.Conn) {
			owner, err := net.Dial("tcp", target)
			if err != nil {
				return
			}
			go func() {
				_, _ = io.Copy(owner, holder)
				_ = owner.Close()
			}()
			const accessToSize = 1 + 4 + 8
			for data := make([]byte, 64<<10); err == nil; {
				n, _ := owner.Read(data)
				if n == 0 {
					return
				}
				if at := bytes.Index(data[:n], binary.LittleEndian.AppendUint64(nil, size)); at >= accessToSize {
					data[at-accessToSize] |= byte(wire.Writable)
				}
				_, err = holder.Write(data[:n])
			}
		})
		promoted := forge(r, elsewhere(r, b, nil, address), func(h []byte) { h[accessAt] |= byte(wire.Writable) })
		assert.ErrorContains(r, newManager(r, settingsFor(r.route)).Write(r.ctx, promoted, make([]byte, size)), "tries ended with")
		assert.True(r, r.owner.holds(b, pattern(size, 1)))
	})
}
