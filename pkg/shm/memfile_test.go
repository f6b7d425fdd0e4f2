package shm

import (
	"encoding/binary"
	"io"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

func pieceAt(address uintptr, local []byte) *leased {
	return &leased{Piece: &transport.Piece{Op: &transport.Op{Local: local}, Size: uint64(len(local))}, address: address, entry: new(entry)}
}

func TestMemFileEndsWithItsAddressSpace(t *testing.T) {
	type greeting struct {
		At     uint64
		Secret [16]byte
	}
	if os.Getenv("MEMFILE_CHILD") != "" {
		c, _ := mapCanary()
		_ = binary.Write(os.Stdout, binary.LittleEndian, greeting{uint64(transport.AddressOf(c.secret[:])), c.secret})
		_, _ = io.ReadAll(os.Stdin)
		require.NoError(t, unix.Exec("/bin/sh", []string{"sh", "-c", "echo; exec sleep 60"}, os.Environ()))
	}
	for _, end := range []string{"kill", "exec"} {
		child := exec.Command(os.Args[0], "-test.run", t.Name())
		child.Env = append(os.Environ(), "MEMFILE_CHILD=1")
		in, _ := child.StdinPipe()
		out, _ := child.StdoutPipe()
		require.NoError(t, child.Start())
		t.Cleanup(func() { _ = child.Process.Kill() })
		var g greeting
		require.NoError(t, binary.Read(out, binary.LittleEndian, &g))
		require.Nil(t, openMemFile(child.Process.Pid, uintptr(g.At), [16]byte{}), "another process's secret")
		file, local := openMemFile(child.Process.Pid, uintptr(g.At), g.Secret), make([]byte, 16)
		moves := func(kind wire.Kind) bool { return file.move(kind, local, 1, uintptr(g.At)) }
		require.NotNil(t, file)
		t.Cleanup(func() { fd.Close(file.fd) })
		file.wrote(1, uintptr(g.At), len(local))
		require.True(t, moves(wire.Read) && moves(wire.Write))
		require.Equal(t, g.Secret[:], local)

		if end == "kill" {
			require.NoError(t, child.Process.Kill())
			require.Error(t, child.Wait())
		} else {
			require.NoError(t, in.Close())
			_, err := out.Read(make([]byte, 1))
			require.NoError(t, err)
		}
		require.False(t, moves(wire.Read) || moves(wire.Write), end)
	}
}

func TestSmallWritesRespectAPrivateMappingsProtection(t *testing.T) {
	own, err := mapCanary()
	require.NoError(t, err)
	defer own.close()
	c := &conn{pid: os.Getpid(), canary: transport.AddressOf(own.secret[:]), secret: own.secret}
	c.file = openMemFile(c.pid, c.canary, c.secret)
	require.NotNil(t, c.file)
	defer fd.Close(c.file.fd)
	page := os.Getpagesize()
	pages, err := unix.Mmap(-1, 0, 2*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	defer func() { _ = unix.Munmap(pages) }()
	require.NoError(t, unix.Mprotect(pages[page:], unix.PROT_READ))

	for value := range byte(3) {
		for at, allowed := range map[int]bool{page - 2: true, page - 1: false, page: false} {
			piece := pieceAt(transport.AddressOf(pages[at:]), []byte{value + 1, value + 1})
			require.NoError(t, c.move(wire.Write, new(call), []leased{*piece}))
			require.Equal(t, allowed, piece.Err == nil)
		}
		require.Equal(t, []byte{value + 1, value + 1, 0, 0}, pages[page-2:][:4])
	}
}
