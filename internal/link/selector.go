package link

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"
	"unicode"

	"golang.org/x/sys/unix"

	"monarch_rdma/internal/fault"
)

// selector is rdma_host: which of this host's addresses to listen on.
type selector struct {
	terms   []term
	exclude bool // the terms say what to leave out
	// hostName is set if the whole text is one name, until it proves to mean interfaces.
	hostName string
}

// term is one item of the list: an address, a subnet, or else an interface's name.
type term struct {
	ip     netip.Addr
	subnet netip.Prefix
	name   string
	exact  bool // the name is not a prefix
}

// parseSelector reads a host name, or a list of addresses, subnets and interfaces.
// As in NCCL_SOCKET_IFNAME, interfaces go by prefix, a leading "^" turns the list
// into what to leave out, and a leading "=" makes its names exact.
func parseSelector(text string) (*selector, error) {
	if text == "" {
		return &selector{terms: []term{{ip: netip.IPv6Unspecified()}}}, nil
	}
	s := new(selector)
	if err := s.parse(text); err != nil {
		return nil, fault.Errorf(fault.Invalid, "rdma_host cannot be %q: %w", text, err)
	}
	return s, nil
}

func (s *selector) parse(text string) error {
	list, exclude := strings.CutPrefix(strings.TrimSpace(text), "^")
	list, exact := strings.CutPrefix(strings.TrimSpace(list), "=")
	items := strings.FieldsFunc(list, func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
	if len(items) == 0 {
		return errors.New("the list is empty")
	}
	s.exclude = exclude
	alone := len(items) == 1 && !exclude && !exact
	for _, item := range items {
		item, marked := strings.CutPrefix(item, "^")
		if marked && !exclude {
			return errors.New(`a "^" goes before the whole list, which then says what to leave out`)
		}
		t, err := parseTerm(item, alone)
		if err != nil {
			return err
		}
		t.exact = t.exact || exact
		s.terms = append(s.terms, t)
	}
	if alone {
		s.hostName = s.terms[0].name
	}
	return nil
}

func parseTerm(item string, alone bool) (term, error) {
	item, exact := strings.CutPrefix(item, "=")
	if ip, err := netip.ParseAddr(strings.Trim(item, "[]")); err == nil {
		switch ip = ip.Unmap(); {
		case isGroup(ip):
			return term{}, errGroup
		case ip.IsUnspecified() && !alone:
			return term{}, fmt.Errorf("%s is every interface, so it cannot be in a list", ip)
		}
		return term{ip: ip}, nil
	}
	if subnet, err := netip.ParsePrefix(item); err == nil {
		return term{subnet: subnet}, nil
	}
	// In a list, an item that can match nothing would otherwise go unnoticed.
	switch {
	case strings.Contains(item, "*"):
		return term{}, errors.New(`names are prefixes already, so leave out the "*"`)
	case item == "", !printable(item), strings.ContainsAny(item, `/:;$(){}[]"'^=`), !alone && len(item) >= unix.IFNAMSIZ:
		return term{}, fmt.Errorf("%q is not an address, a subnet or an interface's name", item)
	}
	return term{name: item, exact: exact}, nil
}

// fixed reports whether the choice is one address, so that no change to the host matters.
func (s *selector) fixed() bool {
	return !s.exclude && len(s.terms) == 1 && s.terms[0].ip.IsValid() && !s.terms[0].ip.IsUnspecified()
}

// choose returns the addresses to listen on, given those that this host has.
func (s *selector) choose(ctx context.Context, all []hostAddress) (ips []netip.Addr) {
	if s.exclude {
		for _, a := range all {
			if !slices.ContainsFunc(s.terms, func(t term) bool { return t.matches(a) }) {
				ips = append(ips, a.ip)
			}
		}
		return ips
	}
	for i := range s.terms {
		t := &s.terms[i]
		if t.ip.IsValid() {
			ips = append(ips, t.ip)
			continue
		}
		// Once there has been an eth1, that name never means eth10.
		if _, err := net.InterfaceByName(t.name); err == nil {
			t.exact, s.hostName = true, ""
		}
		for _, a := range all {
			if t.matches(a) {
				ips = append(ips, a.ip)
			}
		}
	}
	if s.hostName != "" {
		return s.hostNameOrPrefix(ctx, ips)
	}
	return ips
}

// hostNameOrPrefix decides what a lone name means, given the addresses that it has as
// a prefix. A host called "docker" is not docker0, so a name for this host wins.
func (s *selector) hostNameOrPrefix(ctx context.Context, byPrefix []netip.Addr) []netip.Addr {
	patience := 5 * time.Second
	if len(byPrefix) > 0 {
		patience = time.Second
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	ips, _ := lookup(ctx, s.hostName)
	if len(byPrefix) > 0 && !slices.ContainsFunc(ips, isOurs) {
		s.hostName = ""
		return byPrefix
	}
	if len(ips) > 0 { // it is no prefix, even of an interface that comes later
		s.terms = nil
	}
	return ips
}

func (t term) matches(a hostAddress) bool {
	if t.name == "" {
		return a.ip == t.ip || t.subnet.Contains(a.ip)
	}
	return a.device == t.name || !t.exact && strings.HasPrefix(a.device, t.name)
}

func lookup(ctx context.Context, host string) ([]netip.Addr, error) {
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	for i, ip := range ips {
		ips[i] = ip.Unmap()
	}
	return ips, err
}
