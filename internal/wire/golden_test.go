package wire

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/stride"
)

// The bytes in this file are version 1 of each format. They never change: a new
// version gets new ones beside them.

func unhex(fields string) []byte {
	b, err := hex.DecodeString(strings.Join(strings.Fields(fields), ""))
	if err != nil {
		panic(err)
	}
	return b
}

func counting(from byte) (b [16]byte) {
	for i := range b {
		b[i] = from + byte(i)
	}
	return b
}

const goldenRangeHex = "0700000002000000 a0a1a2a3a4a5a6a7a8a9aaabacadaeaf 0010000000000000 0000000001000000 "

var (
	goldenRange  = Range{ID: NewBufferID(7, 2), Key: counting(0xa0), Offset: 4096, Size: 1 << 32}
	goldenHandle = unhex(`4d524448 01 03 00 05 ` + goldenRangeHex + `5400
		101112131415161718191a1b1c1d1e1f 0807060504030201 0100000000000000 67120000 00
		07 747261696e6572  0e 3132372e302e302e313a37303030
		02  0b 3132372e302e302e323a31  0a 5b3a3a315d3a37303030
		419149f3`)
	goldenHello   = unhex("4d52443f 01 01 03 00 202122232425262728292a2b2c2d2e2f 303132333435363738393a3b3c3d3e3f 0900000000000000")
	goldenWelcome = unhex("4d524421 01 00 0000 101112131415161718191a1b1c1d1e1f")
	goldenHeader  = unhex("02 000000 01000000 0900000000000000 0500000000000000")
	goldenMessage = unhex("01 000000 28000000 0300000000000000 " + goldenRangeHex)
)

func TestHandleMatchesGolden(t *testing.T) {
	want := Handle{Range: goldenRange, Access: Writable | Droppable, Offers: Memory | TCP, Owner: &Owner{
		Instance: counting(0x10), Site: Site{0x0102030405060708, 1}, PID: 4711, Host: "trainer",
		Local: "127.0.0.1:7000", Addresses: []string{"127.0.0.2:1", "[::1]:7000"},
	}}
	assert.Equal(t, hex.EncodeToString(goldenHandle), hex.EncodeToString(want.Append(nil)))
	var got Handle
	require.NoError(t, got.Parse(goldenHandle))
	assert.Equal(t, want, got)
	assert.Equal(t, "trainer:4711:10111213", got.Owner.String())
	assert.Equal(t, Alias(unhex("fc2e2c73072bfa2bda03ff9307472deb")), got.Owner.Instance.Alias())
}

func TestHandshakeMatchesGolden(t *testing.T) {
	hello := Hello{Oldest: 1, Newest: 1, Service: TCPService, Target: counting(0x20), Holder: counting(0x30), Epoch: 9}
	assert.Equal(t, goldenHello, hello.Append(nil))
	gotHello, err := ReadHello(bytes.NewReader(goldenHello))
	require.NoError(t, err)
	assert.Equal(t, hello, gotHello)

	welcome := Welcome{Version: 1, Verdict: Accepted, Instance: counting(0x10)}
	assert.Equal(t, goldenWelcome, welcome.Append(nil))
	gotWelcome, err := ReadWelcome(bytes.NewReader(goldenWelcome))
	require.NoError(t, err)
	assert.Equal(t, welcome, gotWelcome)
}

func TestFramesMatchGolden(t *testing.T) {
	header := Header{Kind: Write, Count: 1, Epoch: 9, Sequence: 5}
	assert.Equal(t, goldenHeader, header.Append(nil))
	gotHeader, err := ParseHeader(goldenHeader)
	require.NoError(t, err)
	assert.Equal(t, header, gotHeader)

	message := Message{Code: uint8(DropMethod), ID: 3, Body: goldenRange.Append(nil)}
	assert.Equal(t, goldenMessage, message.Append(nil))
	gotMessage, err := ReadMessage(bytes.NewReader(goldenMessage))
	require.NoError(t, err)
	assert.Equal(t, message, gotMessage)
}

var (
	goldenOffer      = unhex("02 01  03 01 01 04 72786530")
	goldenConnection = unhex("03 11000000 56341200 0700 202122232425262728292a2b2c2d2e2f 05 10 00008000 00 0010000000000000 44000000")
	goldenGrants     = unhex("07 01 44000000 0010000000000000 0800000000000000  776879")
)

func TestVerbsMessagesMatchGolden(t *testing.T) {
	offer := Offer{MaxNICs: 2, NICs: []NIC{{Index: 3, Tier: 1, Link: RoCE, Name: "rxe0"}}}
	assert.Equal(t, goldenOffer, offer.Append(nil))
	gotOffer, err := ParseOffer(goldenOffer)
	require.NoError(t, err)
	assert.Equal(t, offer, gotOffer)

	connection := Connection{NIC: 3, PageAddress: 4096, PageKey: 0x44, Endpoint: Endpoint{
		Number: 0x11, Sequence: 0x123456, LID: 7, GID: counting(0x20), MTU: 5, ReadDepth: 16, MaxMessage: 8 << 20,
	}}
	assert.Equal(t, goldenConnection, connection.Append(nil))
	gotConnection, err := ParseConnection(goldenConnection)
	require.NoError(t, err)
	assert.Equal(t, connection, gotConnection)

	grant := Grant{Status: Unregistered, Access: Writable, Key: 0x44, Address: 4096, Size: 8}
	assert.Equal(t, goldenGrants, append(grant.Append(nil), "why"...))
	grants, reason, err := ParseGrants(goldenGrants, 1)
	require.NoError(t, err)
	assert.Equal(t, []Grant{grant}, grants)
	assert.Equal(t, "why", reason)
}

var (
	goldenWait      = unhex(goldenRangeHex + "0300000000000000 e803000000000000 01")
	goldenGateReply = unhex("0400000000000000 01")
	goldenAtomics   = unhex("303132333435363738393a3b3c3d3e3f " + goldenRangeHex + "01 ffffffffffffffff 0200000000000000")
	goldenChunk     = unhex(goldenRangeHex + "04000000 1000000000000000 02 01  02000000 0000000000000000  03000000 f8ffffffffffffff  4000000000000000 0000000000000000")
	goldenPlacement = unhex("0100000000000000 0020000000000000 0010000000000000 0800000000000000 03")
)

func matches[T any](t *testing.T, golden []byte, value T, parse func([]byte) (T, error), encode func(*T, []byte) []byte) {
	t.Helper()
	assert.Equal(t, golden, encode(&value, nil))
	got, err := parse(golden)
	require.NoError(t, err)
	assert.Equal(t, value, got)
}

func TestWorkMessagesMatchGolden(t *testing.T) {
	matches(t, goldenWait, Wait{goldenRange, 3, 1000, true}, ParseWait, (*Wait).Append)
	matches(t, goldenGateReply, GateReply{4, true}, ParseGateReply, (*GateReply).Append)
	matches(t, goldenAtomics, Atomics{counting(0x30), []Atomic{{goldenRange, true, -1, 2}}}, ParseAtomics, (*Atomics).Append)
	view := stride.View{Offset: 16, Strides: []int64{0, -8}, Table: []int64{64, 0}}
	matches(t, goldenChunk, Chunk{goldenRange, []int64{2, 3}, 4, view}, ParseChunk, (*Chunk).Append)
	matches(t, goldenPlacement, Placement{1, 8192, 4096, 8, Writable | Droppable}, ParsePlacement, (*Placement).Append)
	assert.Equal(t, []Method{5, 6, 7, 8, 9, 10, 11, 12, 13},
		[]Method{WaitMethod, AtomicMethod, PackMethod, UnpackMethod, RequestMethod, AwaitMethod, BeginMethod, LeaveMethod, MapMethod})
	assert.Equal(t, []Service{5, 6, 7, 8}, []Service{CounterService, StageService, GateService, MappedService})
	assert.Equal(t, []uint8{8, 8, 8, 0x50}, []uint8{uint8(Mapped), uint8(Countable), uint8(Misaligned), uint8(Access(0).WithSkew(13))})
}

func TestNumbersOnTheWireKeepTheirMeaning(t *testing.T) {
	assert.Equal(t, []Status{0, 1, 2, 3, 4, 5, 6, 7}, []Status{OK, Unknown, OutOfBounds, ReadOnly, BadMemory, RouteOff, BadRequest, Unregistered})
	assert.Equal(t, []Method{1, 2, 3, 4}, []Method{DropMethod, ListMethod, ConnectMethod, ResolveMethod})
	assert.Equal(t, []Verdict{0, 1, 2, 3, 4}, []Verdict{Accepted, OtherProcess, OtherVersion, NoService, NeedsTLS})
	assert.Equal(t, []Service{1, 2, 3, 4}, []Service{ControlService, MemoryService, TCPService, VerbsService})
	assert.Equal(t, []Routes{1, 2, 4}, []Routes{Memory, Verbs, TCP})
	assert.Equal(t, []Access{1, 2, 4}, []Access{Writable, Droppable, View})
}

// resealed returns the golden handle with a change, and the checksum to match.
func resealed(change func([]byte) []byte) []byte {
	b := change(slices.Clone(goldenHandle[:len(goldenHandle)-4]))
	return le.AppendUint32(b, crc32.Checksum(b, castagnoli))
}

func TestUnknownExtensionIsSkippedAndKept(t *testing.T) {
	extended := resealed(func(b []byte) []byte { return append(b, "\x00\x04hint\x02\x00ab"...) })
	var h Handle
	require.NoError(t, h.Parse(extended))
	assert.Equal(t, extended, h.Append(nil))
}

func TestNewerHandleIsRefusedByName(t *testing.T) {
	for want, change := range map[string]func([]byte) []byte{
		`extension "teleport"`: func(b []byte) []byte { return append(b, "\x01\x08teleport\x00\x00"...) },
		"format version 2":     func(b []byte) []byte { b[4] = 2; return b },
		"unknown kind 9":       func(b []byte) []byte { b[6] = 9; return b },
	} {
		err := new(Handle).Parse(resealed(change))
		require.ErrorIs(t, err, fault.Invalid)
		assert.ErrorContains(t, err, want)
		assert.ErrorContains(t, err, "upgrade")
	}
}

func TestEveryCutAndEveryFlippedBitIsNoticed(t *testing.T) {
	for i := range goldenHandle {
		require.ErrorIs(t, new(Handle).Parse(goldenHandle[:i]), fault.Invalid)
		for bit := range 8 {
			damaged := slices.Clone(goldenHandle)
			damaged[i] ^= 1 << bit
			require.ErrorIs(t, new(Handle).Parse(damaged), fault.Invalid)
		}
	}
}

func TestKeyIsNeverPrinted(t *testing.T) {
	assert.Equal(t, "{8589934599 [key] 4096 4294967296} [key]", fmt.Sprintf("%v %x", goldenRange, goldenRange.Key))
}

var goldenLoan = unhex(goldenRangeHex + "01 0000200000000000 0000400100000000 01" + strings.Repeat("ab", 64))

func TestGPUFormatsMatchGolden(t *testing.T) {
	loan := Loan{Buffer: goldenRange, Access: Writable, Base: 2 << 20, Size: 20 << 20, File: true, Handle: [64]byte(bytes.Repeat([]byte{0xab}, 64))}
	assert.Equal(t, goldenLoan, loan.Append(nil))
	got, err := ParseLoan(goldenLoan)
	require.NoError(t, err)
	assert.Equal(t, loan, got)
	fabric := unhex(goldenRangeHex + "01 0000200000000000 0000400100000000 00" + strings.Repeat("00", 64) + strings.Repeat("ab", 64))
	loan.File, loan.Fabric = false, true
	assert.Equal(t, fabric, loan.Append(nil))
	got, err = ParseLoan(fabric)
	require.NoError(t, err)
	assert.Equal(t, loan, got)
	loan.Base = 1 << 40
	_, err = ParseLoan(loan.Append(nil))
	assert.ErrorIs(t, err, ErrProtocol)

	var h, again Handle
	require.NoError(t, h.Parse(goldenHandle))
	h.GPU, h.Offers = 3, IPC|TCP
	assert.Equal(t, unhex("4d524448 01 03 82 24"), h.Append(nil)[:8])
	require.NoError(t, again.Parse(h.Append(nil)))
	assert.Equal(t, h, again)
	assert.Equal(t, []Method{14, 15, 16, 17}, []Method{GatherMethod, ScatterMethod, BorrowMethod, ReturnMethod})
}

func TestValueAndRangesMatchGolden(t *testing.T) {
	matches(t, unhex("feffffffffffffff"), int64(-2), ParseValue, func(v *int64, b []byte) []byte { return AppendValue(b, *v) })
	small := "0700000002000000 a0a1a2a3a4a5a6a7a8a9aaabacadaeaf 0010000000000000 0800000000000000 "
	ranges, err := ParseRanges(nil, unhex(small+small))
	require.NoError(t, err)
	want := Range{ID: goldenRange.ID, Key: goldenRange.Key, Offset: 4096, Size: 8}
	assert.Equal(t, []Range{want, want}, ranges)
}

func TestRemainingNumbersAndLimitsKeepTheirMeaning(t *testing.T) {
	assert.Equal(t, []Service{9, 10}, []Service{RelayService, IPCService})
	assert.Equal(t, []Routes{16, 32}, []Routes{Relay, IPC})
	assert.Equal(t, []Kind{1, 2}, []Kind{Read, Write})
	assert.Equal(t, []Link{0, 1, 2}, []Link{InfiniBand, RoCE, EFA})
	assert.Equal(t, []int{1, 9, 254, 255}, []int{Version, int(GPUFailed), Recall, SegmentFreed})
	// A released peer sends up to these, and refuses more.
	assert.Equal(t, []int{1000, 64 << 20, 1000, 2 << 20, 4096, 64}, []int{MaxRanges, MaxPayload, MaxAtomics, StageSize, MaxTable, MaxGPU})
}
