package rdma_test

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

func smallTensors(m *rdma.Manager, options ...rdma.ExposeOption) []rdma.Named[rdma.Tensor] {
	return []rdma.Named[rdma.Tensor]{{Key: "w", Value: must(m.ExposeTensor(rdma.NewArray(pattern(8, 1), "uint8", 1, 8), options...))}}
}

func smallModel(t testing.TB, options ...rdma.ExposeOption) *rdma.ModelOwner {
	m := newManager(t, settingsFor("tcp"))
	return must(m.ExposeModel(smallTensors(m, options...), rdma.ModelOptions{Outline: "{}"}, options...))
}

// requireUpdates checks that nobody holds the gate, since it puts nobody out.
func requireUpdates(t testing.TB, owner *rdma.ModelOwner) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	update := must(owner.StartUpdate(rdma.NoTimeout))
	defer update.End(true)
	require.NoError(t, update.Ready.Wait(ctx))
	update.Begin()
}

// FuzzModelService sends anything at all, with the gate's key. Once the stream has ended, nothing of it may be left.
func FuzzModelService(f *testing.F) {
	owner := smallModel(f)
	gate := handleOf(f, owner.Model().Buffers()[0]).Range
	anyKey := gate
	copy(anyKey.Key[:], "the gate's key..")
	request := func(method wire.Method, body []byte) []byte {
		return (&wire.Message{Code: byte(method), Body: body}).Append(nil)
	}
	read := request(wire.EnterMethod, (&wire.Enter{Gate: anyKey, Place: 1, Wait: math.MaxInt64}).Append(nil))
	write := request(wire.EnterMethod, (&wire.Enter{Gate: anyKey, Place: 2, Wait: -1, Deadline: 1e6, Write: true, Disposable: true}).Append(nil))
	start, commit := request(wire.StartMethod, wire.AppendValue(nil, 2)), request(wire.ExitMethod, (&wire.Exit{Place: 2, Writes: 1}).Append(nil))
	digest := request(wire.DigestMethod, (&wire.Digest{Place: 1, Entries: []int64{0, -1, 1}}).Append(nil))
	fetch := request(wire.FetchMethod, (&wire.Fetch{Gate: anyKey, Generation: 1, Offset: 1}).Append(nil))
	look := request(wire.LookMethod, anyKey.Append(nil))
	for _, seed := range [][][]byte{{read, digest, fetch, look}, {write, start, commit, commit}, {write, start, read, write}, {read, write, start, digest}} {
		whole := slices.Concat(seed...)
		f.Add(whole)
		for at := 0; at < len(whole); at += 5 {
			damaged := slices.Clone(whole)
			damaged[at] ^= 0xff
			f.Add(damaged)
		}
	}
	f.Add(pattern(1000, 1))
	f.Fuzz(func(t *testing.T, data []byte) {
		s := dialModel(t, owner.Model())
		go func() {
			_, _ = s.Write(bytes.ReplaceAll(data, anyKey.Key[:], gate.Key[:]))
			_ = s.CloseWrite()
		}()
		say(t, s)
		requireUpdates(t, owner)
		require.True(t, dialModel(t, owner.Model()).enter(wire.Enter{}).Inside)
	})
}

// FuzzModelHolder damages one reply of one rank, to a read that fetches a table and an outline and compares hashes.
// The read may fail, but it ends, and the next one succeeds.
func FuzzModelHolder(f *testing.F) {
	m := newManager(f, settingsFor("tcp"))
	honest, damaged := smallModel(f), must(m.ExposeModel(smallTensors(m), rdma.ModelOptions{}))
	require.NoError(f, damaged.SetOutline(strings.Repeat(" ", wire.PageSize+1)))
	require.NoError(f, damaged.SetTensors(smallTensors(m)))
	const replies = 6 // enter, table, two pages of the outline, hashes, exit
	for reply := range uint8(replies) {
		f.Add(reply, uint8(0), uint16(0), []byte{}, true)
		f.Add(reply, uint8(0), uint16(9), []byte{}, true)
		f.Add(reply, uint8(0xee), uint16(0), []byte{}, false)
		for _, at := range []uint16{0, 7, 33, 66} {
			f.Add(reply, uint8(0), at, []byte{0x7f}, false)
		}
	}
	f.Fuzz(func(t *testing.T, nth, status uint8, at uint16, patch []byte, cut bool) {
		var seen atomic.Int32
		var over atomic.Bool
		proxied := proxyModel(t, damaged.Model(), func(wire.Message) bool { return true }, func(reply *wire.Message) {
			if seen.Add(1) != int32(nth%replies)+1 || over.Load() {
				return
			}
			reply.Code ^= status
			start := min(int(at), len(reply.Body))
			if copy(reply.Body[start:], patch); cut {
				reply.Body = reply.Body[:start]
			}
		})
		manager, model := newManager(t, settingsFor("tcp")), must(rdma.MergeModels(honest.Model(), proxied))
		read := func(timeout time.Duration) error {
			dst := newGuarded(make([]byte, 8))
			plan := must(must(manager.OpenModel(model)).PlanRead(state{bytesArray("w", dst.inner(), 8)}, rdma.PlanOptions{}))
			err := must(plan.Start(timeout)).Wait(t.Context())
			require.True(t, dst.intact() && (err != nil || bytes.Equal(pattern(8, 1), dst.inner())))
			return err
		}
		require.NotContains(t, fmt.Sprint(read(100*time.Millisecond)), "internal error")
		over.Store(true)
		require.NoError(t, read(patience))
	})
}

func TestDigestIsTheXXH3OfTheElementsInTheOrderOfTheirIndexes(t *testing.T) {
	m := newManager(t, settingsFor("tcp"))
	abc := rdma.Array{Data: []byte("c.b.a"), DType: "uint8", Layout: rdma.Layout{Offset: 4, ItemSize: 1, Shape: []int64{3}, Strides: []int64{-2}}}
	owner := must(m.ExposeModel([]rdma.Named[rdma.Tensor]{{Key: "w", Value: must(m.ExposeTensor(abc))}}, rdma.ModelOptions{}))
	s := dialModel(t, owner.Model())
	require.True(t, s.enter(wire.Enter{}).Inside)
	_, reply := s.call(wire.DigestMethod, (&wire.Digest{Entries: []int64{0}}).Append(nil))
	assert.Equal(t, wire.Hashes{0x78af5f94892f3950}, must(wire.ParseHashes(reply, 1)))
}

func TestModelServiceGivesNothingWithoutTheKeyAndNoWriteToAReadOnlyModel(t *testing.T) {
	owner := smallModel(t, rdma.ReadOnly())
	s := dialModel(t, owner.Model())
	wrong := s.gate
	wrong.Key[0]++
	for method, body := range map[wire.Method][]byte{
		wire.EnterMethod: (&wire.Enter{Gate: wrong}).Append(nil),
		wire.FetchMethod: (&wire.Fetch{Gate: wrong, Generation: 1}).Append(nil),
		wire.LookMethod:  wrong.Append(nil),
	} {
		status, reply := s.call(method, body)
		assert.Equal(t, wire.Unknown, status)
		assert.Empty(t, reply)
	}
	_, hashes := s.call(wire.DigestMethod, (&wire.Digest{Entries: []int64{0}}).Append(nil))
	assert.Empty(t, hashes)
	status, _ := s.call(wire.EnterMethod, (&wire.Enter{Gate: s.gate, Write: true}).Append(nil))
	assert.Equal(t, wire.ReadOnly, status)

	// A reader's place cannot be turned into an update.
	require.True(t, s.enter(wire.Enter{}).Inside)
	s.state(wire.StartMethod, wire.AppendValue(nil, 0))
	s.state(wire.ExitMethod, (&wire.Exit{Writes: 1}).Append(nil))
	assert.Zero(t, s.look().Next)
}

func TestStreamHasOnlySoManyPlacesAndTheyEndWithIt(t *testing.T) {
	const maxPlaces = 1 << 14
	needHostRoutes(t)
	owner := smallModel(t)
	s := dialModel(t, owner.Model())
	require.NoError(t, s.SetDeadline(time.Now().Add(patience)))
	var requests []byte
	for place := range int64(maxPlaces + 1) {
		requests = (&wire.Message{Code: byte(wire.EnterMethod), Body: (&wire.Enter{Gate: s.gate, Place: place}).Append(nil)}).Append(requests)
	}
	go func() { _, _ = s.Write(requests) }()
	statuses := map[wire.Status]int{}
	for range maxPlaces + 1 {
		statuses[wire.Status(must(wire.ReadMessage(s)).Code)]++
	}
	assert.Equal(t, map[wire.Status]int{wire.OK: maxPlaces, wire.TooMany: 1}, statuses)
	require.NoError(t, s.Close())
	requireUpdates(t, owner)
}

func TestWriterThatWasPutOutCanOpenNoStreamThatWrites(t *testing.T) {
	owner := smallModel(t)
	h := handleOf(t, owner.Model().Buffers()[0])
	greet := func(service wire.Service) wire.Verdict {
		conn := dial(t, "unix", fmt.Sprintf("@monarch_rdma/%x", h.Owner.Instance.Alias()))
		must(conn.Write(hello(h, service)))
		return must(wire.ReadWelcome(conn)).Verdict
	}
	services := []wire.Service{wire.TCPService, wire.StageService, wire.CounterService}
	for _, service := range services {
		require.Equal(t, wire.Accepted, greet(service))
	}
	payload := bareStream(t, owner.Model().Buffers()[0], wire.TCPService, 0)
	s := dialModel(t, owner.Model())
	require.True(t, s.enter(wire.Enter{Write: true, Disposable: true}).Inside)
	require.True(t, s.state(wire.StartMethod, wire.AppendValue(nil, 0)).Inside)
	require.NoError(t, s.Close())
	requireUpdates(t, owner)
	assert.Empty(t, say(t, payload), "a stream that was open has to end")
	for _, service := range services {
		assert.Equal(t, wire.NoService, greet(service))
	}
}
