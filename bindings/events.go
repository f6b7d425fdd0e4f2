package bindings

import (
	"context"
	"log/slog"
	"sync"

	"monarch_rdma/pkg/rdma"
)

// events is the one way that Go tells Python anything unasked.
var events = eventQueue{ready: make(chan struct{}, 1)}

type eventQueue struct {
	ready chan struct{}

	mu       sync.Mutex
	batch    eventBatch
	released []int64
	dropping int // calls of Drop under way, after which Python collects the releases itself
}

type eventBatch struct {
	Ended  []int64     `json:"ended,omitempty"`
	Logs   [][2]any    `json:"logs,omitempty"`
	Staged [][2]string `json:"staged,omitempty"` // a kind of operation, and why
}

func (q *eventQueue) post(add func(*eventBatch)) {
	q.mu.Lock()
	defer q.mu.Unlock()
	add(&q.batch)
	q.wake()
}

func (q *eventQueue) wake() {
	select {
	case q.ready <- struct{}{}:
	default:
	}
}

// reportRelease is an option of every buffer that Python exposes.
var reportRelease = rdma.OnRelease(func(id uint64) {
	owners.take(int64(id))
	events.mu.Lock()
	defer events.mu.Unlock()
	events.released = append(events.released, int64(id))
	if events.dropping == 0 {
		events.wake()
	}
})

func (q *eventQueue) addDropping(count int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.dropping += count
}

// TakeEvents returns the tickets that have ended with nobody waiting, and the lines for the log.
func TakeEvents() (string, error) {
	return document(func() (any, error) {
		events.mu.Lock()
		defer events.mu.Unlock()
		batch := events.batch
		events.batch = eventBatch{}
		return batch, nil
	})
}

// logForwarder passes messages to Python's logging, at its levels.
type logForwarder struct{}

func (logForwarder) Enabled(context.Context, slog.Level) bool { return true }
func (f logForwarder) WithAttrs([]slog.Attr) slog.Handler     { return f }
func (f logForwarder) WithGroup(string) slog.Handler          { return f }

func (logForwarder) Handle(_ context.Context, record slog.Record) error {
	events.post(func(b *eventBatch) {
		b.Logs = append(b.Logs, [2]any{20 + int(record.Level)*10/4, record.Message})
		record.Attrs(func(attr slog.Attr) bool {
			if attr.Key == "staged" {
				b.Staged = append(b.Staged, [2]string{attr.Value.String(), record.Message})
			}
			return true
		})
	})
	return nil
}
