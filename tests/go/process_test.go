// Package rdma_test is the black-box suite. Every test runs over every route,
// with the owner in another process: this same binary, driven by RPC.
package rdma_test

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net/rpc"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

const childVariable = "RDMA_TEST_CHILD"

func TestMain(m *testing.M) {
	route := os.Getenv(childVariable)
	if route == "" {
		os.Exit(m.Run())
	}
	settings := settingsFor(route)
	err := settings.ApplyEnvironment(os.Getenv)
	manager, err2 := rdma.NewManager(settings)
	if err = errors.Join(err, err2, rpc.Register(&Child{manager: manager})); err != nil {
		panic(err)
	}
	rpc.ServeConn(pipes{os.Stdin, os.Stdout})
}

type pipes struct {
	io.Reader
	io.WriteCloser
}

// Child is what the other process does on request.
type Child struct {
	manager    *rdma.Manager
	memory     sync.Map // id to placed
	released   sync.Map // id to true
	quarantine quarantine
}

type Exposure struct {
	Size, Count int
	Seed        uint64 // of the first buffer, and one more for each after it
	ReadOnly    bool
	Shared, GPU bool
}

func (c *Child) expose(data []byte, options ...rdma.ExposeOption) (rdma.Buffer, error) {
	return exposeOn(os.Getenv(childVariable), c.manager, data, options...)
}

// exposeOn takes from a handle the ways within the host that would stand in for the route under test.
func exposeOn(route string, m *rdma.Manager, data []byte, options ...rdma.ExposeOption) (rdma.Buffer, error) {
	b, err := m.Expose(data, options...)
	others := map[string]wire.Routes{"relay": wire.Memory | wire.Mapped, "mapped": wire.Memory}[route]
	if err != nil || others == 0 {
		return b, err
	}
	return rewrite(b, func(handle []byte) { handle[routesAt] &^= byte(others) })
}

// place puts an exposure's bytes where it asks, and on the mapped route always in shared memory.
func (e Exposure) place(seed uint64) placed {
	return place(pattern(e.Size, seed), e.Shared || os.Getenv(childVariable) == "mapped", e.GPU)
}

func (c *Child) Expose(e Exposure, buffers *[]rdma.Buffer) error {
	options := []rdma.ExposeOption{rdma.OnRelease(func(id uint64) { c.released.Store(id, true) })}
	if e.ReadOnly {
		options = append(options, rdma.ReadOnly())
	}
	for i := range uint64(max(e.Count, 1)) {
		g := e.place(e.Seed + i)
		b, err := c.expose(g.inner(), append(options, rdma.OnGPU(g.gpu))...)
		if err != nil {
			return err
		}
		c.memory.Store(b.ID(), g)
		*buffers = append(*buffers, b)
	}
	return nil
}

func (c *Child) placed(id uint64) placed {
	g, _ := c.memory.Load(id)
	return g.(placed)
}

func (c *Child) Checksum(id uint64, sum *uint32) error {
	g := c.placed(id).load()
	if *sum = crc32.ChecksumIEEE(g.inner()); !g.intact() {
		return errors.New("bytes outside the buffer have changed")
	}
	return nil
}

func (c *Child) Released(id uint64, released *bool) error {
	_, *released = c.released.Load(id)
	return nil
}

// Drop drops a buffer and reuses its memory at once, as an allocator would.
func (c *Child) Drop(b rdma.Buffer, _ *bool) error {
	err := c.manager.Drop(context.Background(), b)
	if err == nil {
		c.placed(b.ID()).fill(0)
	}
	return err
}

// ExposeAgain drops a buffer, and exposes its memory as a new one.
func (c *Child) ExposeAgain(old rdma.Buffer, b *rdma.Buffer) (err error) {
	g := c.placed(old.ID())
	if err = c.manager.Drop(context.Background(), old); err == nil {
		*b, err = c.expose(g.inner(), rdma.OnGPU(g.gpu))
		c.memory.Store(b.ID(), g)
	}
	return err
}

func (c *Child) Set(setting [2]string, _ *bool) error {
	s := c.manager.Settings()
	return errors.Join(s.Set(setting[0], setting[1]), c.manager.Configure(s))
}

// LimitLockedMemory takes away root's exemption too.
func (c *Child) LimitLockedMemory(size uint64, _ *bool) error {
	return errors.Join(syscall.Setrlimit(unix.RLIMIT_MEMLOCK, &syscall.Rlimit{Cur: size, Max: size}), syscall.Setuid(65534))
}

// Exec replaces the process, which keeps its pid.
func (c *Child) Exec(bool, *bool) error {
	return syscall.Exec("/bin/sleep", []string{"sleep", "60"}, nil)
}

// ReadAll reads the buffers at once, and returns their checksums.
func (c *Child) ReadAll(buffers []rdma.Buffer, sums *[]uint32) error {
	action, local := c.manager.NewAction(), make([][]byte, len(buffers))
	for i, b := range buffers {
		local[i] = make([]byte, b.Size())
		if err := action.Read(local[i], b); err != nil {
			return err
		}
	}
	err := action.Run(context.Background())
	for _, data := range local {
		*sums = append(*sums, crc32.ChecksumIEEE(data))
	}
	return err
}

// Hammer reads a buffer over and over, until that fails or a minute has passed.
func (c *Child) Hammer(b rdma.Buffer, _ *bool) error {
	dst := make([]byte, b.Size())
	return hammer(func(ctx context.Context) error { return c.manager.Read(ctx, dst, b) })
}

// HammerWrites is Hammer with writes, of pattern 1.
func (c *Child) HammerWrites(b rdma.Buffer, _ *bool) error {
	src := pattern(b.Size(), 1)
	return hammer(func(ctx context.Context) error { return c.manager.Write(ctx, b, src) })
}

// hammer returns the outcome of the first move, and goes on in the background.
func hammer(move func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	err := move(ctx)
	go func() {
		defer cancel()
		for move(ctx) == nil {
		}
	}()
	return err
}

// process is the test's end of a Child.
type process struct {
	t   testing.TB
	cmd *exec.Cmd
	rpc *rpc.Client
}

func startProcess(t testing.TB, route string, env ...string) *process {
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(append(os.Environ(), childVariable+"="+route, "GORACE=halt_on_error=1"), env...)
	cmd.Stderr = os.Stderr
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	p := &process{t, cmd, rpc.NewClient(pipes{out, in})}
	t.Cleanup(p.kill)
	return p
}

func (p *process) call(method string, argument, reply any) {
	p.t.Helper()
	require.NoError(p.t, p.rpc.Call("Child."+method, argument, reply))
}

func (p *process) exposeAll(e Exposure) (buffers []rdma.Buffer) {
	p.call("Expose", e, &buffers)
	return buffers
}

func (p *process) expose(size int, seed uint64) rdma.Buffer {
	return p.exposeAll(Exposure{Size: size, Seed: seed, GPU: useGPU})[0]
}

func (p *process) holds(b rdma.Buffer, want []byte) bool {
	p.t.Helper()
	var sum uint32
	p.call("Checksum", b.ID(), &sum)
	return sum == crc32.ChecksumIEEE(want)
}

func (p *process) released(b rdma.Buffer) (released bool) {
	p.call("Released", b.ID(), &released)
	return released
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill()
	_ = p.cmd.Wait()
	_ = p.rpc.Close()
}

// freeze returns when every thread has stopped.
func (p *process) freeze() {
	require.NoError(p.t, p.cmd.Process.Signal(syscall.SIGSTOP))
	require.Eventually(p.t, func() bool {
		tasks, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", p.cmd.Process.Pid))
		for _, task := range tasks {
			stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/stat", p.cmd.Process.Pid, task.Name()))
			if !strings.Contains(string(stat), ") T ") {
				return false
			}
		}
		return true
	}, patience, time.Millisecond)
}

func (p *process) resume() { require.NoError(p.t, p.cmd.Process.Signal(syscall.SIGCONT)) }
