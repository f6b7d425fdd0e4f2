package transport

import (
	"time"

	"monarch_rdma/internal/wire"
)

// Rider is a signal or a message that a transport may send with a job's writes, if they are all one
// frame. The owner applies it once they have landed. Its fields are the transport's until the job ends.
type Rider struct {
	wire.Notice
	// Unanswered is when it was first sent, for as long as nobody knows whether it has been applied.
	Unanswered time.Time
	Applied    bool
}

// InDoubt reports whether there is a rider that may or may not have been applied.
func (r *Rider) InDoubt() bool { return r != nil && !r.Unanswered.IsZero() }
