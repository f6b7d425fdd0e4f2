package bindings

import (
	"time"

	"monarch_rdma/internal/ceiling"
	"monarch_rdma/internal/transport"
)

// These serve the benchmark alone: see package ceiling. They keep the GIL while they run,
// which nothing else in that process wants meanwhile. Times are in nanoseconds.

func timed(f func() (time.Duration, error)) (int64, error) {
	return number(func() (int64, error) {
		took, err := f()
		return took.Nanoseconds(), err
	})
}

// CeilingCipher times encrypting and decrypting size bytes, on all cores.
func CeilingCipher(size int64) (int64, error) {
	return timed(func() (time.Duration, error) { return ceiling.Cipher(int(size), transport.Cores) })
}

// CeilingMemcpy is [ceiling.Memcpy].
func CeilingMemcpy(to, from, size int64) (int64, error) {
	return timed(func() (time.Duration, error) {
		return ceiling.Memcpy(memory(to, size), memory(from, size), transport.Cores)
	})
}

// CeilingCopy is [ceiling.Copy].
func CeilingCopy(pid int64, write bool, address, size, remote int64) (int64, error) {
	return timed(func() (time.Duration, error) {
		return ceiling.Copy(int(pid), write, memory(address, size), uintptr(remote), transport.Cores)
	})
}

// CeilingSmallCopy is [ceiling.SmallCopy].
func CeilingSmallCopy(pid, address, size, remote, count int64) (int64, error) {
	return timed(func() (time.Duration, error) {
		return ceiling.SmallCopy(int(pid), memory(address, size), uintptr(remote), int(count))
	})
}

// CeilingGather is [ceiling.Gather], on two arrays of addresses.
func CeilingGather(pid, local, remote, count, size int64) (int64, error) {
	return timed(func() (time.Duration, error) {
		return ceiling.Gather(int(pid), slice[uintptr](local, count), slice[uintptr](remote, count), int(size))
	})
}

// CeilingServe is [ceiling.Serve].
func CeilingServe(address, size int64) (int64, error) {
	return number(func() (int64, error) {
		port, err := ceiling.Serve(memory(address, size), transport.Cores)
		return int64(port), err
	})
}

// CeilingDial returns an object of sockets, for the next two.
func CeilingDial(port int64) (int64, error) {
	return number(func() (int64, error) {
		sockets, err := ceiling.Dial(int(port), transport.Cores)
		return objects.add(sockets), err
	})
}

// CeilingStream is [ceiling.Sockets.Stream].
func CeilingStream(id int64, write bool, address, size int64) (int64, error) {
	return timed(func() (time.Duration, error) { return object[ceiling.Sockets](id).Stream(write, memory(address, size)) })
}

// CeilingRoundTrip is [ceiling.Sockets.RoundTrip].
func CeilingRoundTrip(id, address, size, count int64) (int64, error) {
	return timed(func() (time.Duration, error) {
		return object[ceiling.Sockets](id).RoundTrip(memory(address, size), int(count))
	})
}
