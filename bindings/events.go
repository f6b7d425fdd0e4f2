package bindings

import (
	"context"
	"log/slog"
	"sync"
)

// events is the one way that Go tells Python anything.
var events = eventQueue{ready: make(chan struct{}, 1)}

type eventQueue struct {
	ready chan struct{}

	mu    sync.Mutex
	batch eventBatch
	// The release of heldBack is kept out of the batch, and noted in withheld.
	heldBack uint64
	withheld bool
}

type eventBatch struct {
	Ended    []int64     `json:"ended,omitempty"`
	Released []string    `json:"released,omitempty"`
	Logs     [][2]any    `json:"logs,omitempty"`
	Staged   [][2]string `json:"staged,omitempty"` // a kind of operation, and why
}

func (q *eventQueue) post(add func(*eventBatch)) {
	q.mu.Lock()
	defer q.mu.Unlock()
	add(&q.batch)
	select {
	case q.ready <- struct{}{}:
	default:
	}
}

func (q *eventQueue) ended(ticket int64) {
	q.post(func(b *eventBatch) { b.Ended = append(b.Ended, ticket) })
}

func (q *eventQueue) released(id uint64) {
	q.mu.Lock()
	withhold := id == q.heldBack
	q.withheld = q.withheld || withhold
	q.mu.Unlock()
	if !withhold {
		q.post(func(b *eventBatch) { b.Released = append(b.Released, decimal(int64(id))) })
	}
}

// holdBack spares the event thread a release that the caller may report
// itself. The GIL keeps it to one buffer at a time.
func (q *eventQueue) holdBack(id uint64) (resume func(reported bool)) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.heldBack, q.withheld = id, false
	return func(reported bool) {
		q.mu.Lock()
		owed := q.withheld && !reported
		q.heldBack = 0
		q.mu.Unlock()
		if owed {
			q.released(id)
		}
	}
}

// WaitEvents waits until something has happened, and returns it in JSON.
func WaitEvents() string {
	<-events.ready
	return PollEvents()
}

// PollEvents is WaitEvents without the wait.
func PollEvents() string {
	events.mu.Lock()
	batch := events.batch
	events.batch = eventBatch{}
	events.mu.Unlock()
	return toJSON(batch)
}

// logForwarder passes messages to Python's logging, at its levels.
type logForwarder struct{}

func (logForwarder) Enabled(context.Context, slog.Level) bool { return true }
func (f logForwarder) WithAttrs([]slog.Attr) slog.Handler     { return f }
func (f logForwarder) WithGroup(string) slog.Handler          { return f }

func (logForwarder) Handle(_ context.Context, record slog.Record) error {
	events.post(func(b *eventBatch) { b.Logs = append(b.Logs, [2]any{20 + int(record.Level)*10/4, record.Message}) })
	record.Attrs(func(attr slog.Attr) bool {
		if attr.Key == "staged" {
			events.post(func(b *eventBatch) { b.Staged = append(b.Staged, [2]string{attr.Value.String(), record.Message}) })
		}
		return true
	})
	return nil
}
