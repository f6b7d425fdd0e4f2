package bindings

import (
	"encoding/json"
	"errors"
	"sync"
	"time"
	"unsafe"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/panics"
	"monarch_rdma/pkg/rdma"
)

// number is the body of a call whose result is one.
func number(f func() (int64, error)) (result int64, err error) {
	defer asReport(&err)
	defer panics.Catch(&err)
	return f()
}

// nothing is the body of a call that has no result. gopy leaks memory for one that returns only an error.
func nothing(f func() error) (int64, error) {
	return number(func() (int64, error) { return 0, f() })
}

// document is the body of a call whose result is one.
func document(f func() (any, error)) (text string, err error) {
	defer asReport(&err)
	defer panics.Catch(&err)
	value, err := f()
	if err != nil {
		return "", err
	}
	encoded, err := json.Marshal(value) // which also makes any text safe for gopy: valid UTF-8 with no NUL
	return string(encoded), err
}

// parse reads an argument that is a document.
func parse[T any](text string) (value T, err error) {
	if err := json.Unmarshal([]byte(text), &value); err != nil {
		return value, invalid("%w", err)
	}
	return value, nil
}

func invalid(format string, args ...any) error { return fault.Errorf(fault.Invalid, format, args...) }

// report is an error as Python hears of it.
type report struct {
	Kind     string   `json:"kind"`
	Message  string   `json:"message"`
	Index    int      `json:"index"`
	Failures []report `json:"failures,omitempty"`
}

func reportOf(err error) *report {
	if err == nil {
		return nil
	}
	whole := &report{Kind: string(fault.KindOf(err)), Message: err.Error()}
	if batch, ok := errors.AsType[*rdma.TransferError](err); ok {
		for _, f := range batch.Failures {
			part := report{Index: f.Index, Kind: string(fault.KindOf(f.Err)), Message: f.Error()}
			whole.Failures = append(whole.Failures, part)
			if part.Kind != whole.Kind {
				whole.Kind = string(fault.Failed)
			}
		}
	}
	switch {
	case errors.Is(err, rdma.ErrChanged):
		whole.Kind = "changed"
	case errors.Is(err, fault.ErrNoBackend):
		whole.Kind = "no backend"
	}
	return whole
}

func asReport(err *error) {
	if *err != nil {
		encoded, _ := json.Marshal(reportOf(*err)) // plain data cannot fail
		*err = errors.New(string(encoded))
	}
}

// memory is Python's, and stays valid for as long as Go has a use for it.
func memory(address, size int64) []byte { return slice[byte](address, size) }

func slice[T any](address, count int64) []T {
	if count == 0 {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Add(nil, address)), count)
}

func flag(b bool) int64 {
	if b {
		return 1
	}
	return 0
}

func duration(seconds float64) time.Duration {
	if seconds >= rdma.NoTimeout.Seconds()/2 {
		return rdma.NoTimeout
	}
	return max(time.Duration(seconds*float64(time.Second)), time.Duration(flag(seconds > 0)))
}

// table holds values by number. The zero value is empty.
type table[T any] struct {
	mu   sync.Mutex
	all  map[int64]T
	last int64
}

// add returns a new number for the value.
func (t *table[T]) add(value T) int64 {
	t.mu.Lock()
	t.last++
	id := t.last
	t.mu.Unlock()
	t.set(id, value)
	return id
}

func (t *table[T]) set(id int64, value T) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.all == nil {
		t.all = map[int64]T{}
	}
	t.all[id] = value
}

// get returns the zero value for a number that is not there.
func (t *table[T]) get(id int64) T {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.all[id]
}

func (t *table[T]) take(id int64) T {
	t.mu.Lock()
	defer t.mu.Unlock()
	value := t.all[id]
	delete(t.all, id)
	return value
}

// objects is those that Python frees: actions, backings, shared memory, sessions, plans and receives.
var objects table[any]

func object[T any](id int64) T { return objects.get(id).(T) }

// Free lets go of an object. Operations that it has started go on.
func Free(id int64) (int64, error) {
	return nothing(func() error {
		switch o := objects.take(id).(type) {
		case interface{ Release() }:
			o.Release()
		case rdma.Shared:
			o.Free()
		}
		return nil
	})
}
