package wire

// The methods by which an owner knows of its replicas, in the block service.
const (
	CheckInMethod Method = 53 + iota // a CheckIn, answered by nothing
	RosterMethod                     // a RosterQuery, answered by a Roster
)

// Limits of a roster, by which its longest page fits in MaxBlockReply.
const (
	MaxRosterText   = 300 // bytes in a name or a failure
	MaxContributors = 8
	MaxRosterPage   = 512 // replicas
)

// Phase is what a replica is doing.
type Phase uint8

// The phases.
const (
	Idle     Phase = iota
	Awaiting       // until the owners reach its Target
	Entering       // the owners' gates
	Filling        // with its Target
	Closed
)

// ReplicaState is what a replica says of itself, for people to look at. No transfer depends on it.
type ReplicaState struct {
	Member uint64
	Name   string // of its process
	Phase  Phase
	Shares bool
	// These are versions, or -1: in its state, in its spare memory, and that which it is waiting for or reading.
	Version, Fetched, Target int64
	Failure                  string // of its last pull or fetch

	// The rest is of its latest fill, in bytes.
	Routes                  Routes // to the owners
	Done, Total, FromOwners int64
	FromReplicas            []Contributor
}

// Contributor is another replica that some bytes have come from.
type Contributor struct {
	Name  string
	Bytes int64
}

// replicaState shortens what is too long.
func (e *encoder) replicaState(s *ReplicaState) {
	short := func(text string) { e.text(text[:min(len(text), MaxRosterText)]) }
	e.b = append(le.AppendUint64(e.b, s.Member), byte(s.Phase), byte(s.Routes))
	e.flags(s.Shares)
	short(s.Name)
	short(s.Failure)
	contributors := s.FromReplicas[:min(len(s.FromReplicas), MaxContributors)]
	e.numbers(s.Version, s.Fetched, s.Target, s.Done, s.Total, s.FromOwners, int64(len(contributors)))
	for _, c := range contributors {
		short(c.Name)
		e.numbers(c.Bytes)
	}
}

func (d *decoder) replicaState() (s ReplicaState) {
	s.Member, s.Phase, s.Routes = d.u64(), Phase(d.u8()), Routes(d.u8())
	d.flags(&s.Shares)
	s.Name, s.Failure = d.text(MaxRosterText), d.text(MaxRosterText)
	s.Version, s.Fetched, s.Target = d.number(), d.number(), d.number()
	s.Done, s.Total, s.FromOwners = d.amount(), d.amount(), d.amount()
	for left := d.count(MaxContributors); left > 0 && d.err == nil; left-- {
		s.FromReplicas = append(s.FromReplicas, Contributor{d.text(MaxRosterText), d.amount()})
	}
	d.require(s.Member != 0 && s.Phase <= Closed && min(s.Version, s.Fetched, s.Target) >= -1)
	return s
}

// CheckIn tells the owner of a model's first rank about a replica.
type CheckIn struct {
	Gate   Range
	Serial int64 // rises with each of that replica's
	ReplicaState
}

// Append encodes the request.
func (c *CheckIn) Append(b []byte) []byte {
	e := encoder{b: c.Gate.Append(b)}
	e.numbers(c.Serial)
	e.replicaState(&c.ReplicaState)
	return e.b
}

// ParseCheckIn decodes the request.
func ParseCheckIn(b []byte) (c CheckIn, err error) {
	err = decode(b, "check-in", func(d *decoder) { c = CheckIn{ParseRange(d.bytes(RangeSize)), d.amount(), d.replicaState()} })
	return c, err
}

// RosterQuery asks for the replicas whose Member is above After.
type RosterQuery struct {
	Gate  Range
	After uint64
}

// Append encodes the request.
func (q *RosterQuery) Append(b []byte) []byte { return le.AppendUint64(q.Gate.Append(b), q.After) }

// ParseRosterQuery decodes the request.
func ParseRosterQuery(b []byte) (q RosterQuery, err error) {
	err = decode(b, "request for a roster", func(d *decoder) { q = RosterQuery{ParseRange(d.bytes(RangeSize)), d.u64()} })
	return q, err
}

// Roster is a page of a model's replicas, by rising Member. One that is not full is the last.
type Roster []RosterEntry

// RosterEntry is a replica's last check-in.
type RosterEntry struct {
	ReplicaState
	AgeMillis    int64
	Disconnected bool // the stream that it came by has ended, and not by the owner's choice
}

// Append encodes the reply.
func (r *Roster) Append(b []byte) []byte {
	e := encoder{b: b}
	e.numbers(int64(len(*r)))
	for i := range *r {
		entry := &(*r)[i]
		e.replicaState(&entry.ReplicaState)
		e.numbers(entry.AgeMillis)
		e.flags(entry.Disconnected)
	}
	return e.b
}

// ParseRoster decodes the reply.
func ParseRoster(b []byte) (r Roster, err error) {
	err = decode(b, "roster", func(d *decoder) {
		for left := d.count(MaxRosterPage); left > 0 && d.err == nil; left-- {
			entry := RosterEntry{ReplicaState: d.replicaState(), AgeMillis: d.amount()}
			d.flags(&entry.Disconnected)
			d.require(len(r) == 0 || entry.Member > r[len(r)-1].Member)
			r = append(r, entry)
		}
	})
	return r, err
}
