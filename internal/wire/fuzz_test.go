package wire

import (
	"bytes"
	"hash/crc32"
	"testing"

	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/stride"
)

// Whatever a parser accepts has to encode to something that it reads the same.

func FuzzHandle(f *testing.F) {
	f.Add(goldenHandle[:len(goldenHandle)-4])
	f.Add(append(bytes.Clone(goldenHandle[:len(goldenHandle)-4]), "\x00\x01x\x01\x00y"...))
	f.Add(goldenInbox[:len(goldenInbox)-4])
	f.Fuzz(func(t *testing.T, body []byte) {
		var h Handle
		_ = h.Parse(body)
		sealed := le.AppendUint32(bytes.Clone(body), crc32.Checksum(body, castagnoli))
		if h.Parse(sealed) == nil {
			require.Equal(t, sealed, h.Append(nil))
			require.NotContains(t, h.Owner.String(), "\n")
		}
	})
}

func roundTrips[T any](f *testing.F, parse func([]byte) (T, error), encode func(*T, []byte) []byte, seeds ...[]byte) {
	for _, seed := range seeds {
		f.Add(seed)
		f.Add(seed[:len(seed)/2])
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		if first, err := parse(b); err == nil {
			second, err := parse(encode(&first, nil))
			require.NoError(t, err)
			require.Equal(t, first, second)
		}
	})
}

func FuzzHello(f *testing.F) {
	roundTrips(f, func(b []byte) (Hello, error) { return ReadHello(bytes.NewReader(b)) }, (*Hello).Append, goldenHello, []byte("GET / HTTP/1.1\r\n"))
}

func FuzzWelcome(f *testing.F) {
	roundTrips(f, func(b []byte) (Welcome, error) { return ReadWelcome(bytes.NewReader(b)) }, (*Welcome).Append, goldenWelcome)
}

func FuzzMessage(f *testing.F) {
	roundTrips(f, func(b []byte) (Message, error) { return ReadMessage(bytes.NewReader(b)) }, (*Message).Append, goldenMessage, bytes.Repeat([]byte{0xff}, 16))
}

func FuzzOffer(f *testing.F) { roundTrips(f, ParseOffer, (*Offer).Append, goldenOffer) }

func FuzzConnection(f *testing.F) {
	roundTrips(f, ParseConnection, (*Connection).Append, goldenConnection)
}

func FuzzGrants(f *testing.F) {
	roundTrips(f, func(b []byte) (Grant, error) {
		grants, _, err := ParseGrants(b, 1)
		return grants[0], err
	}, (*Grant).Append, goldenGrants)
}

func FuzzFrame(f *testing.F) {
	f.Add(append(bytes.Clone(goldenHeader), unhex(goldenRangeHex)...))
	f.Fuzz(func(t *testing.T, b []byte) {
		if len(b) < HeaderSize {
			return
		}
		if header, err := ParseHeader(b); err == nil {
			require.Equal(t, b[:HeaderSize], header.Append(nil))
			require.LessOrEqual(t, header.Count, MaxRanges)
		}
		ranges, _ := ParseRanges(nil, b[HeaderSize:])
		total := 0.0
		for _, r := range ranges {
			total += float64(r.Size)
		}
		require.LessOrEqual(t, total, float64(MaxPayload))
	})
}

func FuzzWait(f *testing.F) { roundTrips(f, ParseWait, (*Wait).Append, goldenWait) }

func FuzzGateReply(f *testing.F) { roundTrips(f, ParseGateReply, (*GateReply).Append, goldenGateReply) }

func FuzzAtomics(f *testing.F) { roundTrips(f, ParseAtomics, (*Atomics).Append, goldenAtomics) }

func FuzzPlacement(f *testing.F) { roundTrips(f, ParsePlacement, (*Placement).Append, goldenPlacement) }

func FuzzLoan(f *testing.F) { roundTrips(f, ParseLoan, (*Loan).Append, goldenLoan) }

func FuzzChunk(f *testing.F) {
	f.Add(goldenChunk)
	f.Fuzz(func(t *testing.T, b []byte) {
		k, err := ParseChunk(b)
		if err != nil {
			return
		}
		p := stride.Plan{Shape: k.Shape, Run: k.Run, Local: stride.Dense(k.Shape, k.Run), Remote: k.View}.Simplify()
		p.EachRun(func(local, remote, size int64) {
			if remote < 0 || uint64(remote+size) > k.Buffer.Size || local < 0 || local+size > StageSize {
				t.Fatalf("%+v reaches %d bytes at %d", k, size, remote)
			}
		})
	})
}
