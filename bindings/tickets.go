package bindings

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"monarch_rdma/pkg/rdma"
)

// The states of a ticket.
const (
	succeeded = iota
	pending
	failed
)

// tickets holds the transfers whose end Python has not seen. Several of its
// threads may ask after one, so asking takes nothing away that another needs:
// a ticket that is not here has succeeded, or its failure has been published.
var tickets = ticketTable{byID: map[int64]*ticket{}, cells: map[int64][]int64{}}

type ticketTable struct {
	mu   sync.Mutex
	byID map[int64]*ticket
	// cells are the results wanted of tickets about to be issued. The GIL guards it.
	cells map[int64][]int64
}

type ticket struct {
	transfer *rdma.Transfer
	cell     []int64
	waiters  int // threads in attend, which need no event; guarded by the table's mu
}

// Observe has the results of a ticket about to be issued written to two numbers,
// by the time that its end is seen: its value, and a bit for each route it used.
// An address of zero takes that back.
func Observe(id, address int64) int64 {
	if delete(tickets.cells, id); address != 0 {
		tickets.cells[id] = array[int64](address, 2)
	}
	return 0
}

func stateOf(t *rdma.Transfer, cell []int64) int64 {
	if !t.Ended() {
		return pending
	}
	if cell != nil {
		cell[0] = t.Value()
		for _, name := range t.Transports() {
			cell[1] |= 1 << slices.Index([]string{"memory", "ibverbs", "tcp"}, name)
		}
	}
	if t.Err() != nil {
		return failed
	}
	return succeeded
}

func (table *ticketTable) issue(id int64, t *rdma.Transfer, err error) (int64, error) {
	if err != nil {
		return 0, err
	}
	cell := table.cells[id]
	state := stateOf(t, cell)
	if state == succeeded {
		return state, nil
	}
	entry := &ticket{transfer: t, cell: cell}
	table.mu.Lock()
	table.byID[id] = entry
	table.mu.Unlock()
	if state == pending {
		t.AfterEnd(func() {
			table.mu.Lock()
			defer table.mu.Unlock()
			if entry.waiters == 0 && table.byID[id] != nil {
				events.ended(id)
			}
		})
	}
	return state, nil
}

func (table *ticketTable) failure(id int64) error {
	table.mu.Lock()
	defer table.mu.Unlock()
	if entry := table.byID[id]; entry != nil {
		return entry.transfer.Err()
	}
	return nil
}

func (table *ticketTable) remove(id int64) {
	table.mu.Lock()
	defer table.mu.Unlock()
	delete(table.byID, id)
}

// WaitTicket waits up to some seconds for a ticket's end, and returns its state.
func WaitTicket(id int64, seconds float64) int64 {
	defer func() { lastWake.Store(int64(time.Since(loaded))) }()
	return attend(id, func(t *rdma.Transfer) bool { return t.Poll(duration(seconds)) })
}

// PollTicket returns a ticket's state, and says that no thread is going to wait for it.
func PollTicket(id int64) int64 {
	return attend(id, func(t *rdma.Transfer) bool { return t.Poll(0) })
}

// GlanceTicket returns a ticket's state after [rdma.Transfer.Glance].
func GlanceTicket(id int64) int64 { return attend(id, (*rdma.Transfer).Glance) }

var (
	loaded   = time.Now()
	lastWake atomic.Int64
)

// SinceWake returns the seconds since WaitTicket last returned. Right after it,
// that is how long the GIL took to get back.
func SinceWake() float64 { return (time.Since(loaded) - time.Duration(lastWake.Load())).Seconds() }

func attend(id int64, wait func(*rdma.Transfer) bool) (state int64) {
	defer rescue(&state)
	tickets.mu.Lock()
	entry := tickets.byID[id]
	if entry == nil {
		tickets.mu.Unlock()
		return succeeded
	}
	entry.waiters++
	tickets.mu.Unlock()

	wait(entry.transfer)

	tickets.mu.Lock()
	defer tickets.mu.Unlock()
	entry.waiters--
	if state = stateOf(entry.transfer, entry.cell); state == succeeded {
		delete(tickets.byID, id)
	}
	if state != pending {
		entry.cell = nil // Python may free it from now on
	}
	return state
}
