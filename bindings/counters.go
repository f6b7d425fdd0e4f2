package bindings

import (
	"monarch_rdma/internal/transport"
	"monarch_rdma/pkg/rdma"
)

// The GIL guards these: no function here releases it.
var (
	updates = map[int64]*rdma.Update{}
	shared  = map[int64]rdma.Shared{}
)

// NewSignal is Expose for a signal.
func NewSignal() (result string) {
	defer rescueText(&result)
	return exposed(manager.NewSignal())
}

// NewVersions is Expose for a counter of versions.
func NewVersions(readOnly bool) (result string) {
	defer rescueText(&result)
	if readOnly {
		return exposed(manager.NewVersions(reportRelease, rdma.ReadOnly()))
	}
	return exposed(manager.NewVersions(reportRelease))
}

// StartUpdate asks for an update, under an id that Python has chosen and must
// pass to EndUpdate.
func StartUpdate(ticket int64, timeout float64, handle, id int64) int64 {
	return withBuffer(handle, func(b rdma.Buffer) (int64, error) {
		update, err := manager.StartUpdate(b, duration(timeout))
		if err != nil {
			return 0, err
		}
		updates[id] = update
		return tickets.issue(ticket, update.Ready, nil)
	})
}

// BeginUpdate is Update.Begin.
func BeginUpdate(id int64) (result int64) {
	defer rescue(&result)
	updates[id].Begin()
	return 0
}

// EndUpdate is Update.End, if there is such an update.
func EndUpdate(id int64, complete bool) (result int64) {
	defer rescue(&result)
	if update := updates[id]; update != nil {
		delete(updates, id)
		update.End(complete)
	}
	return 0
}

// NewShared returns the address of new shared memory.
func NewShared(size int64) (result int64) {
	defer rescue(&result)
	s, err := rdma.NewShared(int(size))
	if err != nil {
		return fail(err)
	}
	address := int64(transport.AddressOf(s.Bytes()))
	shared[address] = s
	return address
}

// FreeShared frees the shared memory at an address.
func FreeShared(address int64) (result int64) {
	defer rescue(&result)
	shared[address].Free()
	delete(shared, address)
	return 0
}

// Stats returns rdma.Stats in JSON.
func Stats() (result string) {
	defer rescueText(&result)
	return toJSON(manager.Stats())
}
