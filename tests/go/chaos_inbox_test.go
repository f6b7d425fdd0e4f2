package rdma_test

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"monarch_rdma/pkg/rdma"
)

// Mailing is a run for each timeout, which writes its number, from one, to the target and then notifies of it.
type Mailing struct {
	Inbox, Target rdma.Buffer
	Sender        string
	Timeouts      []time.Duration
	Cancels       bool // as a Step's
}

func (c *Child) SendMessages(m Mailing, outcomes *[]Outcome) error {
	for i, timeout := range m.Timeouts {
		action := notifying(c.manager, m.Inbox, m.Sender+strconv.Itoa(i+1))
		must(0, action.Write(m.Target, binary.NativeEndian.AppendUint64(nil, uint64(i+1))))
		*outcomes = append(*outcomes, outcomeOf(runUntil(action, timeout, m.Cancels)))
		action.Release()
	}
	return nil
}

// sendMessages has holders notify one inbox, and give some up too soon. Each one's messages have
// to arrive in order and once at most, and all that succeeded have to be there.
func (c *chaos) sendMessages(random *rand.Rand) bool {
	b := c.create(c.anyOwner(random), 3*8, random)
	var inbox rdma.Buffer
	if b == nil || !c.ask(b.owner, "NewInbox", true, &inbox) {
		return false
	}
	defer c.drop(c.anyHolder(random), b, patience)
	defer c.ask(b.owner, "Do", Step{Kind: "drop", Buffer: inbox, Timeout: patience}, new(Outcome))

	var mailings [3]Mailing
	var outcomes [len(mailings)][]Outcome
	var all sync.WaitGroup
	for i := range mailings {
		m, a := &mailings[i], c.anyHolder(random)
		*m = Mailing{inbox, must(b.Slice(8*i, 8*i+8)), "abc"[i : i+1], slices.Repeat([]time.Duration{patience}, 20), i == 0}
		for range 3 {
			m.Timeouts[random.IntN(len(m.Timeouts))] = time.Duration(1+random.IntN(500)) * time.Microsecond
		}
		all.Go(func() { c.ask(a, "SendMessages", *m, &outcomes[i]) })
	}
	all.Wait()
	var messages []string
	if !c.ask(b.owner, "Drain", inbox, &messages) {
		return false
	}
	for i, m := range mailings {
		var numbers []int
		for _, message := range messages {
			if number, ok := strings.CutPrefix(message, m.Sender); ok {
				numbers = append(numbers, must(strconv.Atoi(number)))
			}
		}
		if !slices.IsSorted(numbers) || len(slices.Compact(slices.Clone(numbers))) != len(numbers) {
			c.Errorf("messages came twice or out of order: %v", numbers)
		}
		for at, o := range outcomes[i] {
			if o.Kinds == nil && !slices.Contains(numbers, at+1) {
				c.Errorf("message %d was lost: %v", at+1, numbers)
			} else if o.Kinds != nil && (o.Kinds[0] != givenUp(m.Cancels) || m.Timeouts[at] == patience) {
				c.Errorf("a notify failed for no reason: %s", o.Message)
			}
		}
	}
	return true
}
