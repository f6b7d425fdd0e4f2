package wire

import (
	"fmt"
	"strings"
)

// The methods of inboxes and notices.
const (
	RoomMethod   Method = 20 // control: an inbox's Range, answered by nothing once it has room
	NotifyMethod Method = 21 // inbox service: a Notice, answered by nothing
	SignalMethod Method = 22 // only in a frame: a Notice whose data is the value to add
)

// Limits on a Notice.
const (
	MaxMessage    = 64 << 10
	MaxNoticeBody = len(HolderID{}) + RangeSize + 1 + MaxMessage
)

// inboxExtension marks an inbox's handle. It is required, so that a release without
// inboxes does not take one for a buffer.
const (
	inboxExtension = "\x01\x05" + inboxName + "\x00\x00"
	inboxName      = "inbox"
)

// AnnounceInbox marks a handle that has no extensions.
func (h *Handle) AnnounceInbox() { h.extensions = inboxExtension }

// IsInbox reports whether a handle is so marked.
func (h *Handle) IsInbox() bool { return strings.HasPrefix(h.extensions, inboxExtension) }

// noticesExtension marks a signal whose owner takes notices in frames, as an inbox's always does.
const noticesExtension = "\x00\x07notices\x00\x00"

// AnnounceNotices marks a handle that has no extensions.
func (h *Handle) AnnounceNotices() { h.extensions = noticesExtension }

// TakesNotices reports whether a handle is so marked.
func (h *Handle) TakesNotices() bool { return strings.HasPrefix(h.extensions, noticesExtension) }

// Serial names a notice, so that its owner can tell a repeat. A sender's numbers rise from
// one, and it has one notice under way at a time.
type Serial struct {
	Sender HolderID
	Number uint64
}

// Notice is a request that takes effect once, however often it is sent.
type Notice struct {
	Method Method
	Serial
	Target Range
	Waited bool // the owner has just told its sender of room
	Data   []byte
}

// Message encodes the notice.
func (n *Notice) Message() Message {
	body := append(make([]byte, 0, MaxNoticeBody-MaxMessage+len(n.Data)), n.Sender[:]...)
	return Message{uint8(n.Method), n.Number, append(append(n.Target.Append(body), flag(n.Waited)), n.Data...)}
}

// ParseNotice decodes a notice, whose Data is part of the message's body.
func ParseNotice(m Message) (Notice, error) {
	r := reader{rest: m.Body}
	n := Notice{Method(m.Code), Serial{HolderID(r.bytes(16)), m.ID}, ParseRange(r.bytes(RangeSize)), r.u8() != 0, nil}
	if n.Data = r.rest; r.short || n.Number == 0 || len(n.Data) > MaxMessage {
		return Notice{}, fmt.Errorf("%w: a notice of %d bytes with number %d", ErrProtocol, len(m.Body), m.ID)
	}
	return n, nil
}
