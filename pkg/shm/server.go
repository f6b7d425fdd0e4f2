package shm

import (
	"crypto/subtle"
	"encoding/binary"
	"fmt"
	"io"
	"sync"
	"time"

	"monarch_rdma/internal/fd"
	"monarch_rdma/internal/link"
	"monarch_rdma/internal/memfd"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// Server is the owner's side: it keeps the directory and watches the boards.
type Server struct {
	canary    *canary
	directory *directory

	mu     sync.RWMutex
	boards map[*board]struct{}
}

// NewServer returns a server with an empty directory.
func NewServer() (*Server, error) {
	file, err := memfd.Create("directory", directorySize)
	if err != nil {
		return nil, err
	}
	s := &Server{directory: &directory{file: file, writable: true}, boards: map[*board]struct{}{}}
	if s.canary, err = mapCanary(); err != nil {
		s.directory.close()
		return nil, err
	}
	return s, nil
}

// Close frees the server, once its regions are released and its streams ended.
func (s *Server) Close() {
	s.directory.close()
	s.canary.close()
}

// Publish implements [region.Exporter].
func (s *Server) Publish(r *region.Region) error {
	if r.Offers&wire.Memory == 0 {
		return nil
	}
	e, err := s.directory.entry(r.ID.Slot())
	if err != nil {
		return fmt.Errorf("growing the table of buffers: %w", err)
	}
	e.address, e.size, e.key, e.access = uint64(transport.AddressOf(r.Data)), uint64(len(r.Data)), r.Key, uint64(r.Access)
	e.id.Store(uint64(r.ID))
	return nil
}

// Revoke implements [region.Exporter]. A copy cannot be interrupted, so it
// waits for each holder to finish it or die.
func (s *Server) Revoke(r *region.Region, _ time.Duration) bool {
	if r.Offers&wire.Memory == 0 {
		return true
	}
	if e, err := s.directory.entry(r.ID.Slot()); err == nil {
		e.id.Store(0)
	}
	s.mu.RLock()
	defer s.mu.RUnlock()
	for b := range s.boards {
		if b.lists(r.ID.Slot()) {
			return false
		}
	}
	return true
}

// Service admits holders. A holder's leases count for as long as its stream
// lasts, and the kernel closes that only after its last thread has left its
// last system call.
func (s *Server) Service() link.Service { return link.Service{Serve: s.serve} }

func (s *Server) serve(stream *link.Stream) {
	if !stream.Unix || !s.challenge(stream) {
		return
	}
	file, err := memfd.Create("board", int64(boardSize))
	if err != nil {
		return
	}
	b, err := mapBoard(file, false)
	if err == nil {
		defer s.watch(b)()
		err = stream.SendFD(file)
	}
	fd.Close(file)
	if err == nil && stream.SendFD(s.directory.file) == nil {
		stream.AwaitHangup()
	}
}

// challenge reports whether the holder can read this process's memory.
func (s *Server) challenge(stream *link.Stream) bool {
	if _, err := stream.Write(binary.LittleEndian.AppendUint64(nil, uint64(transport.AddressOf(s.canary.secret[:])))); err != nil {
		return false
	}
	var answer [len(canary{}.secret)]byte
	_, err := io.ReadFull(stream, answer[:])
	return err == nil && subtle.ConstantTimeCompare(answer[:], s.canary.secret[:]) == 1
}

func (s *Server) watch(b *board) (stop func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.boards[b] = struct{}{}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.boards, b)
		b.close()
	}
}
