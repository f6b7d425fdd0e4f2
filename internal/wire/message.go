package wire

import (
	"fmt"
	"io"

	pool "github.com/libp2p/go-buffer-pool"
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
func (m *Message) Append(b []byte) []byte { return append(m.AppendHead(b), m.Body...) }

// AppendHead encodes what comes before its body.
func (m *Message) AppendHead(b []byte) []byte {
	b = le.AppendUint32(append(b, m.Code, 0, 0, 0), uint32(len(m.Body)))
	return le.AppendUint64(b, m.ID)
}

// pooledBody is the shortest body that is worth using again. With a small heap, collecting
// a stream of long ones costs more than moving them does.
const pooledBody = 4 << 10

// NewBody returns memory for one, with any contents.
func NewBody(size int) []byte {
	if size < pooledBody {
		return make([]byte, size)
	}
	return pool.Get(size)
}

// FreeBody may be given a body that nothing refers to any more.
func FreeBody(body []byte) {
	if cap(body) >= pooledBody {
		pool.Put(body)
	}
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
	m := Message{head[0], le.Uint64(head[8:]), NewBody(int(size))}
	_, err := io.ReadFull(from, m.Body)
	return m, err
}
