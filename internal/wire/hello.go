package wire

import (
	"fmt"
	"io"
)

// Version is the version of the protocol: the handshake, and all that follows
// it on a stream of any service.
const Version = 1

const (
	helloMagic   = "MRD?"
	welcomeMagic = "MRD!"
)

// Service is what a stream is for.
type Service uint8

// The services.
const (
	ControlService Service = 1 + iota
	MemoryService
	TCPService
	VerbsService
	CounterService
	StageService
	GateService
	MappedService
	RelayService
	IPCService
	ModelService
	BlockService
	InboxService
)

// HolderID is the secret name under which one holder calls one owner. It ties
// that holder's streams together, so that a new epoch can end the old ones.
type HolderID [16]byte

// Hello opens every stream.
type Hello struct {
	Oldest, Newest uint8 // the protocol versions that the holder speaks
	Service        Service
	Target         Alias
	Holder         HolderID
	Epoch          uint64
}

// Append encodes the hello.
func (h *Hello) Append(b []byte) []byte {
	b = append(append(b, helloMagic...), h.Oldest, h.Newest, byte(h.Service), 0)
	return le.AppendUint64(append(append(b, h.Target[:]...), h.Holder[:]...), h.Epoch)
}

// ReadHello reads a hello, and gives up on a stranger after four bytes.
func ReadHello(from io.Reader) (Hello, error) {
	var b [44]byte
	if err := readAfterMagic(from, helloMagic, b[:]); err != nil {
		return Hello{}, err
	}
	return Hello{b[0], b[1], Service(b[2]), Alias(b[4:20]), HolderID(b[20:36]), le.Uint64(b[36:])}, nil
}

// Verdict is an owner's answer to a hello.
type Verdict uint8

// The verdicts.
const (
	Accepted     Verdict = iota
	OtherProcess         // the hello was meant for someone else
	OtherVersion         // no protocol version in common
	NoService            // the owner does not offer the service here
	NeedsTLS             // the owner takes no plaintext
)

// Welcome answers a hello.
type Welcome struct {
	Version  uint8 // the version chosen, or else the owner's newest
	Verdict  Verdict
	Instance Instance // zero for OtherProcess
}

// Append encodes the welcome.
func (w *Welcome) Append(b []byte) []byte {
	return append(append(append(b, welcomeMagic...), w.Version, byte(w.Verdict), 0, 0), w.Instance[:]...)
}

// ReadWelcome reads a welcome, and gives up on a stranger after four bytes.
func ReadWelcome(from io.Reader) (Welcome, error) {
	var b [20]byte
	if err := readAfterMagic(from, welcomeMagic, b[:]); err != nil {
		return Welcome{}, err
	}
	return Welcome{b[0], Verdict(b[1]), Instance(b[4:])}, nil
}

func readAfterMagic(from io.Reader, magic string, body []byte) error {
	head := body[:len(magic)]
	if _, err := io.ReadFull(from, head); err != nil {
		return err
	}
	if string(head) != magic {
		return fmt.Errorf("%w: not a monarch_rdma handshake", ErrProtocol)
	}
	_, err := io.ReadFull(from, body)
	return err
}
