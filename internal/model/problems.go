package model

import (
	"fmt"
	"strings"

	"monarch_rdma/internal/fault"
	"monarch_rdma/internal/wire"
)

// maxListed is how many keys one message names.
const maxListed = 100

// Problems collects what is wrong with a state, by key. The zero value is empty.
type Problems struct {
	lines []string
	count int
}

// Add notes one problem.
func (p *Problems) Add(key, format string, args ...any) {
	if p.count++; p.count <= maxListed {
		p.lines = append(p.lines, wire.Printable(key)+": "+fmt.Sprintf(format, args...))
	}
}

// Text lists the problems under a heading, or is empty if there are none.
func (p *Problems) Text(heading string) string {
	if p.count == 0 {
		return ""
	}
	text := heading + ":\n  " + strings.Join(p.lines, "\n  ")
	if p.count > maxListed {
		text += fmt.Sprintf("\n  and %d more", p.count-maxListed)
	}
	return text
}

// Err is Text as an error, or nil.
func (p *Problems) Err(heading string) error {
	if p.count == 0 {
		return nil
	}
	return fault.Errorf(fault.Invalid, "%s", p.Text(heading))
}
