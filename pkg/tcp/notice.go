package tcp

import (
	"slices"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/wire"
)

// Notices is what an owner does with the signals and messages that come with writes.
type Notices interface {
	// Has reports whether a notice has been applied.
	Has(wire.Serial) bool
	Apply(*wire.Notice) wire.Status
}

// answerWithNotice receives a write that has a notice, and applies that if all of the write has landed.
func (s *session) answerWithNotice() (size uint64, err error) {
	message, err := wire.ReadLongMessage(s.stream, wire.MaxNoticeBody)
	if err != nil {
		return 0, err
	}
	defer wire.FreeBody(message.Body)
	notice, err := wire.ParseNotice(message)
	if err != nil {
		return 0, err
	}
	if s.notices.Has(notice.Serial) {
		return 0, s.answerRepeat()
	}
	size = s.acquire(wire.Write)
	if err := s.receivePayload(); err != nil {
		return 0, err
	}
	status := wire.Status(slices.Max(s.after))
	if status == wire.OK {
		if s.stream.HungUp() { // the holder has given up, as on an owner that was frozen
			return 0, link.ErrHungUp
		}
		status = s.notices.Apply(&notice)
	}
	s.after = append(s.after, byte(status))
	return size, s.acknowledge()
}

// answerRepeat discards the payload, since whoever got the notice may be using that memory again.
func (s *session) answerRepeat() error {
	for i := range s.ranges {
		if err := s.stream.Discard(int(s.ranges[i].Size)); err != nil {
			return err
		}
	}
	s.after = resize(s.after, len(s.ranges)+1)
	clear(s.after)
	return s.acknowledge()
}
