package tcp

import (
	"slices"
	"time"

	"monarch_rdma/internal/link"
	"monarch_rdma/internal/panics"
	"monarch_rdma/internal/transport"
	"monarch_rdma/internal/wire"
)

// lane is one stream and the frames on it, which are answered in order.
//
// Sending and receiving are roles, each held by one goroutine at a time and
// only while there is work. Every method is called with conn.mu held.
type lane struct {
	conn   *conn
	pool   *pool
	stream *link.Stream

	frames   []*frame
	sent     int // how many of them have been written whole
	load     uint64
	sequence uint64

	sending, receiving bool
	dead               bool

	backstop *transport.Backstop
}

func (c *conn) addLane(p *pool, stream *link.Stream) {
	l := &lane{conn: c, pool: p, stream: stream}
	l.backstop = transport.NewBackstop(func() {
		c.mu.Lock()
		defer c.unlock()
		l.startReceiving()
	})
	p.lanes = append(p.lanes, l)
	panics.Go(func() {
		stream.AwaitHangup()
		c.mu.Lock()
		defer c.unlock()
		if len(l.frames) == 0 { // otherwise there may be replies left to read
			l.kill()
		}
	})
}

func (l *lane) busy() bool { return len(l.frames) > 0 }

// push sends a frame: at once if that needs no waiting, else by a goroutine.
func (l *lane) push(f *frame) {
	f.encode(l.stream.Epoch, l.sequence)
	l.sequence++
	l.frames = append(l.frames, f)
	l.load += f.size
	if l.sending {
		return
	}
	if f.job.Kind == wire.Read || f.size <= smallSize || f.lone && l.stream.Plain() {
		l.stream.TrySend(&f.vector)
	}
	if !f.vector.Done() {
		l.sending = true
		l.spawn(l.send)
		return
	}
	if l.sent++; l.sent > 1 || !f.lone {
		l.startReceiving()
	} else {
		l.backstop.Arm()
	}
}

// spawn runs a role in a goroutine.
func (l *lane) spawn(role func()) {
	panics.Go(func() {
		l.conn.mu.Lock()
		defer l.conn.unlock()
		role()
	})
}

// unlocked runs f without conn.mu. A panic there costs only the lane.
func (l *lane) unlocked(f func() error) (err error) {
	defer l.conn.mu.Lock()
	defer panics.Catch(&err)
	l.conn.unlock()
	return f()
}

func (l *lane) send() {
	for !l.dead && l.sent < len(l.frames) {
		f := l.frames[l.sent]
		if l.unlocked(func() error { return f.send(l.stream) }) != nil {
			l.kill()
			break
		}
		l.sent++
		l.startReceiving()
	}
	l.sending = false
	l.leave()
}

func (l *lane) startReceiving() {
	if !l.receiving && !l.dead && l.sent > 0 {
		l.receiving = true
		l.spawn(func() {
			for !l.dead && l.sent > 0 {
				l.receive()
			}
			l.receiving = false
			l.leave()
		})
	}
}

// receive reads the oldest frame's reply.
func (l *lane) receive() {
	f := l.frames[0]
	if l.unlocked(func() error { return f.receive(l.stream) }) != nil {
		l.kill()
		return
	}
	l.frames = slices.Delete(l.frames, 0, 1)
	l.sent--
	l.load -= f.size
	l.pool.losses = 0
	l.conn.finished = append(l.conn.finished, f)
	l.conn.pump(l.pool)
}

// help lets a waiter read its own reply, if that comes soon.
func (l *lane) help(job *transport.Job, limit time.Duration) {
	if l.receiving || l.sent == 0 {
		return
	}
	if f := l.frames[0]; f.job == job && limit > 0 {
		l.receiving = true
		var arrived bool
		_ = l.unlocked(func() error {
			arrived = f.await(l.stream, min(limit, transport.MaxHelp))
			return nil
		})
		if arrived {
			l.receive()
		}
		l.receiving = false
		l.leave()
	}
	l.startReceiving()
}

// kill takes the lane out of its pool and interrupts its roles.
func (l *lane) kill() {
	if !l.dead {
		l.dead = true
		l.pool.lanes = slices.DeleteFunc(l.pool.lanes, func(other *lane) bool { return other == l })
		l.pool.dialFailed = false
		if len(l.frames) > 0 {
			l.pool.losses++
		}
		l.stream.Shutdown()
	}
	l.reap()
}

// leave is called when a sender or receiver has finished. It cleans up if the lane has died.
func (l *lane) leave() {
	if l.dead {
		l.reap()
		l.conn.pump(l.pool)
	}
}

// reap takes back a dead lane's frames, once nobody is using their memory.
func (l *lane) reap() {
	if l.sending || l.receiving {
		return
	}
	l.stream.Abort()
	if slices.ContainsFunc(l.frames, func(f *frame) bool { return f.job.Kind == wire.Write }) {
		l.conn.peer.EndEpoch(l.stream.Epoch)
	}
	l.pool.lost = append(l.pool.lost, l.frames...)
	l.frames, l.sent = nil, 0
	l.conn.dropUnwanted(l.pool)
}
