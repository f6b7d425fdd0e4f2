package wire

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"hash/crc32"
	"math"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/fault"
)

// As in golden_test.go, these bytes never change. They are written out from docs/formats.md.

const (
	goldenOwnerHex = `101112131415161718191a1b1c1d1e1f 0807060504030201 0100000000000000 67120000 00
		07 747261696e6572  0e 3132372e302e302e313a37303030
		02  0b 3132372e302e302e323a31  0a 5b3a3a315d3a37303030 `
	// float32, placed and aliased, of shape (4, 3). Its second shard refers to the first's owner.
	goldenTensorHex = `0e 666c6f61743332  0a  08  04 08 06  04
		03 00 05 ` + goldenRangeHex + `00 a801 ` + goldenOwnerHex + `00  04  00 00  04 06  18 08
		03 00 05 ` + goldenRangeHex + `00                            18  04  04 00  04 06  17 08 `
	goldenTableHex = `06 02  02 77 ` + goldenTensorHex
	goldenStampHex = "0500000000000000 0400000000000000 0100000000000000 0200000000000000 01 "
)

func withChecksum(b []byte) []byte {
	return le.AppendUint32(slices.Clone(b), crc32.Checksum(b, castagnoli))
}

var (
	goldenTensor   = withChecksum(unhex("4d524454 01 " + goldenTensorHex))
	goldenTable    = withChecksum(unhex("4d52444c 01 " + goldenTableHex))
	goldenVersions = resealed(func(b []byte) []byte { return append(b, unhex("00 05 6d6f64656c 0000")...) })
	goldenModel    = withChecksum(unhex("4d52444d 01  02  a602 " + hex.EncodeToString(goldenVersions) + " 03 " + goldenTableHex + "04 04 7b7d"))

	goldenEnter  = unhex(goldenRangeHex + "0900000000000000 " + goldenStampHex + "0a00000000000000 0b00000000000000 0c00000000000000 01 00")
	goldenExit   = unhex("0900000000000000 0200000000000000")
	goldenState  = unhex(goldenStampHex + "0600000000000000 0600000000000000 0000000000000000 0000000000000000 00  0300000000000000 0200000000000000 01")
	goldenFetch  = unhex(goldenRangeHex + "0300000000000000 00f0000000000000 01")
	goldenDigest = unhex("0900000000000000 0000000000000000 0700000000000000")
	goldenPage   = unhex("02f0000000000000 7b7d")
	goldenHashes = unhex("0807060504030201 ffffffffffffffff")
)

func parseSecondPage(b []byte) (Page, error) { return ParsePage(b, PageSize) }

func parseTwoHashes(b []byte) (Hashes, error) { return ParseHashes(b, 2) }

func exampleModel(t *testing.T) Model {
	var buffer Handle
	require.NoError(t, buffer.Parse(goldenHandle))
	versions := buffer
	require.False(t, versions.HasModelService())
	versions.AnnounceModelService()
	tensor := Tensor{DType: "float32", ItemSize: 4, Shape: []int64{4, 3}, Placed: true, Aliased: true, Shards: []Shard{
		{buffer, []int64{0, 0}, []int64{2, 3}, 0, []int64{12, 4}},
		{buffer, []int64{2, 0}, []int64{2, 3}, 12, []int64{-12, 4}},
	}}
	return Model{[]Rank{{versions, true, true, Table{3, []Entry{{"w", tensor}}}, Outline{2, "{}"}}}}
}

func TestTensorsTablesAndModelsMatchGolden(t *testing.T) {
	m := exampleModel(t)
	matches(t, goldenTensor, m.Ranks[0].Table.Entries[0].Tensor, ParseTensor, (*Tensor).Append)
	matches(t, goldenTable, m.Ranks[0].Table, ParseTable, (*Table).Append)
	matches(t, goldenModel, m, ParseModel, (*Model).Append)
	assert.True(t, m.Ranks[0].Versions.HasModelService())
}

func TestModelServiceMatchesGolden(t *testing.T) {
	stamp := Stamp{5, Mark{4, 1}, 2, true}
	matches(t, goldenEnter, Enter{goldenRange, 9, stamp, 10, 11, 12, true, false}, ParseEnter, (*Enter).Append)
	matches(t, goldenExit, Exit{9, 2}, ParseExit, (*Exit).Append)
	matches(t, goldenState, GateState{stamp, Stamp{Version: 6, Mark: Mark{Step: 6}}, 3, 2, true}, ParseGateState, (*GateState).Append)
	matches(t, goldenFetch, Fetch{goldenRange, 3, PageSize, true}, ParseFetch, (*Fetch).Append)
	matches(t, goldenDigest, Digest{9, []int64{0, 7}}, ParseDigest, (*Digest).Append)
	matches(t, goldenPage, Page{PageSize + 2, []byte("{}")}, parseSecondPage, (*Page).Append)
	matches(t, goldenHashes, Hashes{0x0102030405060708, math.MaxUint64}, parseTwoHashes, (*Hashes).Append)
	assert.Equal(t, []Method{24, 25, 26, 27, 28, 29}, []Method{EnterMethod, LookMethod, StartMethod, ExitMethod, FetchMethod, DigestMethod})
	assert.Equal(t, []int{11, 4096}, []int{int(ModelService), MaxDigests})
}

func errorOf[T any](parse func([]byte) (T, error)) func([]byte) error {
	return func(b []byte) error {
		_, err := parse(b)
		return err
	}
}

var sealedFormats = []struct {
	golden  []byte
	parse   func([]byte) error
	refusal error
}{
	{goldenTensor, errorOf(ParseTensor), fault.Invalid},
	{goldenModel, errorOf(ParseModel), fault.Invalid},
	{goldenTable, errorOf(ParseTable), ErrProtocol},
}

func TestEveryCutAndEveryFlippedBitOfASealedFormatIsNoticed(t *testing.T) {
	for _, f := range sealedFormats {
		for i := range f.golden {
			require.ErrorIs(t, f.parse(f.golden[:i]), f.refusal)
			if i < len(f.golden)-4 {
				require.ErrorIs(t, f.parse(withChecksum(f.golden[:i])), f.refusal)
			}
			for bit := range 8 {
				damaged := slices.Clone(f.golden)
				damaged[i] ^= 1 << bit
				require.ErrorIs(t, f.parse(damaged), f.refusal)
			}
		}
		require.ErrorIs(t, f.parse(withChecksum(f.golden)), f.refusal)
	}
}

func TestShortMessageIsRefused(t *testing.T) {
	for golden, parse := range map[string]func([]byte) error{
		string(goldenEnter): errorOf(ParseEnter), string(goldenExit): errorOf(ParseExit),
		string(goldenState): errorOf(ParseGateState), string(goldenFetch): errorOf(ParseFetch),
		string(goldenDigest[:8]): errorOf(ParseDigest),
		string(goldenPage):       errorOf(parseSecondPage), string(goldenHashes): errorOf(parseTwoHashes),
	} {
		for i := range len(golden) {
			require.ErrorIs(t, parse([]byte(golden[:i])), ErrProtocol)
		}
	}
	long, _ := ParseDigest(make([]byte, MaxBody))
	assert.Len(t, long.Entries, MaxDigests)
}

func TestHandleOfAnotherKindOrANewerReleaseIsRefusedByName(t *testing.T) {
	assert.ErrorContains(t, errorOf(ParseModel)(goldenTensor), "of a tensor, not of a model")
	assert.ErrorContains(t, errorOf(ParseTensor)(goldenHandle), "of a buffer, not of a tensor")
	assert.ErrorContains(t, new(Handle).Parse(goldenModel), "of a model, not of a buffer")
	const versionAt, flagsAt = 4, 13
	for _, at := range []int{versionAt, flagsAt} {
		newer := slices.Clone(goldenTensor[:len(goldenTensor)-4])
		newer[at] |= 0x80
		assert.ErrorContains(t, errorOf(ParseTensor)(withChecksum(newer)), "upgrade")
	}
}

func TestModelThatContradictsItselfIsRefused(t *testing.T) {
	for name, change := range map[string]func(*Tensor){
		"outside its buffer": func(x *Tensor) { x.Shards[0].Offset = 1<<32 - 23 },
		"before its buffer":  func(x *Tensor) { x.Shards[1].Offset = 11 },
		"outside the tensor": func(x *Tensor) { x.Shards[1].Origin[0] = 3 },
		"stride overflows":   func(x *Tensor) { x.Shards[0].Strides[1] = math.MinInt64 },
		"negative size":      func(x *Tensor) { x.Shards[0].Shape[0] = -1 },
		"too many elements":  func(x *Tensor) { x.Shape[0] = math.MaxInt64 },
		"items of no size":   func(x *Tensor) { x.ItemSize = 0 },
		"no shards":          func(x *Tensor) { x.Shards = nil },
		"another's buffer":   func(x *Tensor) { x.Shards[0].Buffer.Owner = new(Owner) },
	} {
		m := exampleModel(t)
		change(&m.Ranks[0].Table.Entries[0].Tensor)
		assert.ErrorIs(t, errorOf(ParseModel)(m.Append(nil)), fault.Invalid, name)
	}
}

// requireBounded checks that a parser allocates no more than a multiple of its input.
func requireBounded(t *testing.T, b []byte, parse func([]byte) error) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_ = parse(b)
	runtime.ReadMemStats(&after)
	const ownerCache = 1 << 20 // which may grow at any call
	require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(ownerCache+64*len(b)))
}

func TestHugeCountAnywhereAllocatesLittle(t *testing.T) {
	for _, f := range sealedFormats {
		body := f.golden[:len(f.golden)-4]
		for at := 5; at < len(body); at++ {
			for _, count := range []int64{MaxRanks, MaxKeys, MaxOutline, math.MaxInt32} {
				requireBounded(t, withChecksum(slices.Concat(body[:at], binary.AppendVarint(nil, count), body[at+1:])), f.parse)
			}
		}
	}
}

// sealedRoundTrips is roundTrips for input that is given a good checksum, to get past it.
func sealedRoundTrips[T any](f *testing.F, parse func([]byte) (T, error), encode func(*T, []byte) []byte, golden []byte) {
	f.Add(golden[:len(golden)-4])
	f.Add(golden[:len(golden)/2])
	f.Fuzz(func(t *testing.T, body []byte) {
		_, _ = parse(body)
		sealed := withChecksum(body)
		requireBounded(t, sealed, errorOf(parse))
		if first, err := parse(sealed); err == nil {
			encoded := encode(&first, nil)
			second, err := parse(encoded)
			require.NoError(t, err)
			require.True(t, bytes.Equal(encoded, encode(&second, nil)))
		}
	})
}

func FuzzTensor(f *testing.F) { sealedRoundTrips(f, ParseTensor, (*Tensor).Append, goldenTensor) }

func FuzzTable(f *testing.F) { sealedRoundTrips(f, ParseTable, (*Table).Append, goldenTable) }

func FuzzModel(f *testing.F) { sealedRoundTrips(f, ParseModel, (*Model).Append, goldenModel) }

func FuzzEnter(f *testing.F) { roundTrips(f, ParseEnter, (*Enter).Append, goldenEnter) }

func FuzzExit(f *testing.F) { roundTrips(f, ParseExit, (*Exit).Append, goldenExit) }

func FuzzGateState(f *testing.F) { roundTrips(f, ParseGateState, (*GateState).Append, goldenState) }

func FuzzFetch(f *testing.F) { roundTrips(f, ParseFetch, (*Fetch).Append, goldenFetch) }

func FuzzDigest(f *testing.F) { roundTrips(f, ParseDigest, (*Digest).Append, goldenDigest) }

func FuzzPage(f *testing.F) { roundTrips(f, parseSecondPage, (*Page).Append, goldenPage) }

func FuzzHashes(f *testing.F) { roundTrips(f, parseTwoHashes, (*Hashes).Append, goldenHashes) }
