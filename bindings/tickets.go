package bindings

import (
	"sync"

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
var tickets = ticketTable{byID: map[int64]*ticket{}}

type ticketTable struct {
	mu   sync.Mutex
	byID map[int64]*ticket
}

type ticket struct {
	transfer *rdma.Transfer
	waiters  int // threads in WaitTicket, which need no event; guarded by the table's mu
}

func stateOf(t *rdma.Transfer) int64 {
	switch {
	case !t.Ended():
		return pending
	case t.Err() != nil:
		return failed
	}
	return succeeded
}

func (table *ticketTable) issue(id int64, t *rdma.Transfer, err error) (int64, error) {
	if err != nil {
		return 0, err
	}
	state := stateOf(t)
	if state == succeeded {
		return state, nil
	}
	entry := &ticket{transfer: t}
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
func WaitTicket(id int64, seconds float64) (state int64) {
	defer rescue(&state)
	tickets.mu.Lock()
	entry := tickets.byID[id]
	if entry == nil {
		tickets.mu.Unlock()
		return succeeded
	}
	entry.waiters++
	tickets.mu.Unlock()

	entry.transfer.Poll(duration(seconds))

	tickets.mu.Lock()
	defer tickets.mu.Unlock()
	entry.waiters--
	if state = stateOf(entry.transfer); state == succeeded {
		delete(tickets.byID, id)
	}
	return state
}

// PollTicket returns a ticket's state, and says that no thread is going to wait for it.
func PollTicket(id int64) int64 { return WaitTicket(id, 0) }
