package bindings

import (
	"time"

	"monarch_rdma/internal/ceiling"
	"monarch_rdma/internal/transport"
)

// These serve the benchmark: see package ceiling. Times are in nanoseconds.

var ceilingSockets ceiling.Sockets

func nanoseconds(took time.Duration, err error) int64 {
	if err != nil {
		return fail(err)
	}
	return took.Nanoseconds()
}

// WaitCeilingMemcpy is ceiling.Memcpy.
func WaitCeilingMemcpy(to, from, size int64) (result int64) {
	defer rescue(&result)
	return nanoseconds(ceiling.Memcpy(memory(to, size), memory(from, size), transport.Cores))
}

// WaitCeilingCopy is ceiling.Copy.
func WaitCeilingCopy(pid int64, write bool, address, size, remote int64) (result int64) {
	defer rescue(&result)
	return nanoseconds(ceiling.Copy(int(pid), write, memory(address, size), uintptr(remote), transport.Cores))
}

// WaitCeilingSmallCopy is ceiling.SmallCopy.
func WaitCeilingSmallCopy(pid, address, size, remote, count int64) (result int64) {
	defer rescue(&result)
	return nanoseconds(ceiling.SmallCopy(int(pid), memory(address, size), uintptr(remote), int(count)))
}

// WaitCeilingGather is ceiling.Gather, on two arrays of addresses.
func WaitCeilingGather(pid, local, remote, count, size int64) (result int64) {
	defer rescue(&result)
	return nanoseconds(ceiling.Gather(int(pid), array[uintptr](local, count), array[uintptr](remote, count), int(size)))
}

// CeilingServe is ceiling.Serve.
func CeilingServe(address, size int64) (result int64) {
	defer rescue(&result)
	port, err := ceiling.Serve(memory(address, size), transport.Cores)
	return int64(port) + fail(err)
}

// WaitCeilingDial connects the sockets that the next two use.
func WaitCeilingDial(port int64) (result int64) {
	defer rescue(&result)
	var err error
	ceilingSockets, err = ceiling.Dial(int(port), transport.Cores)
	return fail(err)
}

// WaitCeilingStream is Sockets.Stream.
func WaitCeilingStream(write bool, address, size int64) (result int64) {
	defer rescue(&result)
	return nanoseconds(ceilingSockets.Stream(write, memory(address, size)))
}

// WaitCeilingRoundTrip is Sockets.RoundTrip.
func WaitCeilingRoundTrip(address, size, count int64) (result int64) {
	defer rescue(&result)
	return nanoseconds(ceilingSockets.RoundTrip(memory(address, size), int(count)))
}
