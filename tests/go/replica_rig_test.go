package rdma_test

import (
	"context"
	"io"
	"net"
	"net/rpc"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

// layers returns a model of matrices "a", "b" and so on, of 256 KiB each, whose rows are dealt out among the ranks.
func layers(count, ranks, copies int) Blueprint {
	b := Blueprint{Ranks: ranks, Copies: copies}
	for i := range count {
		t := TensorSpec{Key: string(rune('a' + i)), DType: "float32", ItemSize: 4, Shape: []int64{128, 512}}
		for rank := 0; rank <= ranks && ranks > 1; rank++ {
			t.Cuts = append(t.Cuts, int64(128*rank/ranks))
		}
		b.Tensors = append(b.Tensors, t)
	}
	return b
}

const layerSize = 256 << 10

// training is a Blueprint that is being served.
type training struct {
	Blueprint
	owners []*process // by rank
	model  rdma.Model
}

// train deals the ranks out among the owners.
func train(b Blueprint, version int64, owners ...*process) *training {
	t, parts := &training{Blueprint: b}, make([]rdma.Model, b.Ranks)
	for rank := range parts {
		t.owners = append(t.owners, owners[rank%len(owners)])
		t.owners[rank].call("StartPublishing", Publication{Blueprint: b, Rank: rank, Version: version, GPU: useGPU}, &parts[rank])
	}
	t.model = must(rdma.MergeModels(parts...))
	return t
}

func (t *training) publish(p Publication) {
	for rank, versions := range t.model.Buffers() {
		p.Blueprint, p.ID, p.Rank, p.GPU = t.Blueprint, versions.ID(), rank, useGPU
		t.owners[rank].call("Publish", p, nil)
	}
}

func (t *training) stepTo(version int64) { t.publish(Publication{Version: version}) }

func (t *training) drop() {
	for rank, versions := range t.model.Buffers() {
		var o Outcome
		t.owners[rank].call("Do", Step{Kind: "drop", Buffer: versions, Timeout: patience}, &o)
		require.Empty(t.owners[rank].t, o.Message)
	}
}

// engine is the test's end of a replica. Whatever it does, it checks that a version has its bytes.
type engine struct {
	*process
	StateSpec
	id       uint64
	training *training
	spoiled  int64 // the version that its user has overwritten in secret, or -1
}

var lastEngine atomic.Uint64

// tryToFollow returns the complaint if the replica cannot be made. model is the training's, perhaps by way of a proxy.
func (p *process) tryToFollow(t *training, model rdma.Model, s StateSpec) (e *engine, complaint string) {
	e = &engine{p, s, lastEngine.Add(1), t, -1}
	p.call("NewReplica", Hiring{Found: Found{e.id, model, t.Run}, StateSpec: s, GPU: useGPU}, &complaint)
	return e, complaint
}

func (p *process) followAt(t *training, model rdma.Model, s StateSpec) *engine {
	p.t.Helper()
	e, complaint := p.tryToFollow(t, model, s)
	require.Empty(p.t, complaint)
	return e
}

func (p *process) follow(t *training, f form) *engine { return p.followAt(t, t.model, t.state(f)) }

// start returns what waits for the outcome.
func (e *engine) start(o Order) (wait func() Seen) {
	if o.ID = e.id; o.Timeout == 0 {
		o.Timeout = patience
	}
	var seen Seen
	call := e.rpc.Go("Child.Operate", o, &seen, make(chan *rpc.Call, 1))
	return func() Seen {
		e.t.Helper()
		require.NoError(e.t, (<-call.Done).Error)
		if o.Kind == "spoil" {
			e.spoiled = seen.Version
		}
		if seen.Version >= 0 && seen.Version != e.spoiled {
			require.Equal(e.t, e.sums(&e.training.Blueprint, seen.Version), seen.Sums, "WRONG BYTES for version %d, after a %s", seen.Version, o.Kind)
		}
		return seen
	}
}

// do is for an order that has to succeed.
func (e *engine) do(o Order) Seen {
	e.t.Helper()
	seen := e.start(o)()
	require.Empty(e.t, seen.Message)
	return seen
}

func (e *engine) requireHas(version int64, seen Seen) Seen {
	e.t.Helper()
	require.Empty(e.t, seen.Message)
	require.Equal(e.t, [2]int64{version, version}, [2]int64{seen.Value, seen.Version}, "what it returned, and its Version")
	return seen
}

func (e *engine) pull(version int64) Seen {
	e.t.Helper()
	return e.requireHas(version, e.do(Order{Kind: "pull", AtLeast: version}))
}

// fetchAndApply returns what the fetch has seen.
func (e *engine) fetchAndApply(version int64) Seen {
	e.t.Helper()
	fetched := e.do(Order{Kind: "fetch", AtLeast: version})
	require.Equal(e.t, version, fetched.Value)
	e.requireHas(version, e.do(Order{Kind: "apply"}))
	return fetched
}

func (e *engine) close() { e.do(Order{Kind: "close"}) }

func (p *process) stats() (stats rdma.Stats) {
	p.call("Statistics", true, &stats)
	return stats
}

// pullTogether returns the sum of the replicas' statistics.
func pullTogether(version int64, engines ...*engine) (sum rdma.ReplicaStats) {
	var waits []func() Seen
	for _, e := range engines {
		waits = append(waits, e.start(Order{Kind: "pull", AtLeast: version}))
	}
	for i, wait := range waits {
		seen := engines[i].requireHas(version, wait())
		sum.FromOwners, sum.FromReplicas = sum.FromOwners+seen.FromOwners, sum.FromReplicas+seen.FromReplicas
		sum.SavedByDeltas += seen.SavedByDeltas
	}
	return sum
}

// processes starts some on the rig's route.
func (r *rig) processes(count int, env ...string) (all []*process) {
	for range count {
		all = append(all, startProcess(r, r.route, env...))
	}
	return all
}

// unlessShort leaves a test out under emulation, which is slow.
func unlessShort(t *testing.T) {
	if testing.Short() {
		t.Skip("needs a run without -short")
	}
}

// onPlainNetworks is for tests that TLS makes no difference to, and for those with a tap.
func onPlainNetworks(t *testing.T, test func(r *rig)) {
	unlessShort(t)
	onRoutesAmong(t, []string{"tcp", "ibverbs"}, test)
}

// A tap is a proxy to a process, over plain TCP, that sees the messages of its block service. Either function may be nil.
type tap struct {
	passes func(request wire.Message) bool // or else it is never answered
	damage func(method wire.Method, reply *wire.Message)
}

// before returns a handle that leads through the tap. See newProxy.
func (p tap) before(t testing.TB, b rdma.Buffer) rdma.Buffer {
	target := handleOf(t, b).Owner.Local
	return elsewhere(t, b, nil, serve(t, func(holder net.Conn) {
		owner, err := net.Dial("tcp", target)
		if err != nil {
			return
		}
		defer func() { _ = owner.Close() }()
		hello, err := wire.ReadHello(io.TeeReader(holder, owner))
		tapped := err == nil && hello.Service == wire.BlockService
		var methods sync.Map
		go func() {
			defer func() { _ = holder.Close() }()
			if !tapped {
				_, _ = io.Copy(holder, owner)
				return
			}
			for _, err := wire.ReadWelcome(io.TeeReader(owner, holder)); err == nil; {
				var reply wire.Message
				if reply, err = wire.ReadLongMessage(owner, wire.MaxBlockReply); err == nil {
					if method, _ := methods.LoadAndDelete(reply.ID); p.damage != nil {
						p.damage(method.(wire.Method), &reply)
					}
					_, err = holder.Write(reply.Append(nil))
				}
			}
		}()
		if !tapped {
			_, _ = io.Copy(owner, holder)
			return
		}
		for {
			request, err := wire.ReadMessage(holder)
			if err != nil {
				return
			}
			if methods.Store(request.ID, wire.Method(request.Code)); p.passes == nil || p.passes(request) {
				_, _ = owner.Write(request.Append(nil))
			}
		}
	}))
}

// beforeModel is before for a model of one rank.
func (p tap) beforeModel(t testing.TB, m rdma.Model) rdma.Model {
	handle := must(wire.ParseModel(must(m.MarshalBinary())))
	rank := &handle.Ranks[0]
	rank.Versions = handleOf(t, p.before(t, m.Buffers()[0]))
	for _, entry := range rank.Table.Entries {
		entry.Shards[0].Buffer.Owner = rank.Versions.Owner
	}
	return must(rdma.ParseModel(handle.Append(nil)))
}

// ration is a tap at which an owner prepares only so many more batches for a replica. That then stands still, midway.
type ration struct{ left atomic.Int64 }

func (r *ration) awaitEnd(t testing.TB) {
	require.Eventually(t, func() bool { return r.left.Load() < 0 }, patience, time.Millisecond)
}

func (r *ration) tap() tap {
	return tap{passes: func(request wire.Message) bool {
		return takeAtOnce(request) && (wire.Method(request.Code) != wire.PrepareMethod || r.left.Add(-1) >= 0)
	}}
}

// takeAtOnce passes every request. It is a replica's first taker, so that has its owner prepare every batch.
func takeAtOnce(request wire.Message) bool {
	report, err := wire.ParseReport(request.Body)
	if wire.Method(request.Code) != wire.ReportMethod || err != nil || report.Done > 0 || report.Contact.Owner == nil {
		return true
	}
	peer := link.NewPeer(report.Contact.Owner, false)
	defer peer.Close()
	client := link.NewClient(peer, wire.BlockService, wire.MaxBlockReply)
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if caller, err := client.Connect(ctx); err == nil { // or the replica has gone
		_, _ = caller.Call(ctx, wire.TakeMethod, (&wire.Take{Contact: report.Contact.Range, Round: report.Round}).Append(nil))
	}
	return true
}
