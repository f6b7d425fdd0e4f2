package wire

import (
	"encoding/hex"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// As in golden_test.go, these bytes never change. They are written out field by field.

const (
	goldenBaseHex = "0800000001000000 b0b1b2b3b4b5b6b7b8b9babbbcbdbebf 0000000000000000 4000000000000000 "
	goldenViewHex = "8001  04  04 06  17 08 " // at 64, of shape (2, 3), with strides of -12 and 4
)

var (
	goldenContactHex = "9402 " + hex.EncodeToString(goldenHandle) + " "

	// The second block has the first's buffer, and no base.
	goldenPrepare = unhex("01 04  07 " + goldenRangeHex + goldenBaseHex + "02 04 08 " + goldenViewHex +
		"04 " + hex.EncodeToString(make([]byte, RangeSize)) + " 00 00 02  00 02 0a 02")
	goldenTake   = unhex(goldenRangeHex + "0900000000000000 06 04 101112131415161718191a1b1c1d1e1f 202122232425262728292a2b2c2d2e2f")
	goldenBlocks = unhex(`01 0a  00 0807060504030201  01 0200000000000000 01 05 ` + goldenRangeHex + goldenViewHex + `
		02 0300000000000000 04 6162  03 0400000000000000 06 00ffee  04 0000000000000000`)
	goldenReport = unhex(goldenRangeHex + `0100000000000000 0200000000000000 0300000000000000 0400000000000000 0500000000000000
		0600000000000000 0700000000000000  10 8001  03 ` + goldenContactHex)
	goldenSources = unhex("0900000000000000 06 02  0100000000000000 0300000000000000 " + goldenContactHex)
)

func requireGolden[T any](t *testing.T, golden []byte, want T, parse func([]byte) (T, error), encode func(*T, []byte) []byte) {
	t.Helper()
	require.Equal(t, hex.EncodeToString(golden), hex.EncodeToString(encode(&want, nil)))
	got, err := parse(golden)
	require.NoError(t, err)
	require.Equal(t, want, got)
	for size := range golden {
		_, err = parse(golden[:size])
		require.ErrorIs(t, err, ErrProtocol, "%T cut to %d bytes", want, size)
	}
	_, err = parse(append(slices.Clone(golden), 0))
	require.ErrorIs(t, err, ErrProtocol)
}

func TestBlockServiceMessagesHaveTheirGoldenBytes(t *testing.T) {
	assert.Equal(t, []Method{48, 49, 50, 51, 52}, []Method{PrepareMethod, ReportMethod, QuitMethod, TakeMethod, OverlapMethod})
	var contact Handle
	require.NoError(t, contact.Parse(goldenHandle))
	view := BlockView{64, []int64{2, 3}, []int64{-12, 4}}
	requireGolden(t, goldenPrepare, Prepare{Hash: true, Blocks: []OwnedBlock{
		{Buffer: goldenRange, Base: Range{ID: NewBufferID(8, 1), Key: counting(0xb0), Size: 64}, BlockView: view, ItemSize: 4, From: 2, To: 4, Inline: true},
		{Buffer: goldenRange, BlockView: BlockView{0, []int64{5}, []int64{1}}, ItemSize: 1},
	}}, ParsePrepare, (*Prepare).Append)
	requireGolden(t, goldenTake, Take{Contact: goldenRange, Round: 9, Inline: true, Carry: true, IDs: []BlockID{counting(0x10), counting(0x20)}}, ParseTake, (*Take).Append)
	requireGolden(t, goldenBlocks, Blocks{Waited: true, All: []Block{
		{Form: AsAsked, Hash: 0x0102030405060708},
		{Form: Located, Hash: 2, Buffer: Handle{Range: goldenRange, GPU: 1, Offers: 5}, BlockView: view},
		{Form: Inline, Hash: 3, Data: []byte("ab")},
		{Form: Patch, Hash: 4, Data: []byte{0, 0xff, 0xee}},
		{Form: Absent},
	}}, ParseBlocks, (*Blocks).Append)
	requireGolden(t, goldenReport, Report{
		Gate: goldenRange, Member: 1, Round: 2, Layout: 3, Host: Site{4, 5}, Failed: 6, Known: 7, Done: 8, Total: 64, Starved: true, Contact: contact,
	}, ParseReport, (*Report).Append)
	requireGolden(t, goldenSources, Sources{Digest: 9, Members: 3, All: []Source{{1, 3, contact}}}, ParseSources, (*Sources).Append)
}

func TestBlockServiceMessagesBeyondTheirLimitsAreRefused(t *testing.T) {
	refusal := func(_ any, err error) error { return err }
	withView := func(shape ...int64) error {
		return refusal(ParsePrepare((&Prepare{Blocks: []OwnedBlock{{BlockView: BlockView{Shape: shape, Strides: shape}}}}).Append(nil)))
	}
	withBlock := func(b Block) error { return refusal(ParseBlocks((&Blocks{All: []Block{b}}).Append(nil))) }
	require.NoError(t, withView(1<<10, 1<<10))
	for i, err := range []error{
		withView(1<<10, 1<<10+1),
		withView(1<<32, 1<<32),
		withView(0),
		withView(-1, -1),
		withView(slices.Repeat([]int64{1}, MaxBlockDims+1)...),
		refusal(ParsePrepare((&Prepare{Blocks: make([]OwnedBlock, MaxBlocks+1)}).Append(nil))),
		refusal(ParseTake((&Take{IDs: make([]BlockID, MaxBlockIDs+1)}).Append(nil))),
		refusal(ParseBlocks((&Blocks{All: make([]Block, MaxBlocks+1)}).Append(nil))),
		withBlock(Block{Form: Absent + 1}),
		withBlock(Block{Form: Inline, Data: make([]byte, MaxBlockSize+1)}),
		withBlock(Block{Form: Located}),
		withBlock(Block{Form: Located, Buffer: Handle{Range: Range{Offset: 1 << 63, Size: 1}}}),
		refusal(ParseReport((&Report{}).Append(nil))),
		refusal(ParseReport((&Report{Member: 1, Done: 1}).Append(nil))),
		refusal(ParseReport((&Report{Member: 1, Done: -1}).Append(nil))),
		refusal(ParseSources((&Sources{}).Append(nil))),
		refusal(ParseSources((&Sources{Digest: 1, Members: -1}).Append(nil))),
	} {
		assert.ErrorIs(t, err, ErrProtocol, i)
	}
}

func TestLargestRequestsForBlocksFitAMessage(t *testing.T) {
	far := BlockView{Offset: -1 << 63, Shape: slices.Repeat([]int64{MaxBlockSize}, MaxBlockDims), Strides: slices.Repeat([]int64{-1 << 63}, MaxBlockDims)}
	var request Prepare
	for i := range BufferID(MaxBlocks) {
		request.Blocks = append(request.Blocks, OwnedBlock{Buffer: Range{ID: i + 1}, Base: Range{ID: i + 1}, BlockView: far, ItemSize: 8})
	}
	assert.LessOrEqual(t, len(request.Append(nil)), MaxBody)
	assert.LessOrEqual(t, len((&Take{IDs: make([]BlockID, MaxBlockIDs)}).Append(nil)), MaxBody)
}

func FuzzPrepare(f *testing.F) { roundTrips(f, ParsePrepare, (*Prepare).Append, goldenPrepare) }
func FuzzTake(f *testing.F)    { roundTrips(f, ParseTake, (*Take).Append, goldenTake) }
func FuzzBlocks(f *testing.F)  { roundTrips(f, ParseBlocks, (*Blocks).Append, goldenBlocks) }
func FuzzReport(f *testing.F)  { roundTrips(f, ParseReport, (*Report).Append, goldenReport) }
func FuzzSources(f *testing.F) { roundTrips(f, ParseSources, (*Sources).Append, goldenSources) }
