package region

import (
	"time"

	"monarch_rdma/internal/wire"
)

// Visit is a holder's stay inside the owner's buffers, or at one of its models.
type Visit struct {
	Holder    wire.HolderID
	Peer      string
	Operation string
	Route     wire.Routes   // zero at a model, whose bytes go by any
	Bytes     int64         // zero if that is not known
	Age       time.Duration // likewise
}

// A Witness is an Exporter that can tell who is inside.
type Witness interface {
	// Visits waits for no holder.
	Visits() []Visit
}

// Visits lists what every witness sees.
func (t *Table) Visits() (all []Visit) {
	for _, e := range t.exporters {
		if witness, ok := e.(Witness); ok {
			all = append(all, witness.Visits()...)
		}
	}
	return all
}
