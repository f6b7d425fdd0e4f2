package link

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/sock"
	"monarch_rdma/internal/wire"
)

// connectTimeout allows for two lost SYNs.
const connectTimeout = 5 * time.Second

// unixName stands for the owner's unix socket in a list of addresses. No
// address in a handle can equal it, because it is longer than any can be.
var unixName = string(make([]byte, wire.MaxText+1))

var (
	errOtherProcess = errors.New("another process answered")
	errNoAnswer     = errors.New("no answer")
)

// attempt is one call to one address.
type attempt struct {
	owner   *wire.Owner
	hello   wire.Hello
	address string
	likely  bool
	encrypt bool

	ip      netip.Addr // what the address stood for, if that was found out
	stream  *Stream    // set once connected, and closed if err is set
	err     error
	stalled bool // it had no answer because this process was not running
}

// run sets no limit on the wait for the welcome: a frozen owner's kernel
// accepts long before the owner answers.
func (a *attempt) run(ctx context.Context) error {
	connecting, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	start := time.Now()
	s, err := a.connect(connecting)
	if err != nil {
		if connecting.Err() != nil {
			// A timeout on a unix socket, or one that fires this late, means that this process was not running.
			a.stalled = ctx.Err() == nil && (a.address == unixName || time.Since(start) > connectTimeout+time.Second/2)
			return errNoAnswer
		}
		return err
	}
	a.stream = newStream(s, a.address == unixName)
	a.stream.Epoch = a.hello.Epoch
	stop := context.AfterFunc(ctx, s.Shutdown)
	err = a.greet()
	if !stop() {
		err = errNoAnswer
	}
	if err != nil {
		s.Close()
	}
	return err
}

func (a *attempt) connect(ctx context.Context) (*sock.Socket, error) {
	if ctx.Err() != nil {
		return nil, errNoAnswer
	}
	if a.address == unixName {
		return sock.Dial(ctx, unixAddress(a.owner.Instance))
	}
	host, service, err := net.SplitHostPort(a.address)
	if err != nil {
		return nil, err
	}
	port, err := strconv.ParseUint(service, 10, 16)
	if err != nil {
		return nil, err
	}
	ips, err := lookup(ctx, host)
	for _, ip := range ips {
		s, failure := sock.Dial(ctx, sock.Address{IP: netip.AddrPortFrom(ip, uint16(port))})
		if failure == nil {
			a.ip = ip
			return s, nil
		}
		// Of a name's several addresses, report one where the owner may still be.
		if err == nil || noRoute(err) || errors.Is(err, unix.ECONNREFUSED) && !noRoute(failure) {
			a.ip, err = ip, failure
		}
	}
	return nil, err
}

// noRoute reports whether this host could not even send to an address.
func noRoute(err error) bool {
	return errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EADDRNOTAVAIL) || errors.Is(err, unix.EAFNOSUPPORT)
}

func (a *attempt) greet() error {
	if a.encrypt && !a.stream.Unix {
		if err := a.stream.encrypt(tls.Client, pinned(a.owner.Instance), nil); notOurTLS(err) {
			return errOtherProcess
		} else if err != nil {
			return err
		}
	}
	if _, err := a.stream.Write(a.hello.Append(nil)); err != nil {
		return err
	}
	welcome, err := wire.ReadWelcome(a.stream)
	switch {
	case errors.Is(err, wire.ErrProtocol), err == nil && welcome.Instance != a.owner.Instance:
		return errOtherProcess
	case err != nil:
		return err
	case welcome.Verdict == wire.OtherVersion || welcome.Version != wire.Version:
		return fault.Errorf(fault.Unavailable, "the owner speaks protocol version %d and this process %d: upgrade the older", welcome.Version, wire.Version)
	case welcome.Verdict == wire.NeedsTLS:
		return fault.Errorf(fault.Unavailable, "the owner takes only encrypted connections, though this handle does not say so")
	case welcome.Verdict != wire.Accepted:
		return fault.Errorf(fault.Unavailable, "the owner does not offer it")
	}
	return nil
}

// absent reports whether the attempt showed that the owner is not there.
func (a *attempt) absent() bool {
	return errors.Is(a.err, unix.ECONNREFUSED) || errors.Is(a.err, errOtherProcess)
}

// leadsHere reports whether the address leads back to this host, as docker0's
// may, so that what happened there says nothing about another host.
func (a *attempt) leadsHere() bool {
	if literal, err := netip.ParseAddrPort(a.address); err == nil { // even if it was never dialled
		return isOurs(literal.Addr().Unmap())
	}
	return a.address == unixName || isOurs(a.ip)
}

// interrupted reports whether something is there that may answer next time.
func (a *attempt) interrupted() bool {
	return a.stalled || errors.Is(a.err, unix.EBUSY) || a.stream != nil && !a.absent()
}

func (a *attempt) name() string {
	if a.address == unixName {
		return "its unix socket"
	}
	return wire.Printable(a.address)
}

func (a *attempt) String() string {
	switch {
	case errors.Is(a.err, unix.ECONNREFUSED):
		return a.name() + " refused the connection"
	case errors.Is(a.err, errOtherProcess):
		return a.name() + " is another process"
	case errors.Is(a.err, errNoAnswer):
		return a.name() + " did not answer"
	}
	return fmt.Sprintf("%s: %v", a.name(), a.err)
}
