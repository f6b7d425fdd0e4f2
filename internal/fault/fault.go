// Package fault classifies errors, so that callers in any language can act on
// the kind while people read the message.
package fault

import (
	"errors"
	"fmt"
)

// Kind is a class of error. Test for one with [errors.Is].
type Kind string

// The kinds. Their text is what the Python package maps to exception classes.
const (
	Invalid     Kind = "invalid"     // the caller's arguments are wrong
	Timeout     Kind = "timeout"     // the operation's time ran out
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
