// Package panics keeps a bug in this library from aborting its host process.
package panics

import (
	"log/slog"
	"runtime/debug"

	"monarch_rdma/internal/fault"
)

// Go runs f in a goroutine whose panic is logged instead of being fatal.
func Go(f func()) {
	go func() {
		var err error
		defer Catch(&err)
		f()
	}()
}

// Catch logs a panic and turns it into *err. It has to be deferred.
func Catch(err *error) {
	if value := recover(); value != nil {
		*err = Report(value)
	}
}

// Report logs a recovered panic and describes it as an error.
func Report(value any) error {
	err := fault.Errorf(fault.Failed, "internal error in monarch_rdma: %v", value)
	slog.Error(err.Error() + "\n" + string(debug.Stack()))
	return err
}
