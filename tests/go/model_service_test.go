package rdma_test

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/wire"
	"monarch_rdma/pkg/rdma"
)

func smallModel(t testing.TB, options ...rdma.ExposeOption) *rdma.ModelOwner {
	m := newManager(t, settingsFor("tcp"))
	tensor := must(m.ExposeTensor(rdma.NewArray(pattern(8, 1), "uint8", 1, 8), options...))
	return must(m.ExposeModel([]rdma.Named[rdma.Tensor]{{Key: "w", Value: tensor}}, rdma.ModelOptions{Outline: "{}"}, options...))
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
