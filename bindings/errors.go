package bindings

import (
	"errors"
	"sync"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/panics"
	"monarch_rdma/pkg/rdma"
)

// failures holds the errors of refused calls, under negative numbers, until
// Python has read them.
var failures = struct {
	sync.Mutex
	last int64
	byID map[int64]error
}{byID: map[int64]error{}}

// fail returns the number of a refused call's error, or zero for nil.
func fail(err error) int64 {
	if err == nil {
		return 0
	}
	failures.Lock()
	defer failures.Unlock()
	failures.last--
	failures.byID[failures.last] = err
	return failures.last
}

func failText(err error) string { return "!" + decimal(fail(err)) }

func rescue(result *int64) {
	if value := recover(); value != nil {
		*result = fail(panics.Report(value))
	}
}

func rescueText(result *string) {
	if value := recover(); value != nil {
		*result = failText(panics.Report(value))
	}
}

type report struct {
	Index    int      `json:"index"`
	Kind     string   `json:"kind"`
	Message  string   `json:"message"`
	Failures []report `json:"failures,omitempty"`
}

// Failure describes an error in JSON, or gives "null" if it has been forgotten.
func Failure(id int64) (result string) {
	defer rescueText(&result)
	failures.Lock()
	err := failures.byID[id]
	failures.Unlock()
	if err == nil {
		if err = tickets.failure(id); err == nil {
			return "null"
		}
	}
	whole := report{Kind: string(fault.KindOf(err)), Message: err.Error()}
	if batch, ok := errors.AsType[*rdma.TransferError](err); ok {
		for _, f := range batch.Failures {
			part := report{Index: f.Index, Kind: string(fault.KindOf(f.Err)), Message: f.Error()}
			if whole.Failures = append(whole.Failures, part); part.Kind != whole.Kind {
				whole.Kind = string(fault.Failed)
			}
		}
	}
	return toJSON(whole)
}

// Forget lets go of an error or a failed ticket.
func Forget(id int64) int64 {
	tickets.remove(id)
	failures.Lock()
	defer failures.Unlock()
	delete(failures.byID, id)
	return 0
}
