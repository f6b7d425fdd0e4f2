package rdma_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"monarch_rdma/pkg/rdma"
)

// Hub is one owner's counter, signal and versioned memory.
type Hub struct{ Counter, Signal, Versions, Weights rdma.Buffer }

func (c *Child) NewHub(shared bool, h *Hub) error {
	g := place(make([]byte, 8+300_000), shared, false)
	var errs [4]error
	h.Counter, errs[0] = c.expose(g.inner()[:8])
	h.Weights, errs[1] = c.expose(g.inner()[8:])
	h.Signal, errs[2] = c.manager.NewSignal()
	h.Versions, errs[3] = c.manager.NewVersions()
	return errors.Join(errs[:]...)
}

// HubStep is one operation on a Hub.
type HubStep struct {
	Hub
	Kind    string
	Fill    byte
	Timeout time.Duration
	Cancels bool // as a Step's
}

func (c *Child) Coordinate(s HubStep, o *Outcome) (err error) {
	ctx, cancel := giveUpAfter(s.Timeout, s.Cancels)
	defer cancel()
	action, local, value := c.manager.NewAction(), bytes.Repeat([]byte{s.Fill}, s.Weights.Size()), int64(0)
	defer action.Release()
	switch s.Kind {
	case "add":
		if err = errors.Join(action.FetchAdd(s.Counter, local, 1), action.Signal(s.Signal, 1)); err == nil {
			err = action.Run(ctx)
		}
		value = word(local)
	case "wait":
		value, err = c.manager.Wait(ctx, s.Signal, 0)
	case "pull":
		if err = action.Read(local, s.Weights); err == nil {
			value, err = action.ReadVersion(ctx, s.Versions)
		}
	case "push":
		if err = action.Write(s.Weights, local); err == nil {
			value, err = action.WriteVersion(ctx, s.Versions)
		}
	}
	*o = outcomeOf(err)
	o.Value, o.Data = value, slices.Compact(local)
	return nil
}

// modelledHub is a Hub and what has been seen of it.
type modelledHub struct {
	Hub
	owner *actor

	mu       sync.Mutex
	adds     int64 // begun
	olds     map[int64]bool
	versions map[int64]byte
}

func (c *chaos) coordinate(random *rand.Rand) {
	a, h := c.anyHolder(random), c.hub.Load()
	if h == nil || h.owner.killed.Load() {
		fresh := &modelledHub{owner: a, olds: map[int64]bool{}, versions: map[int64]byte{0: 0}}
		if c.ask(a, "NewHub", random.IntN(2) == 0, &fresh.Hub) {
			c.hub.CompareAndSwap(h, fresh)
		}
		return
	}
	s := HubStep{Hub: h.Hub, Kind: []string{"add", "add", "wait", "pull", "pull", "push"}[random.IntN(6)], Fill: byte(random.Uint32()), Timeout: patience}
	// After a failed push a pull waits for the next, so it cannot be patient.
	if s.Kind == "pull" {
		s.Timeout = 100 * time.Millisecond
	} else if random.IntN(20) == 0 {
		s.Timeout, s.Cancels = time.Duration(1+random.IntN(3000))*time.Microsecond, random.IntN(2) == 0
	}
	h.mu.Lock()
	signalled := int64(len(h.olds))
	if s.Kind == "add" {
		h.adds++
	}
	h.mu.Unlock()
	var o Outcome
	if !c.ask(a, "Coordinate", s, &o) {
		return
	}
	if o.Kinds != nil {
		unconfirmed := s.Kind == "push" && o.Kinds[0] == "unreachable"
		if !unconfirmed && !h.owner.killed.Load() && (o.Kinds[0] != givenUp(s.Cancels) || s.Timeout == patience) {
			c.Errorf("a %s failed for no reason: %s", s.Kind, o.Message)
		}
		c.count(s.Kind + " " + o.Kinds[0])
		return
	}
	c.count(s.Kind)
	if problem := h.contradiction(s.Kind, o, signalled); problem != "" {
		c.Errorf("%s gave %d: %s", s.Kind, o.Value, problem)
	}
}

func (h *modelledHub) contradiction(kind string, o Outcome, signalled int64) string {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch kind {
	case "add":
		if h.olds[o.Value] || o.Value >= h.adds {
			return "an atomic was lost or applied twice"
		}
		h.olds[o.Value] = true
	case "wait":
		if o.Value < signalled || o.Value > h.adds {
			return "a signal was lost or applied twice"
		}
	default:
		if known, ok := h.versions[o.Value]; len(o.Data) != 1 || ok && known != o.Data[0] {
			return "versions were mixed"
		}
		h.versions[o.Value] = o.Data[0]
	}
	return ""
}
