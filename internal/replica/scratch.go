package replica

import (
	"runtime"
	"sync"

	"monarch_rdma/internal/session"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// scratch is memory for blocks that are on their way, of [wire.MaxBlockBytes].
type scratch struct{ session.Memory }

var scratches = sync.Pool{New: func() any {
	bytes := make([]byte, wire.MaxBlockBytes)
	s := &scratch{session.Memory{Bytes: bytes, Backing: transport.NewBacking(bytes)}}
	runtime.AddCleanup(s, (*transport.Backing).Release, s.Backing)
	return s
}}

func takeScratch() *scratch { return scratches.Get().(*scratch) }

func (s *scratch) give() { scratches.Put(s) }

// halves returns room for two blocks of that size.
func (s *scratch) halves(size int64) (first, second []byte) {
	return s.Bytes[:size], s.Bytes[size : 2*size]
}
