package rdma_test

import (
	"context"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monarch_rdma/pkg/rdma"
)

// withAndWithoutSnapshots gives a test a model of two ranks, and a process for its replicas.
func withAndWithoutSnapshots(t *testing.T, test func(r *rig, job *training, holder *process)) {
	unlessShort(t)
	onRoutesAmong(t, []string{"memory", "tcp", "ibverbs"}, func(r *rig) {
		holder := startProcess(r, r.route)
		for _, copies := range []int{0, 2} {
			r.Log("snapshots:", copies)
			test(r, train(layers(2, 2, copies), 0, r.owner), holder)
		}
	})
}

func TestReplicaReadsOnlyWhatItLacks(t *testing.T) {
	withAndWithoutSnapshots(t, func(r *rig, job *training, holder *process) {
		e := holder.follow(job, form{})
		require.EqualValues(r, -1, e.do(Order{Kind: "look"}).Version)
		require.Contains(r, e.start(Order{Kind: "apply"})().Message, "nothing to apply")
		e.pull(0)
		require.Zero(r, e.pull(0).ReplicaStats)
		require.Zero(r, e.fetchAndApply(0).ReplicaStats)
		for _, kind := range []string{"change", "move"} {
			require.EqualValues(r, -1, e.do(Order{Kind: kind, Array: 1}).Version, "the state is no longer that version")
			require.Equal(r, rdma.ReplicaStats{FromOwners: layerSize}, e.pull(0).ReplicaStats)
		}
	})
}

func TestFetchLeavesTheStateAloneUntilItIsApplied(t *testing.T) {
	withAndWithoutSnapshots(t, func(r *rig, job *training, holder *process) {
		e := holder.follow(job, form{})
		e.pull(0)
		job.stepTo(1)
		require.Zero(r, e.do(Order{Kind: "fetch"}).Version)
		job.stepTo(2)
		e.do(Order{Kind: "move"})
		e.requireHas(1, e.do(Order{Kind: "apply"}))

		// An apply never goes back behind a pull.
		e.do(Order{Kind: "fetch"})
		job.stepTo(3)
		e.pull(3)
		e.requireHas(3, e.do(Order{Kind: "apply"}))

		e.do(Order{Kind: "fetch"}) // which finds nothing new, and so has no copy
		e.do(Order{Kind: "change"})
		require.Equal(r, rdma.ErrNotFetched.Error(), e.start(Order{Kind: "apply"})().Message)
	})
}

func (e *engine) requireTimesOut(o Order) Seen {
	e.t.Helper()
	o.Timeout = 50 * time.Millisecond
	seen := e.start(o)()
	require.Equal(e.t, []string{"timeout"}, seen.Kinds, seen.Message)
	return seen
}

func TestPullThatFailsBeforeItWritesKeepsItsVersion(t *testing.T) {
	withAndWithoutSnapshots(t, func(r *rig, job *training, holder *process) {
		e := holder.follow(job, form{})
		e.pull(0)
		require.Zero(r, e.requireTimesOut(Order{Kind: "pull", AtLeast: 1}).Version)
		job.publish(Publication{Version: 1, Fails: true})
		require.Zero(r, e.start(Order{Kind: "pull", Timeout: 50 * time.Millisecond})().Version)
		wait := e.start(Order{Kind: "pull", AtLeast: 2})
		job.stepTo(2)
		e.requireHas(2, wait())
		job.drop()
		seen := e.start(Order{Kind: "pull"})()
		require.Equal(r, []string{"dropped"}, seen.Kinds, "a model that is gone has no newest version")
		require.EqualValues(r, 2, seen.Version)
	})
}

func TestPullThatFailsMidwayLeavesNoVersion(t *testing.T) {
	onPlainNetworks(t, func(r *rig) {
		var batches ration
		job := train(layers(4, 1, 2), 0, r.owner)
		e := startProcess(r, r.route).followAt(job, batches.tap().beforeModel(r, job.model), job.state(form{}))
		failMidway := func(kind string) (seen Seen) {
			for timeout := 100 * time.Millisecond; seen.FromOwners == 0; timeout *= 2 {
				batches.left.Store(1)
				seen = e.start(Order{Kind: kind, Timeout: timeout})()
				require.Equal(r, []string{"timeout"}, seen.Kinds, seen.Message)
				require.Less(r, timeout, patience)
			}
			batches.left.Store(math.MaxInt64)
			return seen
		}
		batches.left.Store(math.MaxInt64)
		e.pull(0)
		job.stepTo(1)
		e.do(Order{Kind: "fetch"})
		job.stepTo(era)
		require.Zero(r, failMidway("fetch").Version)
		require.Contains(r, e.start(Order{Kind: "apply"})().Message, "nothing to apply", "the earlier fetch has been overwritten")
		require.EqualValues(r, -1, failMidway("pull").Version)
		e.pull(era)

		job.stepTo(2 * era)
		batches.left.Store(1)
		wait := e.start(Order{Kind: "pull"})
		batches.awaitEnd(r)
		job.drop()
		seen := wait()
		require.Equal(r, []string{"dropped"}, seen.Kinds, seen.Message)
		require.EqualValues(r, -1, seen.Version)
	})
}

func TestReplicaFollowsItsTrainerThroughRestartsAtAnyNumber(t *testing.T) {
	withAndWithoutSnapshots(t, func(r *rig, job *training, holder *process) {
		e := holder.follow(job, form{finds: true})
		e.pull(0)
		restart := func(version int64, owner *process) {
			b := e.training.Blueprint
			b.Run, b.Ranks = b.Run+1, 1+int(b.Run%3)
			b.Tensors = layers(2, b.Ranks, 0).Tensors
			e.training = train(b, version, owner)
			holder.call("Announce", Found{e.id, e.training.model, b.Run}, nil)
		}
		job.drop()
		mortal := startProcess(r, r.route)
		restart(0, mortal) // at the number that it holds
		e.pull(0)
		e.training.stepTo(5)
		e.fetchAndApply(5)

		// A pull that is waiting goes on waiting at the next trainer, which is further back.
		wait := e.start(Order{Kind: "pull", AtLeast: 6})
		mortal.kill()
		restart(4, r.owner)
		settle()
		e.training.stepTo(6)
		e.requireHas(6, wait())

		// What an earlier trainer has reached says nothing of this one.
		e.training.drop()
		earlier := e.training
		restart(2, r.owner)
		later := e.training
		e.training = earlier
		require.EqualValues(r, 6, e.requireTimesOut(Order{Kind: "pull", AtLeast: 3}).Version)
		e.training = later
		e.pull(2)
	})
}

func TestReplicaPlansAgainWhenTheOwnersKeysChange(t *testing.T) {
	withAndWithoutSnapshots(t, func(r *rig, job *training, holder *process) {
		s := job.state(form{})
		strict := holder.followAt(job, job.model, s)
		s.Partial = true
		partial := holder.followAt(job, job.model, s)
		pullTogether(0, strict, partial)

		job.Tensors = layers(3, 2, 0).Tensors
		job.publish(Publication{Version: 1, Moves: true})
		require.Equal(r, []string{"c"}, strict.fetchAndApply(1).Unread)

		renamed := *job
		renamed.Tensors = layers(3, 2, 0).Tensors
		renamed.Tensors[0].Key = "z"
		renamed.publish(Publication{Version: 2, Moves: true})
		seen := strict.start(Order{Kind: "pull"})()
		require.Contains(r, seen.Message, "a: nothing in the owner fills it")
		require.EqualValues(r, 1, seen.Version)
		partial.do(Order{Kind: "change"}) // which blanks what will no longer be written
		partial.training = &renamed
		require.Equal(r, []string{"a"}, partial.pull(2).Unwritten)
	})
}

func TestCloseEndsAPullThatIsWaiting(t *testing.T) {
	session := must(newManager(t, settingsFor("tcp")).OpenModel(smallModel(t).Model()))
	replica := must(session.NewReplica(rdma.ReplicaState{Arrays: state{bytesArray("w", make([]byte, 8), 8)}}, rdma.ReplicaOptions{}))
	waiting := must(replica.StartPull(1, rdma.NoTimeout))
	for range 2 {
		require.NoError(t, replica.Close(t.Context()))
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	require.ErrorContains(t, waiting.Wait(ctx), "closed")
	_, err := replica.Pull(ctx, 0)
	require.ErrorContains(t, err, "closed")
	_, err = replica.Apply(ctx)
	require.ErrorContains(t, err, "closed")
}

// One pull waits its turn, on the strength of what the first trainer has reached, while the replica turns to another.
func TestPullGivesNoLessThanItAskedForThoughTheTrainerChanges(t *testing.T) {
	m := newManager(t, settingsFor("tcp"))
	open := func(version int64) *rdma.ModelSession {
		return must(m.OpenModel(must(m.ExposeModel(smallTensors(m), rdma.ModelOptions{Version: version})).Model()))
	}
	behind := open(1)
	loading, loaded := make(chan bool), make(chan bool)
	s := rdma.ReplicaState{Arrays: state{bytesArray("w", make([]byte, 8), 8)}}
	replica := must(open(5).NewReplica(s, rdma.ReplicaOptions{}))
	defer func() { require.NoError(t, replica.Close(t.Context())) }()
	must(replica.Pull(t.Context(), 5))
	s.Loader = func(rdma.Model) ([]rdma.Load, error) { // holds the turn
		loading <- true
		<-loaded
		return nil, context.Canceled
	}
	go func() { _ = replica.SetState(s) }()
	<-loading
	go func() { _ = replica.Follow(t.Context(), behind) }()
	settle()
	pull := must(replica.StartPull(5, 300*time.Millisecond))
	settle()
	close(loaded)
	if err := pull.Wait(t.Context()); err == nil {
		require.EqualValues(t, 5, pull.Value())
	} else {
		require.ErrorIs(t, err, rdma.ErrTimeout)
	}
}

func TestReplicaRefusesLoadsThatCannotBeMade(t *testing.T) {
	session := must(newManager(t, settingsFor("tcp")).OpenModel(smallModel(t).Model()))
	for words, change := range map[string]func(l *rdma.Load){
		"has no v":           func(l *rdma.Load) { l.Key = "v" },
		"tensor 1 of":        func(l *rdma.Load) { l.Target = 1 },
		"tensor -1 of":       func(l *rdma.Load) { l.Target = -1 },
		"reaches outside":    func(l *rdma.Load) { l.Part.To.Offset = 1 },
		"outside its":        func(l *rdma.Load) { l.Part.To.Strides[0] = math.MinInt64 },
		"malformed":          func(l *rdma.Load) { l.Part.To.ItemSize = 0 },
		"is malformed":       func(l *rdma.Load) { l.Part.To.Shape[0] = math.MaxInt64 },
		"share memory":       func(l *rdma.Load) { l.Part.To.Strides[0] = 0 },
		"a load has shape":   func(l *rdma.Load) { l.Part.Strides = nil },
		"ours: ":             func(l *rdma.Load) { l.Part.Offset = 1 },
		"ours:":              func(l *rdma.Load) { l.Part.Strides[0] = math.MaxInt64 },
		"dtype int8 here":    func(l *rdma.Load) { l.Part.DType = "int8" },
		"uint8 in the owner": func(l *rdma.Load) { l.Part.Via = "float32" },
		"only part of it":    func(l *rdma.Load) { l.Part.To.Shape[0] = 7 },
	} {
		load := rdma.Load{Key: "w", Part: &rdma.LoadPart{Strides: []int64{1}, To: packed([]int64{8}, 1, false), DType: "uint8"}}
		change(&load)
		_, err := session.NewReplica(rdma.ReplicaState{
			Arrays: state{bytesArray("ours", make([]byte, 8), 8)},
			Loader: func(rdma.Model) ([]rdma.Load, error) { return []rdma.Load{load}, nil },
		}, rdma.ReplicaOptions{})
		require.ErrorIs(t, err, rdma.ErrInvalid, words)
		require.ErrorContains(t, err, words)
	}
}
