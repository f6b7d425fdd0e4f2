package rdma_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
)

// rest is how long a process has to sleep without a break. Whatever polls more often is caught.
const rest = 3 * time.Second

// activity has, for each thread of the processes, how often it has been switched out and how
// long it has run. A thread that wakes changes the first, and one that spins the second.
func activity(processes ...*process) map[string]string {
	threads := map[string]string{}
	for _, p := range processes {
		tasks, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*", p.cmd.Process.Pid))
		for _, task := range tasks {
			status, err1 := os.ReadFile(task + "/status")
			stat, err2 := os.ReadFile(task + "/stat")
			if err1 != nil || err2 != nil {
				continue // it has just ended
			}
			_, switches, found := strings.Cut(string(status), "voluntary_ctxt_switches:")
			require.True(p.t, found, "this kernel does not count context switches")
			afterName := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
			threads[task] = fmt.Sprint(strings.Fields(switches)[:3], "user and system ticks:", afterName[11:13])
		}
	}
	return threads
}

// requireRest waits for the processes to settle, and then to stay asleep.
func requireRest(t *testing.T, processes ...*process) {
	deadline, last, since := time.Now().Add(patience/2), activity(processes...), time.Now()
	for time.Since(since) < rest {
		time.Sleep(100 * time.Millisecond)
		if now := activity(processes...); !maps.Equal(last, now) {
			if time.Now().After(deadline) {
				require.Equal(t, last, now, "these threads keep waking")
			}
			last, since = now, time.Now()
		}
	}
}

// useEveryKindOfOperation has the holder transfer, time out, count, notify, wait, and drop.
func useEveryKindOfOperation(t *testing.T, owner, holder *process) {
	do := func(method string, step any) (o Outcome) {
		holder.call(method, step, &o)
		return o
	}
	for _, size := range []int{8, 600 << 10, 6 * mib} {
		b := owner.exposeAll(Exposure{Size: size})[0]
		for _, kind := range []string{"read", "write"} {
			owner.freeze()
			do("Do", Step{Kind: kind, Buffer: b, Pieces: 1, Timeout: 5 * time.Millisecond})
			owner.resume()
			for _, s := range []Step{{Pieces: 1}, {Pieces: 100}, {Strided: true}} {
				s.Kind, s.Buffer, s.Timeout = kind, b, patience
				require.Empty(t, do("Do", s).Message)
			}
		}
		if size == 8 {
			require.Empty(t, do("Do", Step{Kind: "drop", Buffer: b, Timeout: patience}).Message)
			require.Equal(t, []string{"dropped"}, do("Do", Step{Kind: "read", Buffer: b, Pieces: 1, Timeout: patience}).Kinds)
		}
	}
	var hub Hub
	owner.call("NewHub", true, &hub)
	for _, kind := range []string{"add", "wait", "push", "pull"} {
		require.Empty(t, do("Coordinate", HubStep{Hub: hub, Kind: kind, Timeout: patience}).Message, kind)
	}
	// A sender is left waiting for room in one inbox, and a receiver for a message in another.
	inbox := owner.newInbox()
	holder.call("FillAndWait", inbox, nil)
	owner.call("AwaitMessage", owner.newInbox(), nil)
}

func TestNothingPollsAtRest(t *testing.T) {
	// All the routes rest at the same time.
	var all []*process
	for _, route := range routesAndMapped() {
		owner, holder := startProcess(t, route), startProcess(t, route)
		t.Logf("%s: the owner is %d and the holder %d", route, owner.cmd.Process.Pid, holder.cmd.Process.Pid)
		useEveryKindOfOperation(t, owner, holder)
		all = append(all, owner, holder)
	}
	requireRest(t, all...)
}

// Holdings is what a process has, once its garbage is collected.
type Holdings struct{ Objects, Bytes, Descriptors, Goroutines int }

func (c *Child) Holdings(_ bool, h *Holdings) error {
	runtime.GC()
	runtime.GC() // a sync.Pool lasts through one
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	open, err := os.ReadDir("/proc/self/fd")
	*h = Holdings{int(memory.HeapObjects), int(memory.HeapAlloc), len(open), runtime.NumGoroutine()}
	return err
}

// Repetition is many rounds of operations on one buffer.
type Repetition struct {
	Buffer rdma.Buffer
	Rounds int
	GPU    bool // the local memory is on one
	Keep   bool // and is not freed afterwards
}

func (c *Child) Repeat(r Repetition, _ *bool) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	memory := place(make([]byte, r.Buffer.Size()), false, r.GPU)
	local, within := memory.inner(), rdma.Option{}
	if r.GPU {
		backing := memory.gpu.NewBacking(memory.guarded)
		within = rdma.Within(backing)
		if !r.Keep {
			defer memory.free()
			defer backing.Release()
		}
	}
	for range r.Rounds {
		action := c.manager.NewAction()
		own, err := c.manager.Expose(local, rdma.OnGPU(memory.gpu))
		err = errors.Join(err, c.manager.Drop(ctx, own), c.manager.Read(ctx, local, r.Buffer, within))
		err = errors.Join(err, action.Write(r.Buffer, local, within), action.Run(ctx))
		if action.Release(); err != nil {
			return err
		}
	}
	return nil
}

func TestNeitherSideGrowsWithTheOperationsDone(t *testing.T) {
	onEachRouteAndMapped(t, func(r *rig) { r.requireNoGrowth(Repetition{Buffer: r.owner.exposeAll(Exposure{Size: 64})[0]}) })
}

func (r *rig) requireNoGrowth(work Repetition) {
	work.Rounds = 1000
	if testing.Short() {
		work.Rounds = 300
	}
	holder := startProcess(r, r.route)
	// Caches fill once, but a leak shows in every stretch. Each is twice as long as the last,
	// which outlasts the slow filling of Go's own caches, and makes a leaking slice or map grow.
	var grown []string
	for range 5 {
		var before, after [2]Holdings
		r.owner.call("Holdings", true, &before[0])
		holder.call("Holdings", true, &before[1])
		holder.call("Repeat", work, nil)
		r.owner.call("Holdings", true, &after[0])
		holder.call("Holdings", true, &after[1])
		grown = nil
		for i, side := range []string{"owner", "holder"} {
			was, is := before[i], after[i]
			if is.Objects-was.Objects >= work.Rounds/2 || is.Bytes-was.Bytes >= 16*work.Rounds || is.Descriptors > was.Descriptors || is.Goroutines > was.Goroutines {
				grown = append(grown, fmt.Sprintf("the %s, from %+v to %+v", side, was, is))
			}
		}
		if grown == nil {
			break
		}
		work.Rounds *= 2
	}
	assert.Empty(r, grown)
}
