package wire

import "monarch_rdma/internal/fault"

// Status is an owner's verdict on one range or one control request.
type Status uint8

// The statuses.
const (
	OK Status = iota
	Unknown
	OutOfBounds
	ReadOnly
	BadMemory
	RouteOff
	BadRequest
	Unregistered
	Misaligned
	GPUFailed
	TooMany
	Full
)

var statusErrors = [...]error{
	Unknown:      fault.Errorf(fault.Dropped, "the buffer was dropped, or is not known to its owner"),
	OutOfBounds:  fault.Errorf(fault.Failed, "the range lies outside the buffer"),
	ReadOnly:     fault.Errorf(fault.Failed, "the owner refused: the buffer is read-only"),
	BadMemory:    fault.Errorf(fault.Failed, "the owner's memory is no longer there: it was unmapped or protected, or its file was truncated"),
	RouteOff:     fault.Errorf(fault.Unavailable, "the owner has turned it off"),
	Unregistered: fault.Errorf(fault.Unavailable, "the owner's device refused"),
	Misaligned:   fault.Errorf(fault.Failed, "the owner refused: the memory is not 8-byte aligned"),
	GPUFailed:    fault.Errorf(fault.Failed, "the owner's GPU could not copy: its memory was freed or is asleep, or a kernel there has crashed"),
	TooMany:      fault.Errorf(fault.Failed, "the owner refused: this process has too many waits or drops open there. Let some end, or cancel them"),
	Full:         fault.Errorf(fault.Failed, "the inbox is full"),
	BadRequest:   fault.Errorf(fault.Failed, "the owner did not understand the request: upgrade monarch_rdma there"),
}

// Err returns what the status means to a holder, or nil for OK.
func (s Status) Err() error {
	if int(s) < len(statusErrors) {
		return statusErrors[s]
	}
	return fault.Errorf(fault.Failed, "the owner refused with status %d, which this release does not know", s)
}
