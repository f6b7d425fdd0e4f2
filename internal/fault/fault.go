// Package fault classifies errors, so that callers in any language can act on
// the kind while people read the message.
package fault

import (
	"context"
	"errors"
	"fmt"
)

// Kind is a class of error. Test for one with [errors.Is].
type Kind string

// The kinds. Their text is what the Python package maps to exception classes.
const (
	Invalid     Kind = "invalid"     // the caller's arguments are wrong
	Timeout     Kind = "timeout"     // the operation's time ran out
	Cancelled   Kind = "cancelled"   // the caller has given the operation up
	Unreachable Kind = "unreachable" // the owner is gone or out of reach
	Dropped     Kind = "dropped"     // the owner no longer serves the buffer
	Unavailable Kind = "unavailable" // a route cannot carry this; another one may
	Failed      Kind = "failed"      // anything else
)

func (k Kind) Error() string { return string(k) }

type classified struct {
	error
	kind Kind
}

func (e *classified) Unwrap() []error { return []error{e.kind, e.error} }

// Errorf is [fmt.Errorf] for an error of the given kind. The kind is not part
// of the message.
func Errorf(kind Kind, format string, args ...any) error {
	return &classified{fmt.Errorf(format, args...), kind}
}

// KindOf returns the outermost kind of err, or Failed if it has none.
func KindOf(err error) Kind {
	if kind, ok := errors.AsType[Kind](err); ok {
		return kind
	}
	return Failed
}

// ErrClosed ends whatever a manager was doing when it was closed.
var ErrClosed = Errorf(Failed, "the manager is closed")

// ErrCancelled ends an operation that has been cancelled. It is also a [context.Canceled].
var ErrCancelled error = &classified{cancelled{}, Cancelled}

type cancelled struct{}

func (cancelled) Error() string { return "cancelled" }
func (cancelled) Unwrap() error { return context.Canceled }

// ErrNoBackend refuses to expose memory in a process that has no transport between hosts.
var ErrNoBackend = Errorf(Unavailable, "RDMA is not available: there is no ibverbs device in use, and the TCP fallback is off. "+
	"To allow it, call monarch_rdma.configure(rdma_allow_tcp_fallback=True)")
