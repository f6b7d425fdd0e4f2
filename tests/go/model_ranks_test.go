package rdma_test

import (
	"context"
	"net/rpc"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

// settle gives a transfer that was just started time to reach its gates. If it has not, a test only proves less.
func settle() { time.Sleep(50 * time.Millisecond) }

func (j *job) caughtUp() int64 { return must(j.session.Wait(j.ctx, 0)) }

func TestRanksAreMatchedByTheTrainersOwnNumbers(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		spec := RankSpec{Weights: twoRanks, Options: rdma.ModelOptions{Version: 100}}
		a := r.owner.newRank(spec)
		spec.Rank = 1
		b := startProcess(r, r.route).newRank(spec)
		j := r.jobOf(twoRanks, a, b)
		j.requireVersion(100, 0)
		a.step(Training{Version: 110, Seed: 1}) // which the other skips
		j.step(Training{Version: 120, Seed: 2})
		j.requireVersion(120, 2)

		a.ask(Training{Version: 120})
		assert.Contains(r, a.tryToBegin(), "120 would follow 120")
		j.requireVersion(120, 2)

		a.step(Training{Version: 130, Seed: 3})
		b.step(Training{Version: 130, Fails: true})
		read := j.startRead(patience)
		settle()
		b.step(Training{Version: 130, Seed: 3})
		j.requireGives(read, 130, 3)
		assert.EqualValues(r, 130, j.caughtUp())
	})
}

func TestRanksAgreeAgainAtTheStepAfterOneThatFailed(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		j := r.newJob(twoRanks)
		a, b := j.ranks[0], j.ranks[1]
		a.step(Training{Seed: 1})
		b.step(Training{Fails: true})
		j.requireNothingToRead(
			"rank 0 ("+a.model.Buffers()[0].Owner()+") at version 1",
			"rank 1 ("+b.model.Buffers()[0].Owner()+") at version 0, with an update under way or failed")
		assert.Zero(r, j.caughtUp())

		// Both are at version 1 now, with the weights of different steps.
		b.step(Training{Seed: 2})
		j.requireNothingToRead("do not agree", "version 1 after 1 failed")
		read, wait := j.startRead(patience), must(j.session.StartWait(2, patience))
		settle()
		assert.False(r, wait.Ended())
		a.step(Training{Seed: 2})
		j.requireGives(read, 2, 2)
		require.NoError(r, wait.Wait(r.ctx))
		assert.EqualValues(r, 2, wait.Value())

		b.step(Training{Seed: 3})
		assert.EqualValues(r, 2, j.caughtUp())
		j.requireNothingToRead("do not agree")
		a.step(Training{Seed: 3})
		assert.EqualValues(r, 3, must(j.session.Wait(r.ctx, 3)))
		j.requireVersion(3, 3)
	})
}

func TestMergedWriteBetweenTwoRanksStepsIsNeverReadMixedWithTheLaterOne(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		j := r.newJob(twoRanks)
		j.ranks[0].step(Training{Seed: 1})
		must(j.write(9))
		j.ranks[1].step(Training{Seed: 1})
		j.requireNothingToRead("do not agree")
		j.step(Training{Seed: 2})
		j.requireVersion(3, 2)
	})
}

func TestWriterThatGivesUpBeforeEnteringStrandsNoReader(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		j := r.newJob(twoRanks)
		j.requireVersion(0, 0)
		a := j.ranks[0]
		require.True(r, dialModel(r, a.model).enter(wire.Enter{}).Inside)
		require.False(r, a.ask(Training{}))
		read := j.startRead(patience)
		settle()
		a.giveUp()
		j.requireGives(read, 0, 0)

		write := must(j.session.PlanWrite(j.whole(1), rdma.PlanOptions{}))
		pending := must(write.Start(patience))
		settle()
		read = j.startRead(patience)
		settle()
		pending.Cancel()
		j.requireGives(read, 0, 0)
	})
}

func TestCutAnywhereInAMergedWriteLeavesNoMixtureAndTheNextUpdateHeals(t *testing.T) {
	onRoutesAmong(t, []string{"tcp"}, func(r *rig) {
		var cutAt atomic.Int32
		j := r.newProxiedJob(twoRanks, func(request wire.Message) bool {
			if request.Code == 0 || !cutAt.CompareAndSwap(int32(request.Code), 0) {
				return true
			}
			settle() // for the other rank to act on its own request
			return false
		})
		for i, method := range []wire.Method{wire.EnterMethod, wire.StartMethod} {
			cutAt.Store(int32(method))
			require.EqualValues(r, i+1, must(j.write(uint64(i+1))))
			require.Zero(r, cutAt.Load())
			j.requireVersion(int64(i+1), uint64(i+1))
		}
		last := int64(2)
		for _, heal := range []func(){func() { j.step(Training{Seed: 7}) }, func() { must(j.write(7)) }} {
			cutAt.Store(int32(wire.ExitMethod))
			_, err := j.write(6)
			require.ErrorContains(r, err, "may or may not have counted")
			j.requireNothingToRead("under way or failed")
			heal()
			version, seed := j.finish(j.startRead(patience))
			require.EqualValues(r, 7, seed)
			require.Greater(r, version, last)
			require.Equal(r, version, j.caughtUp())
			last = version
		}
	})
}

func TestReaderThatIsPutOutStartsAgain(t *testing.T) {
	onRoutesAmong(t, []string{"tcp"}, func(r *rig) {
		// It is held up inside the gate, between asking for a table and reading its tensors.
		for _, method := range []wire.Method{wire.FetchMethod, wire.DigestMethod, wire.ExitMethod} {
			var seen atomic.Bool
			reached, resume := make(chan struct{}), make(chan struct{})
			j := r.newProxiedJob(twoRanks, func(request wire.Message) bool {
				if wire.Method(request.Code) == method && !seen.Swap(true) {
					close(reached)
					<-resume
				}
				return true
			})
			j.step(Training{Seed: 1, Moves: true})
			read := j.startRead(patience)
			<-reached
			j.step(Training{Seed: 2, Moves: true, EvictAfter: time.Millisecond})
			close(resume)
			j.requireGives(read, 2, 2)
			assert.Empty(r, read.Warnings())
		}
	})
}

// The updates here never put a reader out, so they go on only if it leaves by itself.
func TestReaderDoesNotStallOneRankWhileItWaitsForAnother(t *testing.T) {
	onEachRoute(t, func(r *rig) {
		j := r.newJob(twoRanks)
		a, b := j.ranks[0], j.ranks[1]
		j.requireVersion(0, 0)
		b.ask(Training{})
		b.begin()
		read := j.startRead(2 * patience)
		for seed := range uint64(2) {
			settle()
			a.step(Training{Seed: seed + 1})
		}
		b.end(Training{Seed: 1})
		b.step(Training{Seed: 2})
		j.requireGives(read, 2, 2)

		b.freeze()
		read = j.startRead(2 * patience)
		settle()
		a.step(Training{Seed: 3})
		b.resume()
		b.step(Training{Seed: 3})
		j.requireGives(read, 3, 3)
	})
}

// readWhileRanksNeverPause has each rank ask for its next update before it ends the last,
// and wait for the other inside it.
func (j *job) readWhileRanksNeverPause(reads int) {
	training, stop := context.WithCancel(j.ctx)
	barrier, ended := make(chan struct{}), make(chan struct{}, len(j.ranks))
	defer func() {
		stop()
		for range j.ranks {
			<-ended
		}
	}()
	for _, rank := range j.ranks {
		rank.ask(Training{})
		go func() {
			defer func() { ended <- struct{}{} }()
			for seed := uint64(1); ; seed++ {
				rank.begin()
				rank.ask(Training{})
				select {
				case barrier <- struct{}{}:
				case <-barrier:
				case <-training.Done():
					return
				}
				rank.end(Training{Seed: seed})
			}
		}()
	}
	for range reads {
		version, seed := j.finish(j.startRead(patience))
		require.EqualValues(j, version, seed)
	}
}

func TestReaderIsNotStarvedByRanksThatNeverPause(t *testing.T) {
	onEachRoute(t, func(r *rig) { r.newJob(twoRanks).readWhileRanksNeverPause(20) })
}

func TestReaderThatIsFarFromOneRankIsNotStarvedEither(t *testing.T) {
	onRoutesAmong(t, []string{"tcp"}, func(r *rig) {
		var entries atomic.Int32
		r.newProxiedJob(twoRanks, func(request wire.Message) bool {
			if wire.Method(request.Code) == wire.EnterMethod {
				entries.Add(1)
				time.Sleep(30 * time.Millisecond)
			}
			return true
		}).readWhileRanksNeverPause(5)
		assert.Less(r, entries.Load(), int32(5*10))
	})
}

// shortTimeout is that of a holder which is to be frozen past it.
func shortTimeout() time.Duration {
	if testing.Short() { // as under emulation, which is slow
		return 5 * time.Second
	}
	return time.Second
}

// resumer returns what resumes a frozen holder, and gives the end of its call.
func (j *job) resumer(holder *process, call *rpc.Call) func() Moved {
	return func() Moved {
		holder.resume()
		require.NoError(j, (<-call.Done).Error)
		return *call.Reply.(*Moved)
	}
}

// freezeReader leaves a new process frozen inside the only rank's gate, and an update waiting for it.
func (j *job) freezeReader() (resume func() Moved) {
	reader, rank := startProcess(j, j.route), j.ranks[0]
	var call *rpc.Call
	for end := time.Now().Add(patience); time.Now().Before(end); reader.resume() {
		if call == nil || len(call.Done) > 0 {
			call = reader.rpc.Go("Child.MoveModelUntilLate", ModelMove{Weights: j.Weights, Model: j.model, Timeout: shortTimeout()}, new(Moved), nil)
		}
		time.Sleep(7 * time.Millisecond)
		reader.freeze()
		settle() // for an exit that is on its way
		if !rank.ask(Training{}) {
			return j.resumer(reader, call)
		}
		rank.giveUp()
	}
	j.Fatal("the reader was never caught inside")
	return nil
}

// freezeWriter leaves a new process frozen inside the only rank's gate, with bytes still to send.
func (j *job) freezeWriter() (resume func() Moved) {
	writer, rank, gate := startProcess(j, j.route), j.ranks[0], dialModel(j, j.model)
	move := ModelMove{Weights: j.Weights, Model: j.model, Writes: true, Seed: 100, Timeout: shortTimeout()}
	for end := time.Now().Add(patience); time.Now().Before(end); move.Seed++ {
		call := writer.rpc.Go("Child.MoveModel", move, new(Moved), nil)
		rank.call("FreezeWriter", Ambush{j.model.Buffers()[0].ID(), move.Seed, writer.cmd.Process.Pid, move.Timeout}, nil)
		writer.freeze()
		settle() // for the bytes that are on their way
		resume = j.resumer(writer, call)
		// A card goes on with all that has been posted, so there it is enough to be inside.
		state := gate.look()
		if len(call.Done) == 0 && state.Next != state.Committed && (j.route == "ibverbs" || !rank.hasSeed(move.Seed)) {
			return resume
		}
		if resume().Kinds != nil {
			move.Timeout *= 2
		}
	}
	j.Fatal("the writer was never caught midway")
	return nil
}

// inParallelOnEachRoute is for tests that mostly wait.
func inParallelOnEachRoute(t *testing.T, test func(r *rig)) {
	var all sync.WaitGroup
	for _, route := range routesAndMapped() {
		all.Go(func() { onRoutes(t, []string{route}, test) })
	}
	all.Wait()
}

func TestFrozenReaderHoldsUpTheTrainerOnlyUntilItsOwnDeadline(t *testing.T) {
	inParallelOnEachRoute(t, func(r *rig) {
		j := r.newJob(Weights{Ranks: 1, Rows: 2, Columns: mib})
		resume := j.freezeReader()
		j.ranks[0].begin()
		j.ranks[0].end(Training{Seed: 1, Moves: true})
		j.requireVersion(1, 1)
		last := resume() // which checks its own bytes if it succeeds
		assert.Subset(r, []string{"timeout"}, last.Kinds, last.Message)
	})
}

func TestFrozenWriterIsPutOutAtItsDeadlineAndNoneOfItsBytesLandLater(t *testing.T) {
	inParallelOnEachRoute(t, func(r *rig) {
		w := Weights{Ranks: 1, Rows: 16, Columns: mib} // more than the buffers on the way hold
		if r.route == "ibverbs" {
			w.Rows = 2
		}
		j := r.newJob(w)
		resume := j.freezeWriter()
		j.step(Training{Seed: 3})
		if last := resume(); !strings.Contains(last.Message, "may or may not have counted") {
			assert.Subset(r, []string{"timeout"}, last.Kinds, last.Message)
		}
		_, seed := j.finish(j.startRead(patience))
		assert.EqualValues(r, 3, seed)
	})
}
