// Package fd opens descriptors that a forked child does not keep.
//
// Close-on-exec is not enough: a child that never execs would hold a dead
// owner's port open and a dead holder's leases for ever. Go cannot run in that
// child, so the list of descriptors and the handler that closes them are C.
package fd

/*
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// A semaphore, since a goroutine may unlock on another thread than it locked.
static sem_t fork_lock;
static char *ours;
static int capacity;

static void enter(void) {
	while (sem_wait(&fork_lock) && errno == EINTR) {}
}

static void leave(void) { sem_post(&fork_lock); }

static void in_child(void) {
	for (int fd = 0; fd < capacity; fd++) {
		if (ours[fd]) close(fd), ours[fd] = 0;
	}
	leave();
}

static void set_up(void) {
	sem_init(&fork_lock, 0, 1);
	pthread_atfork(enter, leave, in_child);
}

static int remember(int fd) {
	if (fd >= capacity) {
		int wanted = 2 * fd + 64;
		char *grown = realloc(ours, wanted);
		if (!grown) return 0;
		memset(grown + capacity, 0, wanted - capacity);
		ours = grown, capacity = wanted;
	}
	return ours[fd] = 1;
}

static void forget(int fd) {
	if (fd < capacity) ours[fd] = 0;
}
*/
import "C"

import (
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"
)

// mu queues goroutines in Go, so that at most one thread waits on the semaphore.
var mu sync.Mutex

func init() { C.set_up() }

// WithoutFork runs f while no thread can fork. f must not block.
func WithoutFork(f func()) {
	mu.Lock()
	defer mu.Unlock()
	C.enter()
	defer C.leave()
	f()
}

// Open calls open, which must not block, and returns its descriptor.
func Open(open func() (int, error)) (fd int, err error) {
	WithoutFork(func() {
		if fd, err = open(); err == nil && C.remember(C.int(fd)) == 0 {
			_ = unix.Close(fd)
			err = unix.ENOMEM
		}
	})
	if Exhausted(err) {
		err = fmt.Errorf("%w in this process (see ulimit -n)", err)
	}
	return fd, err
}

// Exhausted reports whether err says that there are no descriptors left.
func Exhausted(err error) bool { return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) }

// Close closes a descriptor that came from Open.
func Close(fd int) { CloseWith(func() { _ = unix.Close(fd) }, fd) }

// OpenAll is Open for a library that opens several descriptors.
func OpenAll(open func() []int) {
	WithoutFork(func() {
		for _, fd := range open() {
			C.remember(C.int(fd))
		}
	})
}

// CloseWith is Close for descriptors that a library has to close.
func CloseWith(closer func(), fds ...int) {
	WithoutFork(func() {
		for _, fd := range fds {
			C.forget(C.int(fd))
		}
		closer()
	})
}
