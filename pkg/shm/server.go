package shm

import (
	"crypto/subtle"
	"encoding/binary"
	"fmt"
	"io"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/region"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// Server is the owner's side for holders that may trace it.
type Server struct {
	*leases
	canary    *canary
	collapser collapser
}

// NewServer returns a server with an empty directory. hugePages says whether it may move buffers to those.
func NewServer(hugePages func() bool) (*Server, error) {
	l, err := newLeases()
	if err != nil {
		return nil, err
	}
	c, err := mapCanary()
	if err != nil {
		l.directory.close()
		return nil, err
	}
	return &Server{l, c, collapser{allowed: hugePages, long: map[wire.BufferID]longBuffer{}}}, nil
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
	s.collapser.add(r, e)
	e.id.Store(uint64(r.ID))
	return nil
}

// Revoke implements [region.Exporter].
func (s *Server) Revoke(batch []*region.Revocation) {
	s.collapser.remove(batch)
	s.revoke(batch, wire.Memory)
}

// Service admits holders.
func (s *Server) Service() link.Service {
	return link.Service{Eviction: link.Optional, Serve: func(stream *link.Stream) {
		if stream.Unix && s.challenge(stream) {
			s.admit(stream, func() {
				s.collapser.listen(stream)
				stream.AwaitHangup()
			})
		}
	}}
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
