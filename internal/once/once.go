// Package once makes a request take effect at most once, though its holder repeats it after a cut.
package once

import (
	"crypto/rand"
	"maps"
	"sync"
	"time"

	"monarch_rdma/internal/wire"
)

// retention is how long an owner remembers a silent sender.
const retention = 10 * time.Minute

// MayRepeat reports whether an owner is sure to remember a request that was first sent then.
func MayRepeat(firstSent time.Time) bool { return time.Since(firstSent) < retention/2 }

// Serials is a holder's supply of them for one owner. It uses senders again, so that the owner
// remembers only as many as have had requests under way together. The zero value is ready.
type Serials struct {
	mu   sync.Mutex
	free []wire.Serial
}

// Take returns a serial that has never been used.
func (s *Serials) Take() (serial wire.Serial) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := len(s.free) - 1; last >= 0 {
		serial, s.free = s.free[last], s.free[:last]
	} else {
		_, _ = rand.Read(serial.Sender[:]) // never fails
	}
	serial.Number++
	return serial
}

// Return gives back a serial whose request will not be sent again.
func (s *Serials) Return(serial wire.Serial) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.free = append(s.free, serial)
}

// Record is an owner's memory of what has taken effect. The zero value is empty.
type Record struct {
	mu      sync.Mutex
	last    map[wire.HolderID]entry
	sweepAt int
}

type entry struct {
	number uint64
	when   time.Time
}

// Has reports whether a serial, or a later one of its sender, has taken effect.
func (r *Record) Has(serial wire.Serial) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return serial.Number <= r.last[serial.Sender].number
}

// Do calls apply, unless that has succeeded for this serial or a later one of its sender.
// Only a success is remembered, so a peer with no key cannot fill the record.
func (r *Record) Do(serial wire.Serial, apply func() wire.Status) wire.Status {
	r.mu.Lock()
	defer r.mu.Unlock()
	if serial.Number <= r.last[serial.Sender].number {
		return wire.OK
	}
	if status := apply(); status != wire.OK {
		return status
	}
	if r.last == nil {
		r.last = map[wire.HolderID]entry{}
	}
	now := time.Now()
	r.last[serial.Sender] = entry{serial.Number, now}
	if len(r.last) > r.sweepAt {
		maps.DeleteFunc(r.last, func(_ wire.HolderID, old entry) bool { return now.Sub(old.when) > retention })
		r.sweepAt = 2*len(r.last) + 64
	}
	return wire.OK
}
