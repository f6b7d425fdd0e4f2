// Command fabric is the NICs of the stand-in for libibverbs, for as long as the
// command in its arguments runs. As a process of its own it goes on, as a NIC does,
// while those that it serves are frozen.
package main

import (
	"bufio"
	"encoding/binary"
	"errors"
	"log"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// What a record asks for, as in verbs.c.
const (
	hello = iota
	register
	deregister
	createQP
	modifyQP
	destroyQP
	createAH
	destroyAH
	post
)

// From infiniband/verbs.h.
const (
	localWrite, remoteWrite, remoteRead = 1, 2, 4
	stateInit, stateRTR, stateError     = 1, 2, 6

	localProtection, flushed, remoteAccess, remoteOperation, retriesExceeded, badDestination = 4, 5, 10, 11, 12, 15
)

// The flaws of a queue pair, as in verbs.c.
const (
	losesPayload = 1 << iota
	givesUpEarly
	losesAll
)

// client is an open device, or the way to a completion queue.
type client struct {
	pid         int
	gone        bool
	nic         uint64
	addresses   map[uint64]int // its address handles, by NIC
	completions chan [2]uint64
}

type region struct {
	owner                       *client
	address, size, iova, access uint64
}

type request struct{ id, flags, local, remote, keys, size, peer, nic uint64 }

type queuePair struct {
	owner, cq        *client
	datagrams, busy  bool
	state, key, peer uint64
	partition, flaws uint64
	pending          []request
	unflushed        []func() // each lands the last byte of a write that has completed
}

// Keys and queue pair numbers are reused at once, as devices may.
var (
	mu      sync.Mutex
	clients = map[uint64]*client{}
	regions = map[uint64]*region{}
	queues  = map[uint64]*queuePair{}
	bounce  []byte
)

func insert[T any](table map[uint64]*T, value *T) (id uint64) {
	for id = uint64(len(table)) + 1; table[id] != nil; id++ {
		continue
	}
	table[id] = value
	return id
}

func main() {
	dir, err := os.MkdirTemp("", "fabric")
	if err != nil {
		log.Fatal(err)
	}
	path := filepath.Join(dir, "socket")
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		for conn, err := listener.AcceptUnix(); err == nil; conn, err = listener.AcceptUnix() {
			go serve(conn)
		}
	}()
	command := exec.Command(os.Args[1], os.Args[2:]...)
	command.Stdin, command.Stdout, command.Stderr = os.Stdin, os.Stdout, os.Stderr
	command.Env = append(os.Environ(), "STANDIN_FABRIC="+path)
	if err := errors.Join(command.Run(), os.RemoveAll(dir)); err != nil {
		log.Fatal(err)
	}
}

func serve(conn *net.UnixConn) {
	c := &client{addresses: map[uint64]int{}, completions: make(chan [2]uint64, 4096)}
	raw, _ := conn.SyscallConn()
	_ = raw.Control(func(fd uintptr) {
		if credentials, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			c.pid = int(credentials.Pid)
		}
	})
	go func() {
		for completion := range c.completions {
			_ = binary.Write(conn, binary.NativeEndian, completion[:])
		}
	}()
	record := make([]uint64, 10)
	for from := bufio.NewReader(conn); binary.Read(from, binary.NativeEndian, record) == nil; {
		mu.Lock()
		answer := c.obey(record[0], record[1:])
		if mu.Unlock(); record[0] != post {
			_ = binary.Write(conn, binary.NativeEndian, answer)
		}
	}
	_ = conn.Close()
	mu.Lock()
	defer mu.Unlock()
	for _, q := range queues {
		if q.owner == c || q.cq == c {
			q.pending, q.state = nil, stateError
		}
	}
	maps.DeleteFunc(queues, func(_ uint64, q *queuePair) bool { return q.owner == c })
	maps.DeleteFunc(regions, func(_ uint64, r *region) bool { return r.owner == c })
	maps.DeleteFunc(clients, func(_ uint64, other *client) bool { return other == c })
	c.gone = true
	close(c.completions)
}

func (c *client) obey(what uint64, w []uint64) uint64 {
	switch q := queues[w[0]]; what {
	case hello:
		c.nic = w[0]
		return insert(clients, c)
	case register:
		return insert(regions, &region{c, w[0], w[1], w[2], w[3]})
	case deregister:
		delete(regions, w[0])
	case createQP:
		return insert(queues, &queuePair{owner: c, cq: clients[w[0]], datagrams: w[1] != 0})
	case modifyQP:
		q.partition, q.flaws = w[4], q.flaws|w[5]
		switch q.state = w[1]; q.state {
		case stateInit:
			q.key = w[2]
		case stateRTR:
			q.peer = w[3]
		}
	case destroyQP:
		q.pending = nil
		delete(queues, w[0])
	case createAH:
		c.addresses[w[0]]++
	case destroyAH:
		c.addresses[w[0]]--
	case post:
		if q.cq == nil || q.cq.gone {
			break
		}
		if q.pending = append(q.pending, request{w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8]}); !q.busy {
			q.busy = true
			go q.work(w[0])
		}
	}
	return 0
}

// work ends a connection's requests in order, and EFA's in any.
func (q *queuePair) work(number uint64) {
	mu.Lock()
	defer mu.Unlock()
	for len(q.pending) > 0 {
		if q.datagrams {
			next := rand.IntN(len(q.pending))
			q.pending[0], q.pending[next] = q.pending[next], q.pending[0]
		}
		r := q.pending[0]
		q.pending = q.pending[1:]
		status := q.carry(number, r)
		if status != 0 && !q.datagrams {
			q.state = stateError
		}
		if status != 0 || r.flags&2 != 0 {
			q.cq.completions <- [2]uint64{r.id, status}
		}
		mu.Unlock()
		runtime.Gosched()
		mu.Lock()
	}
	q.busy = false
}

func (q *queuePair) carry(number uint64, r request) (status uint64) {
	target := queues[q.peer]
	switch {
	case q.state == stateError:
		return flushed
	case !q.datagrams:
		if target == nil || target.peer != number || target.state == stateError || q.loses(target, r) {
			return retriesExceeded
		}
	default:
		if target = queues[r.peer>>32]; target == nil || target.owner.nic != r.nic || target.key != uint64(uint32(r.peer)) || target.state < stateRTR {
			return badDestination
		}
		if target.owner.addresses[q.owner.nic] == 0 {
			return remoteOperation
		}
	}
	write, needHere, needThere := r.flags&1 != 0, uint64(localWrite), uint64(remoteRead)
	if write {
		needHere, needThere = 0, remoteWrite
	}
	here, ok := q.owner.translate(r.keys>>32, r.local, r.size, needHere)
	if !ok {
		return localProtection
	}
	there, ok := target.owner.translate(uint64(uint32(r.keys)), r.remote, r.size, needThere)
	if write {
		ok = ok && q.write(target.owner, there, here, r)
	} else {
		for _, land := range q.unflushed {
			land()
		}
		q.unflushed = nil
		ok = ok && copyBetween(q.owner.pid, here, target.owner.pid, there, r.size)
	}
	if !ok {
		return remoteAccess
	}
	return 0
}

// loses reports whether a connection's request gets no answer. A read's payload leaves by the target.
func (q *queuePair) loses(target *queuePair, r request) bool {
	const fullMember, probeSize = 0x8000, 4096
	sender := target
	if r.flags&1 != 0 {
		sender = q
	}
	return (q.partition^target.partition)&^fullMember != 0 || (q.partition|target.partition)&fullMember == 0 ||
		(q.flaws|target.flaws)&losesAll != 0 || r.size > probeSize && sender.flaws&losesPayload|q.flaws&givesUpEarly != 0
}

// write holds its last byte back until the next read, as the buses behind a NIC may.
func (q *queuePair) write(to *client, there, here uint64, r request) bool {
	if r.size > 1 && !copyBetween(to.pid, there, q.owner.pid, here, r.size-1) {
		return false
	}
	last, key := []byte{0}, uint64(uint32(r.keys))
	local, registered := []unix.Iovec{{Base: &last[0], Len: 1}}, regions[key]
	n, _ := unix.ProcessVMReadv(q.owner.pid, local, []unix.RemoteIovec{{Base: uintptr(here + r.size - 1), Len: 1}}, 0)
	q.unflushed = append(q.unflushed, func() {
		if regions[key] == registered {
			_, _ = unix.ProcessVMWritev(to.pid, local, []unix.RemoteIovec{{Base: uintptr(there + r.size - 1), Len: 1}}, 0)
		}
	})
	return n == 1
}

func (c *client) translate(key, iova, size, access uint64) (address uint64, ok bool) {
	r := regions[key]
	if r == nil || r.owner != c || r.access&access != access || iova-r.iova > r.size || size > r.size-(iova-r.iova) {
		return 0, false
	}
	return r.address + iova - r.iova, true
}

func copyBetween(toPID int, to uint64, fromPID int, from, size uint64) bool {
	bounce = slices.Grow(bounce[:0], int(size))[:size]
	local := []unix.Iovec{{Base: &bounce[0], Len: size}}
	n, _ := unix.ProcessVMReadv(fromPID, local, []unix.RemoteIovec{{Base: uintptr(from), Len: int(size)}}, 0)
	if n == int(size) {
		n, _ = unix.ProcessVMWritev(toPID, local, []unix.RemoteIovec{{Base: uintptr(to), Len: int(size)}}, 0)
	}
	return n == int(size)
}
