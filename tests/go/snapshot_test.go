package rdma_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"net/rpc"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

var oneRank = Weights{Ranks: 1, Rows: 5, Columns: 3000}

// snapshotJob has a rank for each number of copies, the first in the rig's owner. Zero makes a plain rank.
func (r *rig) snapshotJob(w Weights, copies ...int) *job {
	w.Ranks = len(copies)
	var ranks []*trainer
	for rank, n := range copies {
		t, spec := &trainer{process: r.owner}, RankSpec{Weights: w, Rank: rank, GPU: useGPU}
		if rank > 0 {
			t.process = startProcess(r, r.route)
		}
		if n == 0 {
			t = t.newRank(spec)
		} else {
			t.call("NewSnapshotRank", SnapshotSpec{spec, n}, &t.model)
		}
		ranks = append(ranks, t)
	}
	return r.jobOf(w, ranks...)
}

// onOneRoute is for what happens at the gates, which no route affects.
func onOneRoute(t *testing.T, test func(r *rig)) { onRoutes(t, routes()[:1], test) }

func (s modelStream) pin(request wire.Enter) wire.Pinned {
	request.Gate = s.gate
	status, reply := s.call(wire.PinMethod, request.Append(nil))
	return must(wire.ParsePinned(must(reply, status.Err())))
}

// slowReader stays inside a rank's newest copy, and renews its place, until leave is called.
func slowReader(t *trainer) (leave func()) {
	s := dialModel(t.t, t.model)
	require.NoError(t.t, s.SetDeadline(time.Now().Add(patience)))
	require.True(t.t, s.pin(wire.Enter{}).Inside)
	ctx, stop := context.WithCancel(context.Background())
	var renewing sync.WaitGroup
	renewing.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
			s.state(wire.RenewMethod, wire.AppendValue(nil, 0))
		}
	})
	leave = sync.OnceFunc(func() {
		stop()
		renewing.Wait()
		assert.True(t.t, s.state(wire.ExitMethod, new(wire.Exit).Append(nil)).Inside, "a live reader was put out")
	})
	t.t.Cleanup(leave)
	return leave
}

func (t *trainer) served() int64 { return dialModel(t.t, t.model).look().Committed.Version }

func TestSnapshotIsReadDuringAnUpdateAndAfterOneThatFails(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		j := r.snapshotJob(oneRank, 2)
		rank := j.ranks[0]
		j.requireVersion(0, 0)
		for version := range int64(4) {
			rank.ask(Training{})
			rank.begin()
			j.requireVersion(version, uint64(version))
			rank.end(Training{Seed: uint64(version + 1), Outline: fmt.Sprint(version)})
			read := j.startRead(patience)
			j.requireGives(read, version+1, uint64(version+1))
			assert.Equal(r, []string{r.transport()}, read.Transports())
			assert.Equal(r, []string{fmt.Sprint(version)}, read.Model().Outlines())
			assert.EqualValues(r, 1, read.Model().Generation())
		}
		rank.step(Training{Fails: true, Outline: "never served"})
		read := j.startRead(patience)
		j.requireGives(read, 4, 4)
		assert.Equal(r, []string{"3"}, read.Model().Outlines())

		_, err := j.session.PlanWrite(j.local, rdma.PlanOptions{})
		assert.ErrorContains(r, err, "read-only")
		assert.ErrorContains(r, r.Drop(r.ctx, j.model.Buffers()[0]), "read-only")
	})
}

func TestTensorOfASnapshotIsDroppedRatherThanStale(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		j := r.snapshotJob(oneRank, 2)
		w, _ := j.model.Tensor("w")
		action := r.NewAction()
		require.NoError(r, action.ReadArray(j.local[0].Value, w, nil))
		require.NoError(r, action.Run(r.ctx))
		assert.Equal(r, j.whole(0)[0].Value.Data, j.local[0].Value.Data)
		j.requireVersion(0, 0) // so that the first copy is kept
		j.step(Training{Seed: 1})
		assert.ErrorIs(r, action.Run(r.ctx), rdma.ErrDropped)
	})
}

func TestVersionIsPendingUntilACopyIsFreeAndNoUpdateIsUnderWay(t *testing.T) {
	onOneRoute(t, func(r *rig) {
		j := r.snapshotJob(oneRank, 1)
		rank := j.ranks[0]
		leave := slowReader(rank)
		require.True(r, rank.ask(Training{}), "an update waits for no reader")
		rank.begin()
		rank.end(Training{Seed: 1})
		assert.Zero(r, must(j.session.Wait(r.ctx, 0)))
		j.requireNothingToRead("not in a snapshot yet")

		held := j.startRead(patience)
		rank.ask(Training{})
		leave()
		assert.Zero(r, rank.served())
		rank.giveUp()
		j.requireGives(held, 1, 1)
		assert.EqualValues(r, 1, must(j.session.Wait(r.ctx, 1)))

		leave = slowReader(rank)
		rank.step(Training{Seed: 2})
		rank.step(Training{Fails: true})
		leave()
		j.requireVersion(1, 1)
	})
}

func TestSlowReadersKeepTheirCopiesAndStallNoQuickOne(t *testing.T) {
	t.Parallel()
	onOneRoute(t, func(r *rig) {
		j := r.snapshotJob(oneRank, 2)
		leaveFirst := slowReader(j.ranks[0])
		j.step(Training{Seed: 1})
		slowReader(j.ranks[0])
		j.step(Training{Seed: 2})
		j.step(Training{Seed: 3})
		j.requireVersion(1, 1)
		leaveFirst()
		assert.EqualValues(r, 3, must(j.session.Wait(r.ctx, 2)))
		j.requireVersion(3, 3)
	})
}

// freezeInside stops a process that reads over and over, at a moment when it is inside the
// only copy. It returns the seed of the version that is then pending.
func (j *job) freezeInside(reader *process) (seed uint64) {
	for end := time.Now().Add(patience); time.Now().Before(end); reader.resume() {
		time.Sleep(20 * time.Millisecond)
		reader.freeze()
		seed++
		if j.step(Training{Seed: seed}); j.ranks[0].served() < int64(seed) {
			return seed
		}
	}
	require.FailNow(j, "the reader was never inside")
	return 0
}

func TestFrozenReaderOfASnapshotIsPutOutAndStartsAgain(t *testing.T) {
	t.Parallel()
	for _, route := range routes() {
		t.Run(route, func(t *testing.T) {
			t.Parallel()
			onRoutes(t, []string{route}, func(r *rig) {
				j := r.snapshotJob(Weights{Rows: 4, Columns: mib}, 1)
				reader, last := startProcess(r, route), new(Moved)
				reading := reader.rpc.Go("Child.ReadUntilSeed", ModelMove{Weights: j.Weights, Model: j.model, Seed: math.MaxUint32, Timeout: patience}, last, nil)
				seed := j.freezeInside(reader)
				j.requireVersion(int64(seed), seed)
				j.step(Training{Seed: seed + 1})
				reader.resume()
				j.step(Training{Seed: math.MaxUint32})
				require.NoError(r, (<-reading.Done).Error)
				assert.Equal(r, Moved{Outcome{Value: int64(seed + 2)}, math.MaxUint32}, *last)
			})
		})
	}
}

func TestReaderThatIsPutOutOfASnapshotFindsOutWhileItReads(t *testing.T) {
	onRoutesAmong(t, []string{"tcp"}, func(r *rig) {
		j := r.snapshotJob(oneRank, 1)
		// The first table that it asks for stays on its way until the reader gives up that place.
		j.ranks[0].ask(Training{})
		j.ranks[0].begin()
		j.ranks[0].do("MoveOriginals", Training{Extra: 1}, nil)
		j.ranks[0].end(Training{Seed: 1})
		var pins atomic.Int32
		var fetch, renewal atomic.Uint64
		proxied := proxyModel(r, j.model, func(request wire.Message) bool {
			switch method := wire.Method(request.Code); {
			case method == wire.PinMethod:
				pins.Add(1)
			case method == wire.FetchMethod && pins.Load() == 1:
				fetch.Store(request.ID)
			case method == wire.RenewMethod && pins.Load() == 1:
				renewal.Store(request.ID)
			}
			return true
		}, func(reply *wire.Message) {
			switch reply.ID {
			case fetch.Load():
				reply.ID = 0
			case renewal.Load():
				reply.Body = new(wire.GateState).Append(nil)
			}
		})
		plan := must(must(newManager(r, settingsFor("tcp")).OpenModel(proxied)).PlanRead(j.local, rdma.PlanOptions{Partial: true}))
		read := must(plan.Start(patience))
		require.NoError(r, read.Wait(r.ctx))
		assert.EqualValues(r, 1, must(j.seedOf(j.local)))
		assert.EqualValues(r, 2, pins.Load())
	})
}

// openSegments opens a process's segments, which then outlive it as a frozen reader's mappings would.
func openSegments(t *trainer) (files []*os.File) {
	for _, path := range must(filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", t.cmd.Process.Pid))) {
		if name, _ := os.Readlink(path); strings.Contains(name, "monarch_rdma shared") {
			file := must(os.Open(path))
			t.t.Cleanup(func() { _ = file.Close() })
			files = append(files, file)
		}
	}
	return files
}

// pagesOf returns the bytes that some files take, each counted once.
func pagesOf(files []*os.File) (total int64) {
	seen := map[uint64]bool{}
	for _, file := range files {
		var stat unix.Stat_t
		if must(0, unix.Fstat(int(file.Fd()), &stat)); !seen[stat.Ino] {
			seen[stat.Ino], total = true, total+512*stat.Blocks
		}
	}
	return total
}

func TestSnapshotsFollowTensorsThatMoveAndGrowInBoundedMemory(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		const size = 4 * mib
		j := r.snapshotJob(Weights{Rows: 4, Columns: size / 4}, 2)
		rank := j.ranks[0]
		var all []*os.File
		for step := range uint64(8) {
			rank.ask(Training{})
			rank.begin()
			j.Extra = int(step / 2)
			rank.do("MoveOriginals", Training{Extra: j.Extra}, nil)
			rank.end(Training{Seed: step})
			require.NoError(r, must(j.session.StartRefresh(patience)).Wait(r.ctx))
			require.EqualValues(r, 1+j.Extra, j.session.Latest().Generation(), "a move alone changes no table")
			j.local = j.whole(poison)
			j.plan = must(j.session.PlanRead(j.local, rdma.PlanOptions{}))
			j.requireVersion(int64(step+1), step)
			all = append(all, openSegments(rank)...)
			require.InDelta(r, min(step+1, 2)*size, pagesOf(all), size/2)
		}
		rank.call("DropModel", j.model, nil)
		assert.Zero(r, pagesOf(all))
		assert.Empty(r, openSegments(rank))
		var buffers int
		rank.call("CountBuffers", true, &buffers)
		assert.Equal(r, 1, buffers, "only the rig's own is left")
		assert.ErrorIs(r, j.startRead(patience).Wait(r.ctx), rdma.ErrDropped)
	})
}

func TestReaderInsideAnOlderCopyKeepsItsTableOutlineAndHashes(t *testing.T) {
	onOneRoute(t, func(r *rig) {
		rank := r.snapshotJob(oneRank, 3).ranks[0]
		s := dialModel(r, rank.model)
		hash := func(place int64) []byte {
			_, reply := s.call(wire.DigestMethod, (&wire.Digest{Place: place, Entries: []int64{0}}).Append(nil))
			require.Len(r, reply, 8)
			return reply
		}
		first := s.pin(wire.Enter{Place: 0})
		rank.step(Training{Seed: 1, Outline: "1"})
		second := s.pin(wire.Enter{Place: 1})
		assert.Equal(r, []wire.OlderSnapshot{{Stamp: first.Committed, Buffer: first.Buffer}}, second.Older)
		rank.ask(Training{})
		rank.begin()
		rank.do("MoveOriginals", Training{Extra: 1}, nil)
		rank.end(Training{Seed: 0, Outline: "2"})
		third := s.pin(wire.Enter{Place: 2})
		assert.Empty(r, third.Older, "the others have another table")

		assert.NotEqual(r, hash(0), hash(1))
		assert.Equal(r, hash(0), hash(2))
		page := func(f wire.Fetch) []byte {
			f.Gate = s.gate
			_, reply := s.call(wire.FetchMethod, f.Append(nil))
			return must(wire.ParsePage(reply, 0)).Text
		}
		assert.Equal(r, "1", string(page(wire.Fetch{Generation: second.Outline, Outline: true})))
		assert.Len(r, must(wire.ParseTable(page(wire.Fetch{Generation: second.Table}))).Entries, 2)
		assert.Len(r, must(wire.ParseTable(page(wire.Fetch{Generation: third.Table}))).Entries, 3)
	})
}

func TestReaderWaitsInsideTheSnapshotOfARankThatIsAhead(t *testing.T) {
	onRoutesAmong(t, []string{"tcp"}, func(r *rig) {
		j := r.snapshotJob(twoRanks, 2, 2)
		ahead, behind := j.ranks[0], j.ranks[1]
		ahead.step(Training{Seed: 1})
		j.requireNothingToRead("rank 0", "version 1", "rank 1", "version 0")
		var once sync.Once
		aimed := make(chan struct{})
		behind.model = proxyModel(r, behind.model, func(request wire.Message) bool {
			if enter, _ := wire.ParseEnter(request.Body); wire.Method(request.Code) == wire.PinMethod && enter.Least.Version == 1 {
				once.Do(func() { close(aimed) })
			}
			return true
		}, func(*wire.Message) {})
		r.Manager = newManager(r, settingsFor("tcp")) // which has not met the owner, and so takes the proxy
		j = r.jobOf(twoRanks, ahead, behind)
		read := j.startRead(patience)
		select {
		case <-aimed:
		case <-read.Done():
		}
		for seed := range uint64(5) {
			ahead.step(Training{Seed: 2 + seed})
		}
		behind.step(Training{Seed: 1})
		j.requireGives(read, 1, 1)
	})
}

func TestEveryReaderGetsOneStepFromRanksThatNeverPause(t *testing.T) {
	for _, copies := range [][]int{{2, 2, 2}, {1, 1}, {2, 0}} {
		t.Run(fmt.Sprint(copies), func(t *testing.T) {
			onOneRoute(t, func(r *rig) {
				j := r.snapshotJob(Weights{Rows: 6, Columns: 10_000}, copies...)
				move := ModelMove{Weights: j.Weights, Model: j.model, Timeout: patience}
				if !slices.Contains(copies, 0) { // a plain rank would wait for it
					frozen := dialModel(r, j.ranks[0].model)
					require.True(r, frozen.pin(wire.Enter{}).Inside)
				}
				var readers sync.WaitGroup
				var steps, busy atomic.Int64
				busy.Store(8)
				for range 8 {
					read, release := move.prepare(r.Manager)
					defer release()
					readers.Go(func() {
						defer busy.Add(-1)
						for last, news := int64(0), 0; news < 5; {
							moved, err := read()
							if !assert.NoError(r, err) || !assert.Equal(r, Moved{Outcome{Value: moved.Value}, uint64(moved.Value)}, moved) {
								return
							}
							if assert.GreaterOrEqual(r, moved.Value, last); moved.Value > last {
								last, news = moved.Value, news+1
							}
						}
					})
				}
				// The ranks wait for each other after each burst of steps, and drift within it.
				for busy.Load() > 0 {
					var calls []*rpc.Call
					last := steps.Add(50)
					for _, rank := range j.ranks {
						calls = append(calls, rank.rpc.Go("Child.TrainFlatOut", Burst{rank.model.Buffers()[0].ID(), last - 49, last}, nil, nil))
					}
					for _, call := range calls {
						require.NoError(r, (<-call.Done).Error)
					}
				}
				readers.Wait()
				j.finish(j.startRead(patience))
				j.requireVersion(steps.Load(), uint64(steps.Load()))
			})
		})
	}
}

func TestSnapshotIsDenseAndCastAndHasTiedTensorsOnce(t *testing.T) {
	m := newManager(t, settingsFor("tcp"))
	var floats []byte
	for _, f := range []float32{1, 2, 3, 4, 5, 6} {
		floats = binary.LittleEndian.AppendUint32(floats, math.Float32bits(f))
	}
	transposed := rdma.Array{Data: floats, DType: "float32", Layout: rdma.Layout{ItemSize: 4, Shape: []int64{3, 2}, Strides: []int64{4, 12}}}
	owner := must(m.ExposeSnapshots(t.Context(), []rdma.Original{
		{Key: "a", Array: transposed, CastTo: "bfloat16"}, {Key: "tied", Array: transposed, CastTo: "bfloat16"},
		{Key: "wide", Array: transposed}, {Key: "empty", Array: rdma.NewArray(nil, "uint8", 1, 0, 2)},
	}, 1, rdma.ModelOptions{Version: 7}))
	a, _ := owner.Model().Tensor("a")
	assert.Equal(t, 2*64, a.Buffers()[0].Size())
	got := state{{Key: "tied", Value: rdma.NewArray(make([]byte, 12), "bfloat16", 2, 3, 2)}, {Key: "empty", Value: rdma.NewArray(nil, "uint8", 1, 0, 2)}}
	assert.EqualValues(t, 7, must(must(must(m.OpenModel(owner.Model())).PlanRead(got, rdma.PlanOptions{Partial: true})).Run(t.Context())))
	assert.Equal(t, []byte{0x80, 0x3f, 0x80, 0x40, 0, 0x40, 0xa0, 0x40, 0x40, 0x40, 0xc0, 0x40}, got[0].Value.Data)
}

func TestMistakesWithSnapshotsAreRefusedAndLeaveNothing(t *testing.T) {
	m := newManager(t, settingsFor("tcp"))
	good := rdma.Original{Key: "w", Array: rdma.NewArray(pattern(8, 1), "uint8", 1, 8)}
	refusal := func(n int, originals ...rdma.Original) error {
		_, err := m.ExposeSnapshots(t.Context(), originals, n, rdma.ModelOptions{})
		return err
	}
	assert.ErrorContains(t, refusal(0, good), "from 1 to 8")
	assert.ErrorContains(t, refusal(9, good), "from 1 to 8")
	assert.ErrorContains(t, refusal(1, good, good), "w: is there twice")
	assert.ErrorContains(t, refusal(1, rdma.Original{Key: "w", Array: good.Array, CastTo: "float16"}), "w: cannot cast uint8 to float16")
	assert.ErrorContains(t, refusal(1, rdma.Original{Key: "w", Array: rdma.NewArray(good.Array.Data, "uint8", 1, 9)}), "does not fit")
	assert.ErrorContains(t, refusal(1, rdma.Original{Key: "w", Array: rdma.NewArray(nil, "uint8", 1, 1)}), "has no bytes")
	assert.Zero(t, m.Stats().Buffers)

	owner := must(m.ExposeSnapshots(t.Context(), []rdma.Original{good}, 1, rdma.ModelOptions{}))
	assert.ErrorContains(t, owner.SetOriginals(nil), "only during an update")
	assert.ErrorContains(t, owner.SetTensors(nil), "use SetOriginals")
	assert.ErrorContains(t, smallModel(t).SetOriginals(nil), "use SetTensors")
	s := dialModel(t, owner.Model())
	status, _ := s.call(wire.EnterMethod, (&wire.Enter{Gate: s.gate}).Append(nil))
	assert.Equal(t, wire.BadRequest, status)
	status, _ = s.call(wire.PinMethod, (&wire.Enter{Gate: s.gate, Write: true}).Append(nil))
	assert.Equal(t, wire.ReadOnly, status)
}

func TestUpdateWhoseCopyFailsHasFailed(t *testing.T) {
	m := newManager(t, settingsFor("tcp"))
	live := must(unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
	defer func() { _ = unix.Munmap(live) }()
	owner := must(m.ExposeSnapshots(t.Context(), []rdma.Original{{Key: "w", Array: rdma.NewArray(live, "uint8", 1, 1)}}, 2, rdma.ModelOptions{}))
	got := []byte{poison}
	plan := must(must(m.OpenModel(owner.Model())).PlanRead(state{bytesArray("w", got, 1)}, rdma.PlanOptions{}))
	step := func(protection int) error {
		update := must(owner.StartUpdate(patience))
		require.NoError(t, update.Ready.Wait(t.Context()))
		update.Begin()
		require.NoError(t, unix.Mprotect(live, unix.PROT_READ|unix.PROT_WRITE))
		live[0]++
		require.NoError(t, unix.Mprotect(live, protection))
		return update.Commit(t.Context())
	}
	assert.Zero(t, must(plan.Run(t.Context())))
	assert.ErrorContains(t, step(unix.PROT_NONE), "cannot make a snapshot of version 1")
	assert.Zero(t, must(plan.Run(t.Context())))
	assert.Zero(t, got[0])
	require.NoError(t, step(unix.PROT_READ))
	assert.EqualValues(t, 1, must(plan.Run(t.Context())))
	assert.EqualValues(t, 2, got[0])
}

// FuzzSnapshotService is FuzzModelService for a rank that serves snapshots.
func FuzzSnapshotService(f *testing.F) {
	m := newManager(f, settingsFor("tcp"))
	owner := must(m.ExposeSnapshots(f.Context(), []rdma.Original{{Key: "w", Array: rdma.NewArray(pattern(8, 1), "uint8", 1, 8)}}, 1, rdma.ModelOptions{}))
	gate := handleOf(f, owner.Model().Buffers()[0]).Range
	anyKey := gate
	copy(anyKey.Key[:], "the gate's key..")
	var whole []byte
	for _, request := range []wire.Message{
		{Code: byte(wire.PinMethod), Body: (&wire.Enter{Gate: anyKey, Place: 1, Wait: math.MaxInt64}).Append(nil)},
		{Code: byte(wire.RenewMethod), Body: wire.AppendValue(nil, 1)},
		{Code: byte(wire.StartMethod), Body: wire.AppendValue(nil, 1)},
		{Code: byte(wire.DigestMethod), Body: (&wire.Digest{Place: 1, Entries: []int64{0, -1}}).Append(nil)},
		{Code: byte(wire.FetchMethod), Body: (&wire.Fetch{Gate: anyKey, Generation: 1}).Append(nil)},
		{Code: byte(wire.ExitMethod), Body: (&wire.Exit{Place: 1, Writes: 1}).Append(nil)},
	} {
		whole = request.Append(whole)
	}
	f.Add(whole)
	for at := 0; at < len(whole); at += 7 {
		damaged := slices.Clone(whole)
		damaged[at] ^= 0xff
		f.Add(damaged)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		s := dialModel(t, owner.Model())
		go func() {
			_, _ = s.Write([]byte(strings.ReplaceAll(string(data), string(anyKey.Key[:]), string(gate.Key[:]))))
			_ = s.CloseWrite()
		}()
		say(t, s)
		requireUpdates(t, owner)
		require.True(t, dialModel(t, owner.Model()).pin(wire.Enter{Wait: int64(patience)}).Inside)
	})
}
