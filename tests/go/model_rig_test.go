package rdma_test

import (
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

// trainer is the test's end of one rank.
type trainer struct {
	*process
	model rdma.Model
}

func (p *process) newRank(spec RankSpec) *trainer {
	t := &trainer{process: p}
	spec.GPU = useGPU
	p.call("NewRank", spec, &t.model)
	return t
}

func (t *trainer) do(method string, update Training, reply any) {
	t.t.Helper()
	update.Rank = t.model.Buffers()[0].ID()
	t.call(method, update, reply)
}

func (t *trainer) ask(update Training) (atOnce bool) {
	t.do("AskToUpdate", update, &atOnce)
	return atOnce
}

func (t *trainer) tryToBegin() (complaint string) {
	t.do("BeginUpdate", Training{}, &complaint)
	return complaint
}

func (t *trainer) begin() {
	t.t.Helper()
	require.Empty(t.t, t.tryToBegin())
}

func (t *trainer) end(update Training) { t.do("EndUpdate", update, nil) }

// giveUp ends an update that has not begun.
func (t *trainer) giveUp() { t.end(Training{Fails: true}) }

func (t *trainer) step(update Training) {
	t.t.Helper()
	t.ask(update)
	t.begin()
	t.end(update)
}

func (t *trainer) hasSeed(seed uint64) (holds bool) {
	t.do("RankHolds", Training{Seed: seed}, &holds)
	return holds
}

// job is a model with a process for each rank, and a plan to read all of it here.
type job struct {
	*rig
	Weights
	ranks   []*trainer
	model   rdma.Model
	session *rdma.ModelSession
	local   state
	plan    *rdma.ModelPlan
}

// newJob puts the first rank in the rig's owner.
func (r *rig) newJob(w Weights) *job {
	ranks := []*trainer{r.owner.newRank(RankSpec{Weights: w})}
	for rank := 1; rank < w.Ranks; rank++ {
		ranks = append(ranks, startProcess(r, r.route).newRank(RankSpec{Weights: w, Rank: rank}))
	}
	return r.jobOf(w, ranks...)
}

// newProxiedJob reaches its last rank through a proxy. See [proxyModel].
func (r *rig) newProxiedJob(w Weights, inspect func(request wire.Message) bool) *job {
	var ranks []*trainer
	for rank := range w.Ranks {
		ranks = append(ranks, startProcess(r, r.route).newRank(RankSpec{Weights: w, Rank: rank}))
	}
	last := ranks[w.Ranks-1]
	last.model = proxyModel(r, last.model, inspect, func(*wire.Message) {})
	return r.jobOf(w, ranks...)
}

func (r *rig) jobOf(w Weights, ranks ...*trainer) *job {
	var parts []rdma.Model
	for _, rank := range ranks {
		parts = append(parts, rank.model)
	}
	j := &job{rig: r, Weights: w, ranks: ranks, model: must(rdma.MergeModels(parts...)), local: w.whole(poison)}
	j.session = must(r.OpenModel(j.model))
	j.plan = must(j.session.PlanRead(j.local, rdma.PlanOptions{}))
	return j
}

var twoRanks = Weights{Ranks: 2, Rows: 5, Columns: 3000}

func (j *job) step(update Training) {
	j.Helper()
	for _, rank := range j.ranks {
		rank.step(update)
	}
}

func (j *job) startRead(timeout time.Duration) *rdma.ModelTransfer {
	return must(j.plan.Start(timeout))
}

// finish returns the version and the seed of a read, which has to succeed with one seed's bytes.
func (j *job) finish(read *rdma.ModelTransfer) (int64, uint64) {
	j.Helper()
	require.NoError(j, read.Wait(j.ctx))
	seed, err := j.seedOf(j.local)
	require.NoError(j, err)
	return read.Value(), seed
}

func (j *job) requireGives(read *rdma.ModelTransfer, version int64, seed uint64) {
	j.Helper()
	gotVersion, gotSeed := j.finish(read)
	require.Equal(j, version, gotVersion, "version")
	require.Equal(j, seed, gotSeed, "seed")
}

func (j *job) requireVersion(version int64, seed uint64) {
	j.Helper()
	j.requireGives(j.startRead(patience), version, seed)
}

// requireNothingToRead checks that a read times out, and in the end that it says so in those words.
func (j *job) requireNothingToRead(words ...string) {
	j.Helper()
	for timeout := 100 * time.Millisecond; ; timeout *= 2 {
		err := j.startRead(timeout).Wait(j.ctx)
		require.ErrorIs(j, err, rdma.ErrTimeout)
		if containsAll(err.Error(), words) {
			return
		}
		require.Less(j, timeout, patience/8, "%q are not all in: %v", words, err)
	}
}

func (j *job) write(seed uint64) (int64, error) {
	plan := must(j.session.PlanWrite(j.whole(seed), rdma.PlanOptions{}))
	defer plan.Release()
	return plan.Run(j.ctx)
}

// proxyModel returns a rank's handle that leads through a proxy, over plain TCP. inspect sees
// each request to the model service, and one with no code for each new stream. If it
// returns false, the stream is cut instead. damage may change each reply.
func proxyModel(t testing.TB, m rdma.Model, inspect func(request wire.Message) bool, damage func(reply *wire.Message)) rdma.Model {
	target := handleOf(t, m.Buffers()[0]).Owner.Local
	address := serve(t, func(holder net.Conn) {
		owner, err := net.Dial("tcp", target)
		if err != nil {
			return
		}
		defer func() { _ = owner.Close() }()
		hello, err := wire.ReadHello(io.TeeReader(holder, owner))
		if err != nil || hello.Service != wire.ModelService {
			go func() {
				_, _ = io.Copy(holder, owner)
				_ = holder.Close()
			}()
			_, _ = io.Copy(owner, holder)
			return
		}
		go func() {
			for _, err := wire.ReadWelcome(io.TeeReader(owner, holder)); err == nil; {
				var reply wire.Message
				if reply, err = wire.ReadMessage(owner); err == nil {
					damage(&reply)
					_, err = holder.Write(reply.Append(nil))
				}
			}
			_ = holder.Close()
		}()
		for goesOn := inspect(wire.Message{}); goesOn; {
			request, err := wire.ReadMessage(holder)
			if goesOn = err == nil && inspect(request); goesOn {
				_, _ = owner.Write(request.Append(nil))
			}
		}
	})
	handle := must(wire.ParseModel(must(m.MarshalBinary())))
	rank := &handle.Ranks[0]
	rank.Versions = handleOf(t, elsewhere(t, m.Buffers()[0], nil, address))
	for _, entry := range rank.Table.Entries {
		entry.Shards[0].Buffer.Owner = rank.Versions.Owner
	}
	return must(rdma.ParseModel(handle.Append(nil)))
}

// modelStream is a stream to a rank's model service, which sends only what the test says.
type modelStream struct {
	*net.UnixConn
	gate wire.Range
}

func dialModel(t testing.TB, m rdma.Model) modelStream {
	h := handleOf(t, m.Buffers()[0])
	conn := dial(t, "unix", fmt.Sprintf("@monarch_rdma/%x", h.Owner.Instance.Alias())).(*net.UnixConn)
	must(conn.Write(hello(h, wire.ModelService)))
	require.Equal(t, wire.Accepted, must(wire.ReadWelcome(conn)).Verdict)
	return modelStream{conn, h.Range}
}

func (s modelStream) call(method wire.Method, body []byte) (wire.Status, []byte) {
	must(s.Write((&wire.Message{Code: byte(method), Body: body}).Append(nil)))
	reply := must(wire.ReadMessage(s))
	return wire.Status(reply.Code), reply.Body
}

func (s modelStream) state(method wire.Method, body []byte) wire.GateState {
	status, reply := s.call(method, body)
	return must(wire.ParseGateState(must(reply, status.Err())))
}

func (s modelStream) look() wire.GateState { return s.state(wire.LookMethod, s.gate.Append(nil)) }

func (s modelStream) enter(request wire.Enter) wire.GateState {
	request.Gate = s.gate
	return s.state(wire.EnterMethod, request.Append(nil))
}

func containsAll(text string, words []string) bool {
	return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(text, word) })
}
