package ipc

import "monarch_rdma/internal/panics"

// sequence runs functions one after another, in the background. Its user supplies the lock.
type sequence struct{ last chan struct{} }

// then returns a channel that is closed once f has returned.
func (s *sequence) then(f func()) <-chan struct{} {
	before, done := s.last, make(chan struct{})
	s.last = done
	panics.Go(func() {
		defer close(done)
		if before != nil {
			<-before
		}
		f()
	})
	return done
}
