package shm

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func mapPulse(t *testing.T, path string) *pulse {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(t, err)
	page, err := unix.Mmap(int(file.Fd()), 0, 4, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	require.NoError(t, file.Close())
	return (*pulse)(unsafe.Pointer(&page[0]))
}

func TestPulseEndsBeforeAnExitOrAnExecShows(t *testing.T) {
	if path := os.Getenv("PULSE_FILE"); path != "" {
		mapPulse(t, path).start()
		_, _ = io.ReadAll(os.Stdin)
		require.NoError(t, unix.Exec("/bin/sh", []string{"sh", "-c", "echo; exec sleep 60"}, os.Environ()))
	}
	for _, end := range []string{"kill", "exec"} {
		path := filepath.Join(t.TempDir(), "pulse")
		require.NoError(t, os.WriteFile(path, make([]byte, 4), 0o600))
		p, child := mapPulse(t, path), exec.Command(os.Args[0], "-test.run", t.Name())
		child.Env = append(os.Environ(), "PULSE_FILE="+path)
		in, _ := child.StdinPipe()
		out, _ := child.StdoutPipe()
		require.NoError(t, child.Start())
		t.Cleanup(func() { _ = child.Process.Kill() })
		require.Eventually(t, p.beats, time.Minute, time.Millisecond)
		if end == "kill" {
			require.NoError(t, child.Process.Kill())
			require.Error(t, child.Wait())
		} else {
			require.NoError(t, in.Close())
			_, err := out.Read(make([]byte, 1))
			require.NoError(t, err)
		}
		require.False(t, p.beats(), end)
	}
}
