package transport

import (
	"sync"
	"unsafe"

	"monarch_rdma/internal/cuda"
	"monarch_rdma/internal/panics"
)

// AddressOf is stable, because memory that a transfer keeps is never on a stack.
func AddressOf(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// Backing is the identity of one allocation, whose pages stay the same until it
// is released. Registrations are cached on it and not by address, so new pages
// at an old address can never find one. It does not keep the memory alive.
type Backing struct {
	Address uintptr
	Size    uint64
	GPU     *cuda.Device // nil unless it is on one, where the CPU may not touch it

	mu            sync.Mutex
	users         int
	released      bool
	registrations []Registration
}

// Registration is a device's hold on a Backing.
type Registration struct {
	Device   any
	Key      uint32
	Writable bool
	Close    func() error
}

// NewBacking describes an allocation.
func NewBacking(data []byte) *Backing {
	return &Backing{Address: AddressOf(data), Size: uint64(len(data))}
}

// Device returns the GPU that the allocation is on, or nil. So does a nil Backing.
func (b *Backing) Device() *cuda.Device {
	if b == nil {
		return nil
	}
	return b.GPU
}

// Contains reports whether the memory lies within the allocation.
func (b *Backing) Contains(data []byte) bool {
	return AddressOf(data) >= b.Address && uint64(AddressOf(data)-b.Address)+uint64(len(data)) <= b.Size
}

// Use keeps the registrations until Done. It fails after Release.
func (b *Backing) Use() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.released {
		b.users++
	}
	return !b.released
}

// Done ends a Use.
func (b *Backing) Done() {
	b.mu.Lock()
	b.users--
	b.unlockAndSweep()
}

// Release ends the registrations, once they are not in use.
func (b *Backing) Release() {
	b.mu.Lock()
	b.released = true
	b.unlockAndSweep()
}

func (b *Backing) unlockAndSweep() {
	var ended []Registration
	if b.released && b.users == 0 {
		ended, b.registrations = b.registrations, nil
	}
	b.mu.Unlock()
	if len(ended) > 0 {
		b.sweep(ended)
	}
}

func (b *Backing) sweep(ended []Registration) {
	closeAll := func() {
		for _, r := range ended {
			_ = r.Close() // it grants no access, so the worst is that its pages stay pinned
		}
	}
	if b.Size > 64<<20 { // unpinning that much takes milliseconds
		panics.Go(closeAll)
	} else {
		closeAll()
	}
}

// Find returns a device's key, during a Use.
func (b *Backing) Find(device any, writable bool) (key uint32, ok bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, r := range b.registrations {
		if r.Device == device && (r.Writable || !writable) {
			return r.Key, true
		}
	}
	return 0, false
}

// Add keeps a registration, during a Use.
func (b *Backing) Add(r Registration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.registrations = append(b.registrations, r)
}
