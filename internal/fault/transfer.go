package fault

import (
	"fmt"
	"strings"
)

// Failure is one operation that failed. rdma.Failure has the same fields.
type Failure struct {
	Index     int    // its place among the operations of its action
	Operation string // such as "read" or "write"
	Owner     string
	Transport string // empty if it failed before it had a route
	Err       error
}

func (f Failure) Error() string { return f.subject() + ": " + f.Err.Error() }

func (f Failure) Unwrap() error { return f.Err }

func (f Failure) subject() string {
	if f.Transport == "" {
		return fmt.Sprintf("%s on %s", f.Operation, f.Owner)
	}
	return fmt.Sprintf("%s on %s over %s", f.Operation, f.Owner, f.Transport)
}

// TransferError is the error of a transfer. It matches the kind of each failure.
type TransferError struct {
	Operations int       // how many the transfer had
	Failures   []Failure // in order of Index
}

// A message lists this much at most. Failures has the rest.
const (
	maxLines = 8
	maxText  = 2000 // bytes, after which no line is added
	maxSpans = 4    // on a line
)

// Error gives the first failure's cause, and then the first few failures, with those
// that differ only by index on one line.
func (e *TransferError) Error() string {
	if e.Operations == 1 {
		return e.Failures[0].Error()
	}
	var lines []string
	indexes := map[string][]int{}
	for _, f := range e.Failures {
		line := f.Error()
		if indexes[line] == nil {
			if len(lines) == maxLines {
				continue
			}
			lines = append(lines, line)
		}
		indexes[line] = append(indexes[line], f.Index)
	}
	var b strings.Builder
	if len(e.Failures) > 0 {
		fmt.Fprintf(&b, "%v; ", e.Failures[0].Err)
	}
	fmt.Fprintf(&b, "%d of %d operations failed:", len(e.Failures), e.Operations)
	unlisted := len(e.Failures)
	for _, line := range lines {
		fmt.Fprintf(&b, "\n  operation %s, %s", spans(indexes[line]), line)
		unlisted -= len(indexes[line])
		if b.Len() > maxText {
			break
		}
	}
	if unlisted > 0 {
		fmt.Fprintf(&b, "\n  and %d more, which are among this error's failures", unlisted)
	}
	return b.String()
}

func (e *TransferError) Unwrap() []error {
	errs := make([]error, len(e.Failures))
	for i, f := range e.Failures {
		errs[i] = f
	}
	return errs
}

// spans writes ascending numbers as "0-3, 7", or if that would be long as "0-3, 7, 9, 11 and 50 more".
func spans(numbers []int) string {
	var parts []string
	for first := 0; first < len(numbers); {
		if len(parts) == maxSpans {
			return fmt.Sprintf("%s and %d more", strings.Join(parts, ", "), len(numbers)-first)
		}
		last := first
		for last+1 < len(numbers) && numbers[last+1] == numbers[last]+1 {
			last++
		}
		if last == first {
			parts = append(parts, fmt.Sprint(numbers[first]))
		} else {
			parts = append(parts, fmt.Sprintf("%d-%d", numbers[first], numbers[last]))
		}
		first = last + 1
	}
	return strings.Join(parts, ", ")
}
