package wire

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math"

	"monarch_rdma/internal/fault"
)

// Tensors, models and tables are sealed: a magic, a version, a body of variable-length
// numbers, and a checksum. A body spells each owner out once, and then refers to it.

const sealedVersion = 1

// kinds names what each magic starts.
var kinds = map[string]string{handleMagic: "buffer", tensorMagic: "tensor", modelMagic: "model", tableMagic: "table"}

func wrongKind(b []byte, magic string) error {
	if kind := kinds[string(b[:min(len(b), len(magic))])]; kind != "" && kind != kinds[magic] {
		return fault.Errorf(fault.Invalid, "these bytes are the handle of a %s, not of a %s", kind, kinds[magic])
	}
	return fault.Errorf(fault.Invalid, "these %d bytes are not a monarch_rdma handle", len(b))
}

func seal(b []byte, magic string, body func(*encoder)) []byte {
	start := len(b)
	e := encoder{b: append(append(b, magic...), sealedVersion), owners: map[*Owner]int64{}, spelled: map[string]int64{}}
	body(&e)
	return le.AppendUint32(e.b, crc32.Checksum(e.b[start:], castagnoli))
}

func unseal(b []byte, magic string, body func(*decoder)) error {
	if len(b) <= len(magic) || string(b[:len(magic)]) != magic {
		return wrongKind(b, magic)
	}
	if version := b[len(magic)]; version != sealedVersion {
		return needsUpgrade(fmt.Sprintf("has format version %d, and this release reads version %d", version, sealedVersion))
	}
	start, end := len(magic)+1, len(b)-4
	if end < start || crc32.Checksum(b[:end], castagnoli) != le.Uint32(b[end:]) {
		return errDamaged
	}
	d := decoder{reader: reader{rest: b[start:end]}}
	body(&d)
	d.require(!d.short && len(d.rest) == 0)
	return d.err
}

type encoder struct {
	b       []byte
	owners  map[*Owner]int64
	spelled map[string]int64 // so that equal owners are one, wherever they were parsed
}

func (e *encoder) numbers(all ...int64) {
	for _, n := range all {
		e.b = binary.AppendVarint(e.b, n)
	}
}

func (e *encoder) text(s string) {
	e.numbers(int64(len(s)))
	e.b = append(e.b, s...)
}

func (e *encoder) flags(all ...bool) {
	var bits byte
	for i, set := range all {
		bits |= flag(set) << i
	}
	e.b = append(e.b, bits)
}

// buffer leaves out the handle's extensions.
func (e *encoder) buffer(h *Handle) {
	e.b = h.Range.Append(append(e.b, byte(h.Access), byte(h.GPU), byte(h.Offers)))
	if index, ok := e.owners[h.Owner]; ok {
		e.numbers(index)
		return
	}
	spelling := string(h.Owner.append(nil))
	index, ok := e.spelled[spelling]
	if !ok {
		index = int64(len(e.spelled))
	}
	e.owners[h.Owner], e.spelled[spelling] = index, index
	e.numbers(index)
	if !ok {
		e.text(spelling)
	}
}

// decoder remembers its first error, and yields zeros after it.
type decoder struct {
	reader
	owners []*Owner
	err    error
}

func (d *decoder) fail(err error) {
	if d.err == nil {
		d.err, d.rest = err, nil
	}
}

func (d *decoder) require(ok bool) {
	if !ok {
		d.fail(errDamaged)
	}
}

func (d *decoder) number() int64 {
	n, size := binary.Varint(d.rest)
	d.rest = d.rest[max(size, 0):]
	d.require(size > 0)
	return n
}

// count reads how many items follow. Each takes a byte at least, which bounds what a
// short input can make a parser allocate.
func (d *decoder) count(limit int) int {
	n := d.number()
	if d.require(0 <= n && n <= int64(min(limit, len(d.rest)))); d.err != nil {
		return 0
	}
	return int(n)
}

func (d *decoder) numbers(count int) []int64 {
	all := make([]int64, count)
	for i := range all {
		all[i] = d.number()
	}
	return all
}

func (d *decoder) text(limit int) string { return string(d.bytes(d.count(limit))) }

func (d *decoder) flags(all ...*bool) {
	bits := d.u8()
	for i, set := range all {
		*set = bits>>i&1 != 0
	}
	if bits>>len(all) != 0 {
		d.fail(needsUpgrade("has a flag that this release does not know"))
	}
}

func (d *decoder) buffer() Handle {
	h := Handle{Access: Access(d.u8()), GPU: GPU(d.u8()), Offers: Routes(d.u8()), Range: ParseRange(d.bytes(RangeSize))}
	index := d.number()
	if index == int64(len(d.owners)) {
		owner, ok := owners.parse(d.bytes(d.count(math.MaxUint16)))
		d.require(ok)
		d.owners = append(d.owners, owner)
	}
	if d.require(0 <= index && index < int64(len(d.owners)) && h.GPU <= MaxGPU); d.err == nil {
		h.Owner = d.owners[index]
	}
	return h
}
