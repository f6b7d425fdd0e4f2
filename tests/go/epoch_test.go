package rdma_test

import (
	"errors"
	"fmt"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"monarch_rdma/internal/wire"
)

// This is the owner's half of "no stale writes". A proxy can hold back a write over TCP,
// but not one in a ring, a stage or a device, so here the holder is played by hand.
func TestNewEpochEndsEachOlderStreamThatCanWrite(t *testing.T) {
	h := handleOf(t, startProcess(t, "memory").exposeAll(Exposure{Size: 8})[0])
	for name, service := range map[string]wire.Service{
		"tcp": wire.TCPService, "relay": wire.RelayService, "ibverbs": wire.VerbsService,
		"atomics": wire.CounterService, "stage": wire.StageService,
	} {
		t.Run(name, func(t *testing.T) {
			greet := func(with wire.Service, epoch uint64) net.Conn {
				hello := wire.Hello{Oldest: 1, Newest: 1, Service: with, Target: h.Owner.Instance.Alias(), Holder: wire.HolderID{byte(service)}, Epoch: epoch}
				conn := dial(t, "unix", fmt.Sprintf("@monarch_rdma/%x", hello.Target))
				_, err := conn.Write(hello.Append(nil))
				require.NoError(t, err)
				require.Equal(t, wire.Accepted, must(wire.ReadWelcome(conn)).Verdict)
				return conn
			}
			old := greet(service, 0)
			greet(wire.ControlService, 0)
			require.False(t, hungUp(old), "ended by a stream of its own epoch")
			greet(wire.ControlService, 1)
			require.True(t, hungUp(old), "still open after the welcome to a later epoch")
		})
	}
}

// hungUp does not wait: an owner also ends a stream that has been idle for long.
func hungUp(conn net.Conn) bool {
	polled := []unix.PollFd{{Events: unix.POLLRDHUP}}
	must(0, must(conn.(*net.UnixConn).SyscallConn()).Control(func(fd uintptr) {
		polled[0].Fd = int32(fd)
		for _, err := unix.Poll(polled, 0); errors.Is(err, unix.EINTR); {
			_, err = unix.Poll(polled, 0)
		}
	}))
	return polled[0].Revents != 0
}
