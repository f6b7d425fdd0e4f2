package rdma_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/stride"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

func (c *Child) LimitDescriptors(limit uint64, _ *bool) error {
	return syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: limit, Max: limit})
}

// OpenFiles opens up to count files at once, and says how many it could. A negative count keeps all it can get.
func (c *Child) OpenFiles(count int, opened *int) error {
	for ; *opened != count; *opened++ {
		file, err := syscall.Open(os.DevNull, syscall.O_RDONLY, 0)
		if err != nil {
			break
		}
		if count > 0 {
			defer func() { _ = syscall.Close(file) }()
		}
	}
	return nil
}

func (c *Child) NewSignal(_ bool, signal *rdma.Buffer) (err error) {
	*signal, err = c.manager.NewSignal()
	return err
}

// DropHeld drops another process's buffer.
func (c *Child) DropHeld(b rdma.Buffer, _ *bool) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return c.manager.Drop(ctx, b)
}

func (c *Child) HeapObjects(_ bool, count *int) error {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	*count = int(stats.HeapObjects)
	return nil
}

func (p *process) newSignal() (signal rdma.Buffer) {
	p.call("NewSignal", true, &signal)
	return signal
}

func (p *process) openFiles(count int) (opened int) {
	p.call("OpenFiles", count, &opened)
	return opened
}

func (p *process) descriptors() int {
	return len(must(os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.cmd.Process.Pid))))
}

// needHostRoutes skips a test that uses no device, in a run that is for one.
func needHostRoutes(t *testing.T) {
	if useGPU || !slices.Contains(routes(), "tcp") || !slices.Contains(routes(), "memory") {
		t.Skip("this run is not of host memory over the memory route and TCP")
	}
}

// bareStream is a stream of a holder that does only what the test says, as a frozen or an old one might.
func bareStream(t testing.TB, b rdma.Buffer, service wire.Service, holder int) net.Conn {
	h := handleOf(t, b)
	conn := dial(t, "tcp", h.Owner.Local)
	hello := wire.Hello{Oldest: 1, Newest: 1, Service: service, Target: h.Owner.Instance.Alias(), Holder: wire.HolderID{byte(holder), byte(holder >> 8)}}
	must(conn.Write(hello.Append(nil)))
	_, err := wire.ReadWelcome(conn)
	require.NoError(t, err)
	return conn
}

func TestOwnerWith1024DescriptorsServes300IdleHoldersAndCanOpenFiles(t *testing.T) {
	needHostRoutes(t)
	for _, route := range []string{"tcp", "memory"} {
		t.Run(route, func(t *testing.T) {
			const size = 2 * mib
			owner := startProcess(t, route)
			owner.call("LimitDescriptors", uint64(1024), nil)
			plain := owner.exposeAll(Exposure{Size: size, Seed: 1})[0]
			shared := owner.exposeAll(Exposure{Size: 64, Seed: 2, Shared: true})[0]
			signal := owner.newSignal()
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			settings := settingsFor(route)
			settings.TCPParallelism = 8
			var holders []*rig
			for range 300 {
				holders = append(holders, &rig{t, newManager(t, settings), ctx, route, owner})
			}
			use := func(r *rig) { // every kind of stream that the route has
				r.requireReads(shared, pattern(64, 2))
				action := r.NewAction()
				require.NoError(t, action.Signal(signal, 1))
				require.NoError(t, action.Run(ctx))
				must(r.Wait(ctx, signal, 1))
				r.requireRoute(plain)
			}
			want, got := pattern(size, 1), make([]byte, size)
			for _, r := range holders {
				clear(got)
				require.NoError(t, r.Read(ctx, got, plain))
				require.True(t, bytes.Equal(want, got))
				use(r)
			}
			assert.Equal(t, 200, owner.openFiles(200))
			for _, r := range holders { // most of whose streams have been taken back
				use(r)
			}
			assert.EqualValues(t, 600, must(holders[0].Wait(ctx, signal, 0)))
		})
	}
}

func TestOwnerTakesStreamsBackFromHoldersThatNeverGiveThemBack(t *testing.T) {
	needHostRoutes(t)
	for _, state := range []string{"idle", "waiting"} {
		t.Run(state, func(t *testing.T) {
			owner := startProcess(t, "tcp")
			owner.call("LimitDescriptors", uint64(256), nil)
			b, signal := owner.expose(8, 1), owner.newSignal()
			wait := wire.Wait{Counter: handleOf(t, signal).Range, AtLeast: 1, Nanoseconds: int64(time.Hour)}
			for holder := range 300 {
				if state == "idle" {
					bareStream(t, b, []wire.Service{wire.TCPService, wire.CounterService, wire.ControlService}[holder%3], holder)
				} else {
					must(bareStream(t, b, wire.ControlService, holder).Write((&wire.Message{Code: uint8(wire.WaitMethod), Body: wait.Append(nil)}).Append(nil)))
				}
			}
			assert.Equal(t, 20, owner.openFiles(20))
			startProcess(t, "tcp").call("DropHeld", b, nil)
			assert.True(t, owner.released(b))
		})
	}
}

func TestMoreBusyHoldersThanFitTakeTurnsAndLoseNothing(t *testing.T) {
	needHostRoutes(t)
	const holders, rounds, size = 30, 3, 2 * mib
	owner := startProcess(t, "tcp")
	owner.call("LimitDescriptors", uint64(128), nil)
	buffers, signal := owner.exposeAll(Exposure{Size: size, Count: holders}), owner.newSignal()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	settings := settingsFor("tcp")
	settings.TCPParallelism = 8
	var all sync.WaitGroup
	for i, b := range buffers {
		m := newManager(t, settings)
		all.Go(func() {
			for round := range rounds {
				want, got, action := pattern(size, uint64(100*round+i)), make([]byte, size), m.NewAction()
				assert.NoError(t, errors.Join(action.Write(b, want), action.Signal(signal, 1), action.Run(ctx), m.Read(ctx, got, b)))
				assert.True(t, bytes.Equal(want, got))
			}
			assert.NoError(t, m.Drop(ctx, b))
		})
	}
	all.Wait()
	assert.EqualValues(t, holders*rounds, must(newManager(t, settings).Wait(ctx, signal, 0)))
}

func TestMemorySessionsLeaveRoomForOtherHolders(t *testing.T) {
	needHostRoutes(t)
	owner := startProcess(t, "memory")
	owner.call("LimitDescriptors", uint64(128), nil)
	b := owner.exposeAll(Exposure{Size: 8, Seed: 1})[0]
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	var all sync.WaitGroup
	for i := range 140 {
		m, got := newManager(t, settingsFor("memory")), make([]byte, 8)
		all.Go(func() {
			assert.NoError(t, m.Read(ctx, got, b))
			assert.Equal(t, pattern(8, 1), got)
		})
		if i < 80 { // those that there is room for, which need not crowd each other
			all.Wait()
		}
	}
	all.Wait()
	require.Eventually(t, func() bool { return owner.openFiles(10) == 10 }, patience, 10*time.Millisecond)
}

func TestHolderGivesBackTheStreamsThatItNoLongerNeeds(t *testing.T) {
	needHostRoutes(t)
	settings := settingsFor("tcp")
	settings.TCPParallelism = 8
	owner := startProcess(t, "tcp")
	r := &rig{t, newManager(t, settings), t.Context(), "tcp", owner}
	b := owner.exposeAll(Exposure{Size: 8 * mib, Seed: 1})[0]
	before := owner.descriptors()
	r.requireReads(b, pattern(8*mib, 1))
	require.Eventually(t, func() bool { return owner.descriptors() >= before+9 }, patience, time.Millisecond)
	// Transfers that one stream can carry keep only that one. The owner itself would wait a minute.
	part := must(b.Slice(0, mib/4))
	require.Eventually(t, func() bool {
		r.requireReads(part, pattern(mib/4, 1))
		return owner.descriptors() == before+2
	}, 50*time.Second, 20*time.Millisecond)
	r.requireReads(b, pattern(8*mib, 1))
}

func TestDropWorksWhenBothSidesAreOutOfDescriptors(t *testing.T) {
	needHostRoutes(t)
	for _, route := range []string{"tcp", "memory"} {
		t.Run(route, func(t *testing.T) {
			owner, holder := startProcess(t, route), startProcess(t, route)
			buffers := owner.exposeAll(Exposure{Size: 8, Count: 3})
			holder.call("ReadAll", buffers, new([]uint32))
			for _, p := range []*process{owner, holder} {
				p.call("LimitDescriptors", uint64(64), nil)
				p.openFiles(-1)
			}
			for _, b := range buffers {
				holder.call("DropHeld", b, nil)
				assert.True(t, owner.released(b))
			}
		})
	}
}

// readStrided reads every other word of a buffer, which needs a stage.
func (r *rig) readStrided(b rdma.Buffer, contents []byte) {
	count := int64(len(contents) / 8)
	got, action := make([]byte, 4*count), r.NewAction()
	require.NoError(r, action.ReadTensor(got, rdma.Layout{ItemSize: 4, Shape: []int64{count}, Strides: []int64{4}},
		b, rdma.Layout{ItemSize: 4, Shape: []int64{count}, Strides: []int64{8}}))
	require.NoError(r, action.Run(r.ctx))
	for i := range count {
		if !bytes.Equal(contents[8*i:][:4], got[4*i:][:4]) {
			r.Fatalf("word %d is wrong", i)
		}
	}
}

func TestHoldersThatKeepEveryStageStarveNobody(t *testing.T) {
	needHostRoutes(t)
	const stages = 32 // a quarter of the descriptors
	for name, test := range map[string]struct {
		holders int
		busy    bool
	}{"one has them all": {1, false}, "each has one and is frozen": {stages, false}, "each has one and is busy": {stages, true}} {
		t.Run(name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			r := &rig{t, newManager(t, settingsFor("tcp")), ctx, "tcp", startProcess(t, "tcp")}
			r.owner.call("LimitDescriptors", uint64(4*stages), nil)
			b := r.owner.exposeAll(Exposure{Size: 8 * mib, Seed: 1})[0]
			block := wire.Chunk{Buffer: handleOf(t, b).Range, Shape: []int64{10}, Run: 1, View: stride.View{Strides: []int64{2}}}
			pack := (&wire.Message{Code: uint8(wire.PackMethod), Body: block.Append(nil)}).Append(nil)
			lost := make(chan struct{}, stages)
			for i := range stages {
				conn := bareStream(t, b, wire.StageService, i%test.holders)
				must(wire.ReadMessage(conn))
				go func() {
					for err := error(nil); err == nil; time.Sleep(10 * time.Millisecond) {
						if test.busy {
							_, _ = conn.Write(pack)
						}
						_, err = wire.ReadMessage(conn)
					}
					lost <- struct{}{}
				}()
			}
			_, err := wire.ReadMessage(bareStream(t, b, wire.StageService, 0))
			require.ErrorIs(t, err, io.EOF, "a holder that has its share got more")

			r.readStrided(b, pattern(8*mib, 1))
			<-lost
			assert.Less(t, len(lost), stages/2, "more were taken back than were needed")
		})
	}
}

func TestSmallReadsKeepOnlyTheStageThatTheyUse(t *testing.T) {
	needHostRoutes(t)
	r := &rig{t, newManager(t, settingsFor("memory")), t.Context(), "memory", startProcess(t, "memory")}
	b, contents := r.owner.exposeAll(Exposure{Size: 32 * mib, Seed: 1})[0], pattern(32*mib, 1)
	r.requireRoute(b)
	before := r.owner.descriptors()
	r.readStrided(b, contents)
	require.Eventually(t, func() bool {
		r.readStrided(b, contents[:32<<10])
		return r.owner.descriptors() == before+1
	}, patience, 10*time.Millisecond)
}

func TestDropIsAnsweredHoweverManyWaitsAreOpen(t *testing.T) {
	needHostRoutes(t)
	owner := startProcess(t, "tcp")
	b, signal := owner.expose(8, 1), owner.newSignal()
	wait := wire.Wait{Counter: handleOf(t, signal).Range, AtLeast: 1, Nanoseconds: int64(time.Hour)}
	var requests []byte
	for id := range uint64(link.MaxOpen + 1) {
		requests = (&wire.Message{Code: uint8(wire.WaitMethod), ID: id, Body: wait.Append(nil)}).Append(requests)
	}
	wait.AtLeast = 0
	requests = (&wire.Message{Code: uint8(wire.WaitMethod), ID: 1 << 40, Body: wait.Append(nil)}).Append(requests)
	dropped := handleOf(t, b).Range
	requests = (&wire.Message{Code: uint8(wire.DropMethod), ID: 1 << 41, Body: dropped.Append(nil)}).Append(requests)
	conn := bareStream(t, b, wire.ControlService, 1)
	_, err := conn.Write(requests)
	require.NoError(t, err)

	statuses := map[uint64]wire.Status{}
	for range 3 {
		reply := must(wire.ReadMessage(conn))
		statuses[reply.ID] = wire.Status(reply.Code)
	}
	assert.Equal(t, map[uint64]wire.Status{link.MaxOpen: wire.TooMany, 1 << 40: wire.OK, 1 << 41: wire.OK}, statuses)
	assert.True(t, owner.released(b))
}

func TestOwnerForgetsWaitsThatAreCancelled(t *testing.T) {
	needHostRoutes(t)
	const count = 5000
	owner, m := startProcess(t, "tcp"), newManager(t, settingsFor("tcp"))
	signal := owner.newSignal()
	objects := func() (count int) {
		owner.call("HeapObjects", true, &count)
		return count
	}
	before := objects()
	var waits []*rdma.Transfer
	for range count {
		waits = append(waits, must(m.StartWait(signal, 1, rdma.NoTimeout)))
	}
	require.Eventually(t, func() bool { return objects() > before+4*count }, patience, 10*time.Millisecond)
	for _, wait := range waits {
		wait.Cancel()
	}
	// By themselves they would end after a minute.
	require.Eventually(t, func() bool { return objects() < before+count/2 }, 40*time.Second, 10*time.Millisecond)
}

func TestDropThatIsHeldUpNamesTheHolder(t *testing.T) {
	if !useGPU { // on which it is a loan that holds the drop up
		needHostRoutes(t)
	}
	for name, shared := range map[string]bool{"ordinary memory": false, "shared memory": true} {
		t.Run(name, func(t *testing.T) {
			owner, other, holder := newManager(t, settingsFor("memory")), newManager(t, settingsFor("tcp")), startProcess(t, "memory")
			if useGPU && shared {
				t.Skip("a GPU's memory is never shared memory")
			}
			drop := func(m *rdma.Manager, b rdma.Buffer) error {
				return must(m.StartDrop(b, 200*time.Millisecond)).Wait(t.Context())
			}
			var b rdma.Buffer
			var err error
			for try := 0; err == nil; try++ { // until the holder is caught in a copy
				require.Less(t, try, 50)
				memory := place(make([]byte, 32*mib), shared, useGPU)
				b = must(owner.Expose(memory.inner(), rdma.OnGPU(memory.gpu), rdma.OnRelease(func(uint64) { go memory.free() })))
				holder.resume()
				holder.call(map[bool]string{false: "Hammer", true: "Borrow"}[useGPU], b, nil)
				time.Sleep(10 * time.Millisecond)
				holder.freeze()
				err = drop(owner, b)
			}
			named := fmt.Sprintf("by pid %d.", holder.cmd.Process.Pid)
			require.ErrorIs(t, err, rdma.ErrTimeout)
			assert.ErrorContains(t, err, named)
			// On a busy machine, the owner's answer may come too late for one try.
			require.Eventually(t, func() bool {
				err := drop(other, b)
				return errors.Is(err, rdma.ErrTimeout) && bytes.Contains([]byte(err.Error()), []byte(named))
			}, patience, time.Millisecond)

			pending := must(other.StartDrop(b, patience))
			holder.kill()
			require.NoError(t, pending.Wait(t.Context()))
		})
	}
}

// Borrow reads a GPU's buffer into this process's GPU, which leaves it on loan.
func (c *Child) Borrow(b rdma.Buffer, _ *bool) error {
	local := place(make([]byte, b.Size()), false, true)
	return c.manager.Read(context.Background(), local.inner(), b, rdma.Within(local.gpu.NewBacking(local.guarded)))
}
