package rdma_test

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/cast"
	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

// nearby is a model with snapshots and its replicas, each with a manager of its own in this process.
type nearby struct {
	testing.TB
	Blueprint
	owner  *rdma.ModelOwner
	memory []placed
}

func newNearby(t testing.TB) *nearby {
	n := &nearby{TB: t, Blueprint: layers(2, 1, 2)}
	var originals []rdma.Original
	for at := range n.Tensors {
		n.Tensors[at].Shape = []int64{16, 32}
		a := n.shard(at, 0, 0)
		n.memory = append(n.memory, n.unwatched(a.Data))
		originals = append(originals, rdma.Original{Key: n.Tensors[at].Key, Array: arrayIn(a, n.memory[at])})
	}
	n.owner = must(newManager(t, settingsFor("tcp")).ExposeSnapshots(t.Context(), originals, 2, rdma.ModelOptions{}))
	return n
}

// unwatched has to come before the manager that uses the memory is made.
func (n *nearby) unwatched(contents []byte) placed {
	g := placeUnwatched(contents, false, false)
	n.Cleanup(g.free)
	return g
}

func (n *nearby) stepTo(version int64) {
	update := must(n.owner.StartUpdateTo(version, rdma.NoTimeout))
	require.NoError(n, update.Ready.Wait(context.Background()))
	update.Begin()
	for at, g := range n.memory {
		g.store(n.values(at, version))
	}
	require.NoError(n, update.Commit(context.Background()))
}

// follow returns a replica's pull, which checks the bytes of any version that the replica then claims.
func (n *nearby) follow(model rdma.Model) (pull func(t testing.TB, timeout time.Duration) error) {
	var arrays state
	var memory []placed
	for at, t := range n.Tensors {
		a := n.shard(at, 0, era)
		memory = append(memory, n.unwatched(a.Data))
		arrays = append(arrays, rdma.Named[rdma.Array]{Key: t.Key, Value: arrayIn(a, memory[at])})
	}
	replica := must(must(newManager(n, settingsFor("tcp")).OpenModel(model)).NewReplica(rdma.ReplicaState{Arrays: arrays}, rdma.ReplicaOptions{}))
	n.Cleanup(func() { require.NoError(n, replica.Close(context.Background())) })
	return func(t testing.TB, timeout time.Duration) error {
		err := must(replica.StartPull(0, timeout)).Wait(context.Background())
		version, ok := replica.Version()
		require.True(t, ok || err != nil)
		for at, g := range memory {
			require.True(t, g.intact() && (!ok || bytes.Equal(n.values(at, version), g.inner())), "WRONG BYTES")
		}
		return err
	}
}

// tapSources returns a tap to an owner, which leads on through another to the replicas that it names.
func tapSources(t testing.TB, owner, peer tap) tap {
	damage := owner.damage
	owner.damage = func(method wire.Method, reply *wire.Message) {
		if sources, err := wire.ParseSources(reply.Body); method == wire.ReportMethod && err == nil {
			for i := range sources.All {
				contact := &sources.All[i].Contact
				*contact = handleOf(t, peer.before(t, must(rdma.ParseBuffer(contact.Append(nil)))))
			}
			reply.Body = sources.Append(nil)
		}
		if damage != nil {
			damage(method, reply)
		}
	}
	return owner
}

func dialBlocks(t testing.TB, h wire.Handle) modelStream {
	conn := dial(t, "unix", fmt.Sprintf("@monarch_rdma/%x", h.Owner.Instance.Alias())).(*net.UnixConn)
	must(conn.Write(hello(h, wire.BlockService)))
	require.Equal(t, wire.Accepted, must(wire.ReadWelcome(conn)).Verdict)
	return modelStream{UnixConn: conn}
}

// overheard is true requests, with their keys, and the processes that they are for.
type overheard struct {
	owner, peer wire.Handle
	prepare     wire.Prepare
	report      wire.Report
	take        wire.Take
}

// overhear has two replicas go from version 0 to 1, the second by way of the first.
func (n *nearby) overhear() (o overheard) {
	requests := make(chan wire.Message, 1000)
	listen := tap{passes: func(request wire.Message) bool {
		requests <- request
		return true
	}}
	// A report may be answered after this has returned, when a fuzz test's methods must not be called.
	var mu sync.Mutex
	redirect := tapSources(n, tap{}, listen).damage
	defer func() {
		mu.Lock()
		defer mu.Unlock()
		redirect = func(wire.Method, *wire.Message) {}
	}()
	toSources := tap{damage: func(method wire.Method, reply *wire.Message) {
		mu.Lock()
		defer mu.Unlock()
		redirect(method, reply)
	}}
	first, second := n.follow(listen.beforeModel(n, n.owner.Model())), n.follow(toSources.beforeModel(n, n.owner.Model()))
	for version := range int64(2) {
		if version > 0 {
			n.stepTo(version)
		}
		require.NoError(n, first(n, patience))
		require.NoError(n, second(n, patience))
	}
	for len(requests) > 0 {
		switch request := <-requests; wire.Method(request.Code) {
		case wire.PrepareMethod:
			o.prepare = must(wire.ParsePrepare(request.Body))
		case wire.ReportMethod:
			o.report = must(wire.ParseReport(request.Body))
		case wire.TakeMethod:
			o.take = must(wire.ParseTake(request.Body))
		}
	}
	o.owner, o.peer = handleOf(n, n.owner.Model().Buffers()[0]), o.report.Contact
	return o
}

func TestBlockServiceGivesNothingWithoutAKeyOrBeyondABuffer(t *testing.T) {
	o := newNearby(t).overhear()
	owner, peer := dialBlocks(t, o.owner), dialBlocks(t, o.peer)
	prepare := func(change func(b *wire.OwnedBlock)) (wire.Status, []byte) {
		block := o.prepare.Blocks[0]
		block.Inline, block.Shape, block.Strides = true, slices.Clone(block.Shape), slices.Clone(block.Strides)
		change(&block)
		return owner.call(wire.PrepareMethod, (&wire.Prepare{Blocks: []wire.OwnedBlock{block}}).Append(nil))
	}
	form := func(status wire.Status, reply []byte) wire.Form {
		return must(wire.ParseBlocks(must(reply, status.Err()))).All[0].Form
	}
	require.Equal(t, wire.Patch, form(prepare(func(*wire.OwnedBlock) {})))
	require.Equal(t, wire.Inline, form(prepare(func(b *wire.OwnedBlock) { b.Base.Key[0]++ })), "a patch would tell of the base")
	for i, change := range []func(b *wire.OwnedBlock){
		func(b *wire.OwnedBlock) { b.Buffer.Key[0]++ },
		func(b *wire.OwnedBlock) { b.Buffer.Size++ },
		func(b *wire.OwnedBlock) { b.Buffer.Size = 8 },
		func(b *wire.OwnedBlock) { b.Buffer.Offset = math.MaxUint64 },
		func(b *wire.OwnedBlock) { b.Offset = -4 },
		func(b *wire.OwnedBlock) { b.Offset = math.MaxInt64 },
		func(b *wire.OwnedBlock) { b.Strides[0] = math.MinInt64 },
		func(b *wire.OwnedBlock) { b.Shape, b.Strides = []int64{wire.MaxBlockSize}, []int64{0} },
		func(b *wire.OwnedBlock) { b.ItemSize = 0 },
		func(b *wire.OwnedBlock) { b.ItemSize = 3 },
		func(b *wire.OwnedBlock) { b.From, b.To = uint8(cast.Float64), uint8(cast.Float16) },
		func(b *wire.OwnedBlock) { b.From, b.To = uint8(cast.Float32), 99 },
	} {
		status, reply := prepare(change)
		assert.NotEqual(t, wire.OK, status, i)
		assert.Empty(t, reply, i)
	}

	require.Equal(t, wire.Patch, form(peer.call(wire.TakeMethod, o.take.Append(nil))))
	otherRound := o.take
	otherRound.Round++
	o.take.Contact.Key[0]++
	o.report.Gate.Key[0]++
	for i, ask := range []func() (wire.Status, []byte){
		func() (wire.Status, []byte) { return peer.call(wire.TakeMethod, otherRound.Append(nil)) },
		func() (wire.Status, []byte) { return peer.call(wire.TakeMethod, o.take.Append(nil)) },
		func() (wire.Status, []byte) { return peer.call(wire.OverlapMethod, o.take.Append(nil)) },
		func() (wire.Status, []byte) { return owner.call(wire.ReportMethod, o.report.Append(nil)) },
		func() (wire.Status, []byte) { return owner.call(wire.QuitMethod, o.report.Append(nil)) },
	} {
		status, reply := ask()
		assert.Equal(t, wire.Unknown, status, i)
		assert.Empty(t, reply, i)
	}
}

// FuzzBlockService sends an owner and a replica any request, with the keys of their buffers. Each has to be answered.
// No replica reports to that owner afterwards, so nobody dials an address that a request has named.
func FuzzBlockService(f *testing.F) {
	o := newNearby(f).overhear()
	block := &o.prepare.Blocks[0]
	// What differs from run to run has a fixed spelling in the corpus.
	secrets := [][]byte{block.Buffer.Key[:], block.Base.Key[:], o.report.Gate.Key[:], o.take.Contact.Key[:], wire.AppendValue(nil, int64(o.take.Round))}
	spelling := func(i int) []byte { return bytes.Repeat([]byte{0xc0 + byte(i)}, len(secrets[i])) }
	add := func(method wire.Method, body []byte) {
		for i, secret := range secrets {
			body = bytes.ReplaceAll(body, secret, spelling(i))
		}
		f.Add(uint8(method), body)
		for at := 0; at < min(len(body), 120); at += 7 {
			damaged := slices.Clone(body)
			damaged[at] ^= 0x7e
			f.Add(uint8(method), damaged)
		}
	}
	add(wire.PrepareMethod, o.prepare.Append(nil))
	block.From, block.To, block.Inline = uint8(cast.Float32), uint8(cast.Float64), true
	add(wire.PrepareMethod, o.prepare.Append(nil))
	add(wire.ReportMethod, o.report.Append(nil))
	add(wire.QuitMethod, o.report.Append(nil))
	add(wire.OverlapMethod, o.take.Append(nil))
	o.take.Patches = false
	add(wire.TakeMethod, o.take.Append(nil))
	f.Fuzz(func(t *testing.T, method uint8, body []byte) {
		for i, secret := range secrets {
			body = bytes.ReplaceAll(body, spelling(i), secret)
		}
		for _, h := range []wire.Handle{o.owner, o.peer} {
			s := dialBlocks(t, h)
			must(s.Write((&wire.Message{Code: method, Body: body[:min(len(body), wire.MaxBody)]}).Append(nil)))
			reply, err := wire.ReadLongMessage(s, wire.MaxBlockReply)
			require.NoError(t, err)
			if m := wire.Method(method); wire.Status(reply.Code) == wire.OK && (m == wire.PrepareMethod || m == wire.TakeMethod) {
				must(wire.ParseBlocks(reply.Body))
			}
		}
	})
}

// FuzzReplica damages every reply of one method, from the owner or from another replica, to a pull of
// whole blocks or of patches. A pull goes round another replica. With its owner it may fail, but the next succeeds.
func FuzzReplica(f *testing.F) {
	methods := []wire.Method{wire.PrepareMethod, wire.ReportMethod, wire.TakeMethod, wire.OverlapMethod}
	for method := range uint8(len(methods)) {
		f.Add(method, false, uint8(0), uint16(1), []byte{}, true)
		f.Add(method, true, uint8(0xee), uint16(0), []byte{}, false)
	}
	for _, at := range []uint16{2, 3, 12, 40, 53} { // a block's form, its hash, and its patch or where it lies
		f.Add(uint8(0), true, uint8(0), at, []byte{4}, false)
		f.Add(uint8(2), true, uint8(0), at, []byte{4}, false)
		f.Add(uint8(2), false, uint8(0), at, []byte{4}, false)
	}
	f.Add(uint8(1), false, uint8(0), uint16(18), []byte{1}, false) // a source's layout
	if testing.Short() {
		f.Skip("needs a run without -short")
	}
	f.Fuzz(func(t *testing.T, which uint8, patches bool, status uint8, at uint16, patch []byte, cut bool) {
		var armed atomic.Bool
		n, chosen := newNearby(t), methods[int(which)%len(methods)]
		hostile := tap{passes: takeAtOnce, damage: func(method wire.Method, reply *wire.Message) {
			if method != chosen || !armed.Load() {
				return
			}
			body, start := slices.Clone(reply.Body), min(int(at), len(reply.Body))
			if copy(body[start:], patch); cut {
				body = body[:start]
			}
			if method != wire.ReportMethod || namesNobodyElse(body, reply.Body) {
				reply.Code, reply.Body = reply.Code^status, body
			}
		}}
		source, victim := n.follow(n.owner.Model()), n.follow(tapSources(t, hostile, hostile).beforeModel(t, n.owner.Model()))
		if patches {
			require.NoError(t, victim(t, patience))
			require.NoError(t, source(t, patience))
			n.stepTo(1)
		}
		if chosen != wire.PrepareMethod {
			require.NoError(t, source(t, patience))
		}
		armed.Store(true)
		if chosen == wire.TakeMethod || chosen == wire.OverlapMethod {
			require.NoError(t, victim(t, patience))
		} else {
			require.NotContains(t, fmt.Sprint(victim(t, time.Second)), "internal error")
		}
		armed.Store(false)
		require.NoError(t, victim(t, patience))
	})
}

// namesNobodyElse reports whether a damaged list of sources can lead only where the true one does.
func namesNobodyElse(damaged, original []byte) bool {
	sources, err := wire.ParseSources(damaged)
	return err != nil || !slices.ContainsFunc(sources.All, func(s wire.Source) bool { return !bytes.Contains(original, s.Contact.Append(nil)) })
}
