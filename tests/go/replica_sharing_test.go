package rdma_test

import (
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/shard"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

// followAll makes a replica in each process, with the forms in turn.
func followAll(t *training, holders []*process, forms ...form) (engines []*engine) {
	for i, p := range holders {
		engines = append(engines, p.follow(t, forms[i%len(forms)]))
	}
	return engines
}

func closeAll(engines []*engine) {
	for _, e := range engines {
		e.close()
	}
}

// tries is for figures that a pause of the machine can spoil, since a replica that is silent is gone round.
const tries = 5

// requireOwnersGive has replicas pull all-new bytes until about that many have come from the owners.
func requireOwnersGive(t *testing.T, job *training, want int64, pull func(version int64) int64) {
	t.Helper()
	var got []int64
	for version := int64(0); len(got) < tries; version += era {
		if version > 0 {
			job.stepTo(version)
		}
		if got = append(got, pull(version)); want <= got[len(got)-1] && got[len(got)-1] <= want+want/4 {
			return
		}
	}
	require.Failf(t, "wrong traffic", "%d bytes should have come from the owners, but there were %v", want, got)
}

func inTurn(engines []*engine) func(version int64) int64 {
	return func(version int64) (fromOwners int64) {
		for _, e := range engines {
			fromOwners += e.pull(version).FromOwners
		}
		return fromOwners
	}
}

func atOnce(engines []*engine) func(version int64) int64 {
	return func(version int64) int64 { return pullTogether(version, engines...).FromOwners }
}

func TestReplicasTakeAboutOneCopyFromTheOwner(t *testing.T) {
	onNetworkRoutes(t, func(r *rig) {
		job := train(layers(4, 1, 2), 0, r.owner)
		engines := followAll(job, r.processes(3), form{}, form{transposed: true})
		requireOwnersGive(r.T, job, job.size(), atOnce(engines))
		require.Positive(r, engines[0].stats().Replicas.FromReplicas+engines[1].stats().Replicas.FromReplicas)
		for _, e := range engines {
			stats := e.stats()
			require.Positive(r, stats.Bytes[r.transport()], "by the route under test")
		}
	})
}

func TestReplicasShareWhateverBlocksTheyHaveInCommon(t *testing.T) {
	onPlainNetworks(t, func(r *rig) {
		holders, all := r.processes(3), int64(4*layerSize)
		narrowed := map[string]int64{"tcp": all / 2, "ibverbs": all}[r.route] // an owner casts only what it sends in replies
		widened := map[string]int64{"tcp": all, "ibverbs": 3 * all}[r.route]  // and so does a replica
		for _, c := range []struct {
			name  string
			forms []form
			want  int64
		}{
			{"layouts", []form{{transposed: true}, {}, {transposed: true}}, all},
			{"keys", []form{{keys: []string{"a", "b"}}, {keys: []string{"b", "c"}}, {}}, all},
			{"row slices", []form{{slice: 0, among: 2}, {slice: 1, among: 2}, {}}, all},
			{"slices of a whole", []form{{}, {slice: 3, among: 4}, {slice: 0, among: 2}}, all},
			{"column slices", []form{{dim: 1, slice: 0, among: 2}, {dim: 1, slice: 1, among: 2}, {dim: 1, slice: 0, among: 2}}, all},
			{"narrower", []form{{dtype: "bfloat16"}, {dtype: "bfloat16", transposed: true}}, narrowed},
			{"wider", []form{{dtype: "float64"}, {dtype: "float64"}, {dtype: "float64"}}, widened},
			{"private", []form{{private: true}, {}, {private: true}}, 3 * all},
		} {
			r.Log(c.name)
			job := train(layers(4, 2, 2), 0, r.owner)
			engines := followAll(job, holders, c.forms...)
			requireOwnersGive(r.T, job, c.want, inTurn(engines))
			closeAll(engines)
			job.drop()
		}
	})
}

func TestReplicasOnTheOwnersHostOnlyRead(t *testing.T) {
	unlessShort(t)
	onRoutesAmong(t, []string{"memory"}, func(r *rig) {
		job := train(layers(2, 1, 2), 0, r.owner)
		engines := followAll(job, r.processes(2), form{})
		for version := range int64(2) {
			for _, e := range engines {
				require.Equal(r, rdma.ReplicaStats{FromOwners: job.size()}, e.pull(version).ReplicaStats)
				require.Zero(r, e.stats().Buffers)
			}
			job.stepTo(version + 1)
		}
	})
}

func TestReplicaThatJoinsLateOrIsBehindTakesNothingOld(t *testing.T) {
	onPlainNetworks(t, func(r *rig) {
		job := train(layers(2, 1, 2), 0, r.owner)
		engines := followAll(job, r.processes(3), form{})
		ahead, behind, late := engines[0], engines[1], engines[2]
		pullTogether(0, ahead, behind)
		job.stepTo(era)
		ahead.pull(era)
		job.stepTo(2 * era)
		// Only replicas of older versions are there to be had.
		require.Equal(r, rdma.ReplicaStats{FromOwners: job.size()}, late.pull(2*era).ReplicaStats)
		require.Equal(r, rdma.ReplicaStats{FromReplicas: job.size()}, behind.fetchAndApply(2*era).ReplicaStats)
		ahead.pull(2 * era)
	})
}

func TestOwnerHashesOnlyOnceAReplicaHasATaker(t *testing.T) {
	onPlainNetworks(t, func(r *rig) {
		var hashed atomic.Int64
		counter := tap{passes: func(request wire.Message) bool {
			if wire.Method(request.Code) == wire.PrepareMethod {
				for _, b := range must(wire.ParsePrepare(request.Body)).Blocks {
					hashed.Add(shard.Elements(b.Shape) * b.ItemSize)
				}
			}
			return true
		}}
		job, holders := train(layers(12, 1, 2), 0, r.owner), r.processes(2) // more than one request has room for
		first := holders[0].followAt(job, counter.beforeModel(r, job.model), job.state(form{}))
		require.Equal(r, job.size(), first.pull(0).FromOwners)
		require.Zero(r, hashed.Load())
		require.Positive(r, holders[1].follow(job, form{}).pull(0).FromReplicas)
		require.Eventually(r, func() bool { return hashed.Load() == job.size() }, patience, time.Millisecond)
	})
}

func TestReplicaThatGetsNoTrueHashesIsGoneRound(t *testing.T) {
	onPlainNetworks(t, func(r *rig) {
		holders := r.processes(2)
		for _, spoil := range []func(reply *wire.Message){
			func(reply *wire.Message) { reply.Code, reply.Body = byte(wire.Unknown), nil },
			func(reply *wire.Message) { reply.Body = (&wire.Blocks{}).Encode() },
			func(reply *wire.Message) {
				blocks := must(wire.ParseBlocks(reply.Body))
				blocks.All[0].Hash++
				reply.Body = blocks.Encode()
			},
		} {
			spoiler := tap{damage: func(method wire.Method, reply *wire.Message) {
				if method == wire.PrepareMethod {
					spoil(reply)
				}
			}}
			job := train(layers(3, 1, 2), 0, r.owner)
			engines := []*engine{holders[0].followAt(job, spoiler.beforeModel(r, job.model), job.state(form{})), holders[1].follow(job, form{})}
			engines[0].pull(0)
			require.Positive(r, engines[1].pull(0).FromOwners)
			closeAll(engines)
		}
	})
}

func (p *process) awaitFromReplicas(atLeast int64) {
	p.t.Helper()
	require.Eventually(p.t, func() bool { return p.stats().Replicas.FromReplicas >= atLeast }, patience, 5*time.Millisecond)
}

// stallMidway starts a pull that gets some blocks, and then no more.
func (p *process) stallMidway(t *training) {
	var r ration
	r.left.Store(4)
	p.followAt(t, r.tap().beforeModel(p.t, t.model), t.state(form{})).start(Order{Kind: "pull"})
	r.awaitEnd(p.t)
}

func TestReplicasGoRoundASenderThatIsKilledOrFrozenMidway(t *testing.T) {
	onPlainNetworks(t, func(r *rig) {
		holders := r.processes(2)
		for _, harm := range []func(*process){(*process).kill, (*process).freeze} {
			job, head := train(layers(4, 1, 2), 0, r.owner), startProcess(r, r.route)
			head.stallMidway(job)
			engines := followAll(job, holders, form{})
			var waits []func() Seen
			for _, e := range engines {
				before := e.stats().Replicas.FromReplicas
				waits = append(waits, e.start(Order{Kind: "pull"}))
				e.awaitFromReplicas(before + 1)
			}
			harm(head)
			var fromOwners int64
			for i, wait := range waits {
				fromOwners += engines[i].requireHas(0, wait()).FromOwners
			}
			assert.Less(r, fromOwners, 2*job.size()-layerSize/2, "they kept nothing, and shared nothing")
		}
	})
}

func TestReplicaWhoseUserHasChangedItSpoilsNobody(t *testing.T) {
	onPlainNetworks(t, func(r *rig) {
		holders := r.processes(2)
		// Each of these lands by a way of its own: in place, by way of a copy, and from a reply.
		for _, forms := range [][]form{{{}}, {{}, {transposed: true}}, {{dtype: "float64"}}} {
			job := train(layers(3, 1, 2), 0, r.owner)
			engines := followAll(job, holders, forms...)
			engines[0].pull(0)
			engines[0].do(Order{Kind: "spoil", Array: 1})
			require.GreaterOrEqual(r, engines[1].pull(0).FromOwners, int64(layerSize))
			closeAll(engines)
		}
	})
}

func TestReplicaIsNotHeldUpByAFrozenTaker(t *testing.T) {
	onPlainNetworks(t, func(r *rig) {
		job := train(layers(8, 1, 3), 0, r.owner)
		engines := followAll(job, r.processes(2), form{})
		source, taker := engines[0], engines[1]
		source.pull(0)
		wait := taker.start(Order{Kind: "churn", AtLeast: 2 * era})
		taker.awaitFromReplicas(job.size() + job.size()/2)
		taker.freeze()
		job.stepTo(era)
		source.pull(era)
		source.do(Order{Kind: "move", Array: 7})
		job.stepTo(2 * era)
		source.fetchAndApply(2 * era)
		taker.resume()
		taker.requireHas(2*era, wait())
	})
}

func TestReplicaThatCannotListenStillTakesFromOthers(t *testing.T) {
	onPlainNetworks(t, func(r *rig) {
		_, taken, _ := net.SplitHostPort(serve(r, func(net.Conn) {}))
		job := train(layers(2, 1, 2), 0, r.owner)
		deaf, other := startProcess(r, r.route, "MONARCH_RDMA_PORT="+taken).follow(job, form{}), startProcess(r, r.route).follow(job, form{})
		requireOwnersGive(r.T, job, job.size(), inTurn([]*engine{other, deaf}))
		job.stepTo(tries * era)
		deaf.pull(tries * era)
		require.Equal(r, job.size(), other.pull(tries*era).FromOwners)
		require.Zero(r, deaf.stats().Buffers)
	})
}

func TestOwnerWithNoSnapshotsSaysOnceWhatTheyWouldGain(t *testing.T) {
	unlessShort(t)
	log := must(os.Create(filepath.Join(t.TempDir(), "log")))
	defer func() { _ = log.Close() }()
	settings := settingsFor("tcp")
	settings.Logger = slog.New(slog.NewTextHandler(log, nil))
	m := newManager(t, settings)
	owner := must(m.ExposeModel(smallTensors(m), rdma.ModelOptions{}))
	session := must(newManager(t, settingsFor("tcp")).OpenModel(owner.Model()))
	advice := func() int { return strings.Count(string(must(os.ReadFile(log.Name()))), "snapshots=2") }
	pull := func(options rdma.ReplicaOptions) {
		replica := must(session.NewReplica(rdma.ReplicaState{Arrays: state{bytesArray("w", make([]byte, 8), 8)}}, options))
		for range 2 {
			must(replica.Pull(t.Context(), 0))
			requireUpdates(t, owner)
		}
		require.NoError(t, replica.Close(t.Context()))
	}
	pull(rdma.ReplicaOptions{})
	pull(rdma.ReplicaOptions{Private: true})
	settle()
	require.Zero(t, advice(), "one replica would gain little")
	for range 3 {
		pull(rdma.ReplicaOptions{})
	}
	require.Eventually(t, func() bool { return advice() > 0 }, patience, time.Millisecond)
	settle()
	require.Equal(t, 1, advice())
}

func (p *process) holdings() (h Holdings) {
	p.call("Holdings", true, &h)
	return h
}

// cycle has replicas come, take that many versions in every way, and go.
func cycle(job *training, holders []*process, first, count int64) {
	engines := followAll(job, holders, form{})
	for version := first; version < first+count; version++ {
		job.stepTo(version)
		engines[0].pull(version)
		engines[1].fetchAndApply(version)
		engines[0].do(Order{Kind: "move"})
	}
	closeAll(engines)
}

func TestReplicasLeaveNothingBehindAndNothingPolls(t *testing.T) {
	unlessShort(t)
	var resting []*process
	for _, route := range slices.DeleteFunc(routes(), func(route string) bool { return route == "relay" || route == "tls" }) {
		t.Log(route)
		owner, holders := startProcess(t, route), []*process{startProcess(t, route), startProcess(t, route)}
		b := layers(1, 1, 2)
		b.Tensors[0].Shape = []int64{4, 4}
		job, everyone := train(b, 0, owner), append([]*process{owner}, holders...)
		requireSteady(t, everyone, func(first, count int64) { cycle(job, holders, first, count) })
		for _, p := range holders {
			require.Zero(t, p.stats().Buffers)
		}
		// These stay open, and go on serving.
		job.stepTo(1e6)
		pullTogether(1e6, followAll(job, holders, form{})...)
		resting = append(resting, everyone...)
	}
	requireRest(t, resting...)
}

// requireSteady is requireNoGrowth for work on versions.
func requireSteady(t *testing.T, processes []*process, work func(first, count int64)) {
	const first = 40 // more than a quarantine keeps
	const ending = 4 // goroutines that a busy host has not let finish yet
	work(1, first)
	var grown []Holdings
	for count := int64(first); count <= 16*first; count *= 2 {
		var before []Holdings
		for _, p := range processes {
			before = append(before, p.holdings())
		}
		work(count+1, count)
		grown = nil
		for i, p := range processes {
			was, is := before[i], p.holdings()
			if int64(is.Objects-was.Objects) >= count || int64(is.Bytes-was.Bytes) >= 256*count || is.Descriptors > was.Descriptors || is.Goroutines > was.Goroutines+ending {
				grown = append(grown, was, is)
			}
		}
		if grown == nil {
			return
		}
	}
	require.Empty(t, grown, "before and after")
}
