package session

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"monarch_rdma/internal/fault"
)

func TestReaderOutOfTimeDoesNotReportWhatAnUpdateMayHaveCaused(t *testing.T) {
	late := fault.Errorf(fault.Timeout, "timed out")
	detailed := fmt.Errorf("read over tcp: %w", late)
	for failure, want := range map[error]error{
		fault.Dropped:                    late,
		fault.Invalid:                    late,
		errors.Join(late, fault.Dropped): late,
		detailed:                         detailed,
		fault.Unreachable:                fault.Unreachable,
	} {
		ctx, expire := context.WithCancelCause(t.Context())
		_, err := Read(ctx, nil, time.Time{}, func(*Visits) error {
			expire(late)
			return failure
		})
		assert.Equal(t, want, err, "after %v", failure)
	}
}
