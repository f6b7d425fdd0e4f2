package rdma_test

import (
	"context"
	"errors"
	"time"

	"monarch_rdma/pkg/rdma"
)

// inboxCapacity is the bound that the docs state.
const inboxCapacity = 1024

func (c *Child) NewInbox(_ bool, inbox *rdma.Buffer) (err error) {
	*inbox, err = c.manager.NewInbox()
	return err
}

// Receipt asks for some messages, each of which is waited for.
type Receipt struct {
	Inbox rdma.Buffer
	Count int
}

func (c *Child) Receive(r Receipt, messages *[]string) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	for range r.Count {
		message, err := c.manager.Receive(ctx, r.Inbox)
		if err != nil {
			return err
		}
		*messages = append(*messages, string(message))
	}
	return nil
}

// Drain takes the messages that are there.
func (c *Child) Drain(inbox rdma.Buffer, messages *[]string) error {
	for {
		message, ok, err := c.manager.TryReceive(inbox)
		if !ok {
			return err
		}
		*messages = append(*messages, string(message))
	}
}

// AwaitMessage leaves a wait open.
func (c *Child) AwaitMessage(inbox rdma.Buffer, _ *bool) error {
	_, err := c.manager.StartWaitMessage(inbox, time.Hour)
	return err
}

// FillAndWait fills an empty inbox, and leaves one more message waiting for room.
func (c *Child) FillAndWait(inbox rdma.Buffer, _ *bool) error {
	filling := notifying(c.manager, inbox, make([]string, inboxCapacity)...)
	err := must(filling.Start(patience)).Wait(context.Background())
	_, err2 := notifying(c.manager, inbox, "waits").Start(time.Hour)
	return errors.Join(err, err2)
}

func notifying(m *rdma.Manager, inbox rdma.Buffer, messages ...string) *rdma.Action {
	action := m.NewAction()
	for _, message := range messages {
		must(0, action.Notify(inbox, []byte(message)))
	}
	return action
}

func (p *process) newInbox() (inbox rdma.Buffer) {
	p.call("NewInbox", true, &inbox)
	return inbox
}

func (p *process) receive(inbox rdma.Buffer, count int) (messages []string) {
	p.t.Helper()
	p.call("Receive", Receipt{inbox, count}, &messages)
	return messages
}

func (p *process) drain(inbox rdma.Buffer) (messages []string) {
	p.t.Helper()
	p.call("Drain", inbox, &messages)
	return messages
}
