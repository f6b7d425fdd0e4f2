package link

import (
	"context"
	"time"

	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/sock"
	"monarch_rdma/internal/wire"
)

// AnswerInTurn serves requests one at a time, on this goroutine, which is much
// quicker than [Answer] for those that never wait.
func AnswerInTurn(s *Stream, answer func(wire.Message) (wire.Status, []byte)) {
	AnswerLongInTurn(s, wire.MaxBody, answer)
}

// AnswerLongInTurn is AnswerInTurn for a service whose requests have a limit of their own.
func AnswerLongInTurn(s *Stream, maxBody int, answer func(wire.Message) (wire.Status, []byte)) {
	for {
		request, err := wire.ReadLongMessage(s, maxBody)
		if err != nil {
			return
		}
		status, body := answer(request)
		if _, err := s.Write((&wire.Message{Code: uint8(status), ID: request.ID, Body: body}).Append(nil)); err != nil {
			return
		}
		s.Expect(200 * time.Microsecond)
	}
}

// Exchange sends a request to [AnswerInTurn] and reads its reply, on this
// goroutine. After an error, which is ErrHungUp or ctx's, the stream is closed.
func (s *Stream) Exchange(ctx context.Context, request wire.Message) (wire.Message, error) {
	var rest sock.Vector
	rest.Add(request.Append(nil))
	return s.FinishExchange(ctx, request.ID, &rest)
}

// FinishExchange is Exchange for a request that has been sent but for the rest.
func (s *Stream) FinishExchange(ctx context.Context, id uint64, rest *sock.Vector) (reply wire.Message, err error) {
	stop := context.AfterFunc(ctx, s.Shutdown)
	if err = s.Send(rest); err == nil {
		s.Expect(2 * time.Millisecond)
		reply, err = wire.ReadMessage(s)
	}
	stop()
	if err == nil && reply.ID == id {
		return reply, nil
	}
	s.Abort()
	if ctx.Err() != nil {
		return reply, context.Cause(ctx)
	}
	return reply, ErrHungUp
}

// CloseOnHangup frees a stream that nobody is reading when its owner goes.
func (s *Stream) CloseOnHangup() {
	panics.Go(func() {
		s.AwaitHangup()
		s.Close()
	})
}

// Backoff spaces out the tries of something that is cut again and again.
type Backoff struct{ pause time.Duration }

// Wait returns at once the first time, and after that sleeps ever longer.
func (b *Backoff) Wait(ctx context.Context) error {
	pause := b.pause
	if b.pause = min(2*pause+time.Millisecond, 250*time.Millisecond); pause == 0 {
		return context.Cause(ctx)
	}
	return Pause(ctx, pause)
}
