package rdma

import "monarch_rdma/internal/fault"

// The kinds of error, for [errors.Is].
var (
	// ErrInvalid is a mistake in the arguments, found before any byte moves.
	ErrInvalid error = fault.Invalid
	// ErrTimeout means that the operation's time ran out.
	ErrTimeout error = fault.Timeout
	// ErrUnreachable means that the owner is gone or out of reach.
	ErrUnreachable error = fault.Unreachable
	// ErrDropped means that the buffer was dropped, or is not known to its owner.
	ErrDropped error = fault.Dropped
	// ErrUnavailable means that there is no transport, or none in common.
	ErrUnavailable error = fault.Unavailable
)

func invalid(format string, args ...any) error { return fault.Errorf(fault.Invalid, format, args...) }

// Failure is one operation that failed.
type Failure struct {
	Index     int    // its place among the operations of its action
	Operation string // such as "read" or "write"
	Owner     string
	Transport string // empty if it failed before it had a route
	Err       error
}

func (f Failure) Error() string { return fault.Failure(f).Error() }

func (f Failure) Unwrap() error { return f.Err }

// TransferError is the error of a [Transfer]. It matches the kind of each failure.
type TransferError struct {
	Operations int       // how many the transfer had
	Failures   []Failure // in order of Index
}

// newTransferError returns an error in the public types. Those cannot be aliases of package
// fault's, which would move released names to another package.
func newTransferError(e *fault.TransferError) *TransferError {
	failures := make([]Failure, len(e.Failures))
	for i, f := range e.Failures {
		failures[i] = Failure(f)
	}
	return &TransferError{e.Operations, failures}
}

// Error gives the first failure's cause, and then the first few failures, with those
// that differ only by index on one line.
func (e *TransferError) Error() string {
	failures := make([]fault.Failure, len(e.Failures))
	for i, f := range e.Failures {
		failures[i] = fault.Failure(f)
	}
	return (&fault.TransferError{Operations: e.Operations, Failures: failures}).Error()
}

func (e *TransferError) Unwrap() []error {
	errs := make([]error, len(e.Failures))
	for i, f := range e.Failures {
		errs[i] = f
	}
	return errs
}
