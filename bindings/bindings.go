// Package bindings is the flat surface that gopy turns into monarch_rdma._core.
//
// It takes only numbers and strings. Memory comes as an address and a length,
// and a handle as the id of a bytes object; Python keeps both valid. A negative
// result names an error, to be read with Failure and then passed to Forget.
// Every function keeps the GIL and must not block, except those whose names
// start with Wait.
package bindings

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"log/slog"
	"runtime"
	"strings"
	"time"

	"monarch_rdma/internal/misspelt"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
	"monarch_rdma/pkg/rdma"
)

// manager starts with no variables, since Go's copy of the environment may be
// stale. Python passes them to Configure.
var manager = func() *rdma.Manager {
	var s rdma.Settings
	_ = s.ApplyEnvironment(func(string) string { return "" })
	m, _ := rdma.NewManager(s) // the defaults are valid
	return m
}()

func init() {
	// A call from Python needs a P, and threads in long copies keep theirs for
	// milliseconds. With some to spare it never waits for one.
	runtime.GOMAXPROCS(min(2*transport.Cores+8, 64))
	// The first timer opens descriptors, and Go aborts if by then there are none left.
	time.AfterFunc(time.Hour, func() {}).Stop()
	slog.SetDefault(slog.New(logForwarder{}))
}

// StrayVariables takes names of variables, and warns of those that only look like
// settings. Both are one to a line.
func StrayVariables(names string) string {
	return strings.Join(misspelt.Variables(strings.Split(names, "\n"), rdma.SettingNames()), "\n")
}

// Configure applies settings and then environment variables, all or none.
// Each argument is a JSON object of strings.
func Configure(settings, environment string) (result int64) {
	defer rescue(&result)
	var changes, variables map[string]string
	if err := json.Unmarshal([]byte(settings), &changes); err != nil {
		return fail(err)
	}
	if err := json.Unmarshal([]byte(environment), &variables); err != nil {
		return fail(err)
	}
	s := manager.Settings()
	for name, text := range changes {
		if err := s.Set(name, text); err != nil {
			return fail(err)
		}
	}
	if err := s.ApplyEnvironment(func(name string) string { return variables[name] }); err != nil {
		return fail(err)
	}
	return fail(manager.Configure(s))
}

// Backend returns "ibverbs", "tcp" or "none".
func Backend() (result string) {
	defer rescueText(&result)
	return manager.Backend()
}

// IbverbsAvailable returns 1 or 0.
func IbverbsAvailable() (result int64) {
	defer rescue(&result)
	return flag(manager.IbverbsAvailable())
}

var reportRelease = rdma.OnRelease(events.released)

// Expose returns the new buffer's id and its handle in hex, with a space
// between. Like every function that returns text, it gives an error as "!" and
// the error's number. The ordinal is as for NewBacking.
func Expose(address, size, ordinal int64, readOnly, immutable bool) (result string) {
	defer rescueText(&result)
	options := append(make([]rdma.ExposeOption, 0, 4), reportRelease)
	if ordinal >= 0 {
		options = append(options, rdma.OnGPU(gpu(ordinal)))
	}
	if readOnly {
		options = append(options, rdma.ReadOnly())
	}
	if immutable {
		options = append(options, rdma.Immutable())
	}
	return exposed(manager.Expose(memory(address, size), options...))
}

func exposed(b rdma.Buffer, err error) string {
	if err != nil {
		return failText(err)
	}
	return decimal(int64(b.ID())) + " " + encode(b)
}

func encode(b rdma.Buffer) string {
	handle, _ := b.MarshalBinary() // fails only for the zero Buffer
	return hex.EncodeToString(handle)
}

// withBuffer calls f with a parsed handle.
func withBuffer(handle int64, f func(rdma.Buffer) (int64, error)) (result int64) {
	defer rescue(&result)
	b, err := rdma.ParseBuffer(bytesObject(handle))
	if err == nil {
		result, err = f(b)
	}
	if err != nil {
		return fail(err)
	}
	return result
}

// withBufferText is withBuffer for a function that returns text.
func withBufferText(handle int64, f func(rdma.Buffer) (string, error)) (text string) {
	if result := withBuffer(handle, func(b rdma.Buffer) (_ int64, err error) {
		text, err = f(b)
		return 0, err
	}); result < 0 {
		return "!" + decimal(result)
	}
	return text
}

// Size checks a handle and returns its buffer's size.
func Size(handle int64) int64 {
	return withBuffer(handle, func(b rdma.Buffer) (int64, error) { return int64(b.Size()), nil })
}

// Owner returns "=" and the owner's name, which could itself start with "!".
func Owner(handle int64) string {
	return withBufferText(handle, func(b rdma.Buffer) (string, error) { return "=" + b.Owner(), nil })
}

// OwnID returns the buffer's id in decimal if this process exposed it, else "0".
func OwnID(handle int64) string {
	return withBufferText(handle, func(b rdma.Buffer) (string, error) {
		return decimal(flag(manager.Owns(b)) * int64(b.ID())), nil
	})
}

// Slice returns a slice's handle in hex.
func Slice(handle, start, stop int64) string {
	return withBufferText(handle, func(b rdma.Buffer) (string, error) {
		b, err := b.Slice(int(start), int(stop))
		return encode(b), err
	})
}

// WaitTransport names the route to a buffer.
func WaitTransport(handle int64, timeout float64) string {
	return withBufferText(handle, func(b rdma.Buffer) (string, error) {
		ctx, cancel := context.WithTimeout(context.Background(), duration(timeout))
		defer cancel()
		return manager.Transport(ctx, b)
	})
}

// Try returns 1 if it has done a small read, or else write, at once.
func Try(read, handle, address, size int64) (done int64) {
	var panicked error // the usual call will meet it too
	defer panics.Catch(&panicked)
	b, _ := rdma.ParseBuffer(bytesObject(handle))
	if read != 0 {
		return flag(manager.TryRead(memory(address, size), b))
	}
	return flag(manager.TryWrite(b, memory(address, size)))
}

// Read starts a read under a ticket that Python has chosen, and returns its state.
func Read(ticket int64, timeout float64, handle, address, size, backing int64) int64 {
	return withBuffer(handle, func(b rdma.Buffer) (int64, error) {
		t, err := manager.StartRead(memory(address, size), b, duration(timeout), within(backing))
		return tickets.issue(ticket, t, err)
	})
}

// Write is Read's twin.
func Write(ticket int64, timeout float64, handle, address, size, backing int64) int64 {
	return withBuffer(handle, func(b rdma.Buffer) (int64, error) {
		t, err := manager.StartWrite(b, memory(address, size), duration(timeout), within(backing))
		return tickets.issue(ticket, t, err)
	})
}

// Connect starts connecting to a buffer's owner, as Read does a read.
func Connect(ticket int64, timeout float64, handle int64) int64 {
	return withBuffer(handle, func(b rdma.Buffer) (int64, error) {
		t, err := manager.StartConnect(b, duration(timeout))
		return tickets.issue(ticket, t, err)
	})
}

// Drop starts a drop, as Read does a read. An owner's drop that succeeds at once
// is not also reported as a release.
func Drop(ticket int64, timeout float64, handle int64) int64 {
	return withBuffer(handle, func(b rdma.Buffer) (state int64, err error) {
		if manager.Owns(b) {
			resume := events.holdBack(b.ID())
			defer func() { resume(err == nil && state == succeeded) }()
		}
		t, err := manager.StartDrop(b, duration(timeout))
		return tickets.issue(ticket, t, err)
	})
}

func duration(seconds float64) time.Duration {
	if seconds >= rdma.NoTimeout.Seconds()/2 {
		return rdma.NoTimeout
	}
	return max(time.Duration(seconds*float64(time.Second)), time.Duration(flag(seconds > 0)))
}
