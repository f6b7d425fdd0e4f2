package wire

import (
	"fmt"
	"io"
)

// Method is what a control request asks for.
type Method uint8

// DropMethod revokes a buffer. Its body is one Range, whose offset and size
// are ignored.
const DropMethod Method = 1

// MessageHeadSize is what a Message has before its body.
const MessageHeadSize = 16

// MaxBody is the longest body of a Message.
const MaxBody = 64 << 10

// Message is a request or a reply outside the TCP service.
type Message struct {
	Code uint8  // a Method in a request, a Status in a reply
	ID   uint64 // chosen by the request, repeated by its reply
	Body []byte
}

// Append encodes the message.
func (m *Message) Append(b []byte) []byte {
	b = le.AppendUint32(append(b, m.Code, 0, 0, 0), uint32(len(m.Body)))
	return append(le.AppendUint64(b, m.ID), m.Body...)
}

// ReadMessage reads one message.
func ReadMessage(from io.Reader) (Message, error) { return ReadLongMessage(from, MaxBody) }

// ReadLongMessage reads one of a service whose bodies have a limit of their own.
func ReadLongMessage(from io.Reader, limit int) (Message, error) {
	var head [MessageHeadSize]byte
	if _, err := io.ReadFull(from, head[:]); err != nil {
		return Message{}, err
	}
	size := le.Uint32(head[4:])
	if int64(size) > int64(limit) {
		return Message{}, fmt.Errorf("%w: a message of %d bytes", ErrProtocol, size)
	}
	m := Message{head[0], le.Uint64(head[8:]), make([]byte, size)}
	_, err := io.ReadFull(from, m.Body)
	return m, err
}
