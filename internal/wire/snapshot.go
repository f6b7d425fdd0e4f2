package wire

import "strings"

// snapshotExtension follows modelExtension in the handle of a gate that serves snapshots. It
// is required, since a holder that went by the table's own buffers would find them dropped.
const snapshotExtension = "\x01\x09snapshots\x00\x00"

// AnnounceSnapshots marks a gate's handle, which already announces the model service.
func (h *Handle) AnnounceSnapshots() {
	h.extensions = modelExtension + snapshotExtension + strings.TrimPrefix(h.extensions, modelExtension)
}

// HasSnapshots reports whether a gate's handle is so marked.
func (h *Handle) HasSnapshots() bool {
	return strings.HasPrefix(h.extensions, modelExtension+snapshotExtension)
}

// Snapshot is the copy of a rank's tensors that a reader has been let into.
type Snapshot struct {
	// Buffer replaces that of every shard in the rank's table. Their offsets stay the same.
	Buffer Handle
	// Older lists the other intact copies that have the same table, newest first.
	Older []OlderSnapshot
}

// OlderSnapshot is a copy that nothing keeps for the reader: it may be overwritten at any time.
type OlderSnapshot struct {
	Stamp  Stamp
	Buffer Range
}
