package wire

// ActivityMethod takes the Range of a gate, in the model service, and is answered by an Activity.
const ActivityMethod Method = 32

// Activity is what is going on at a gate, for people to look at. No transfer depends on it.
type Activity struct {
	Newest    int64 // the version of the last update that succeeded, which may be waiting for a snapshot
	Snapshots int64 // how many copies it may serve, or zero
	// Readers are inside. The others are waiting to be let in.
	Readers, WaitingReaders, WaitingUpdates int64
	Updating                                bool
	Failed                                  bool // the last update that began did not succeed
}

// Append encodes the reply.
func (a *Activity) Append(b []byte) []byte {
	e := encoder{b: b}
	e.numbers(a.Newest, a.Snapshots, a.Readers, a.WaitingReaders, a.WaitingUpdates)
	e.flags(a.Updating, a.Failed)
	return e.b
}

// ParseActivity decodes the reply.
func ParseActivity(b []byte) (a Activity, err error) {
	err = decode(b, "account of a gate", func(d *decoder) {
		a.Newest, a.Snapshots, a.Readers, a.WaitingReaders, a.WaitingUpdates = d.amount(), d.amount(), d.amount(), d.amount(), d.amount()
		d.flags(&a.Updating, &a.Failed)
	})
	return a, err
}

// amount reads a number that cannot be negative.
func (d *decoder) amount() int64 {
	n := d.number()
	d.require(n >= 0)
	return n
}
