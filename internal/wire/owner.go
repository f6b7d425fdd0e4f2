package wire

import (
	"crypto/sha256"
	"fmt"
	"sync"
	"sync/atomic"
)

// Instance is the identity of one owner, never shared with a process that later
// has the same pid or port. It is the hash of the owner's public key.
type Instance [16]byte

// Alias names an owner in public: to whoever answers a port, and in the name
// of its unix socket. Only the owner and its holders know the Instance behind
// it, so answering with that shows who is there.
type Alias [16]byte

// Alias returns the public name of the instance.
func (i Instance) Alias() Alias {
	sum := sha256.Sum256(i[:])
	return Alias(sum[:16])
}

// Site tells whether two processes can meet without a network. Cloned virtual
// machines can share one, so it is a hint and never proof.
type Site struct {
	Host    uint64 // one boot of one kernel
	Network uint64 // a network namespace there
}

// MaxAddresses is how many addresses an owner can advertise.
const MaxAddresses = 32

// Owner says who owns a buffer and where to call. It is immutable once shared.
type Owner struct {
	Instance  Instance
	Site      Site
	PID       uint32
	Encrypts  bool // it takes nothing over TCP but TLS
	Host      string
	Local     string   // host:port for holders at the same Site
	Addresses []string // host:port for everyone else
}

// String names the process as host:pid:instance.
func (o *Owner) String() string {
	return fmt.Sprintf("%s:%d:%x", Printable(o.Host), o.PID, o.Instance[:4])
}

func (o *Owner) append(b []byte) []byte {
	b = append(b, o.Instance[:]...)
	b = le.AppendUint64(b, o.Site.Host)
	b = le.AppendUint64(b, o.Site.Network)
	b = append(le.AppendUint32(b, o.PID), flag(o.Encrypts))
	b = appendText(appendText(b, o.Host), o.Local)
	b = append(b, byte(len(o.Addresses)))
	for _, address := range o.Addresses {
		b = appendText(b, address)
	}
	return b
}

func parseOwner(b []byte) (*Owner, bool) {
	r := reader{rest: b}
	o := &Owner{Instance: Instance(r.bytes(16)), Site: Site{r.u64(), r.u64()}, PID: r.u32()}
	flags := r.u8()
	o.Encrypts, o.Host, o.Local = flags == 1, r.text(), r.text()
	count := int(r.u8())
	for range min(count, MaxAddresses) {
		o.Addresses = append(o.Addresses, r.text())
	}
	return o, flags <= 1 && count <= MaxAddresses && !r.short && len(r.rest) == 0
}

// owners remembers recent owners, so that parsing a handle allocates nothing.
var owners ownerCache

const maxCachedOwners = 4096

type ownerCache struct {
	last atomic.Pointer[cachedOwner]

	mu  sync.Mutex
	all map[string]*cachedOwner
}

type cachedOwner struct {
	encoded string
	owner   *Owner
}

func (c *ownerCache) parse(b []byte) (*Owner, bool) {
	if last := c.last.Load(); last != nil && last.encoded == string(b) {
		return last.owner, true
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	entry := c.all[string(b)]
	if entry == nil {
		owner, ok := parseOwner(b)
		if !ok {
			return nil, false
		}
		if c.all == nil || len(c.all) == maxCachedOwners {
			c.all = map[string]*cachedOwner{}
		}
		entry = &cachedOwner{string(b), owner}
		c.all[entry.encoded] = entry
	}
	c.last.Store(entry)
	return entry.owner, true
}
