package wire

// HandleKind is what a handle stands for.
type HandleKind string

// The kinds that users hold.
const (
	BufferHandle HandleKind = "buffer"
	TensorHandle HandleKind = "tensor"
	ModelHandle  HandleKind = "model"
)

// KindOf returns the kind that some bytes claim to be, or nothing. It checks only their magic.
func KindOf(b []byte) HandleKind { return HandleKind(kinds[string(b[:min(len(b), len(handleMagic))])]) }
