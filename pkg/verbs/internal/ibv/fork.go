package ibv

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// unforked is nil unless it falls to this package to keep registered pages from forked children.
var unforked *unforkedPages

// unforkedPages does what ibv_fork_init would have had the library do.
type unforkedPages struct {
	mu     sync.Mutex
	ranges map[*Region]pageRange
}

type pageRange struct{ start, end uintptr }

func (p pageRange) advise(advice int) error {
	if _, _, errno := unix.Syscall(unix.SYS_MADVISE, p.start, p.end-p.start, uintptr(advice)); errno != 0 {
		return fmt.Errorf("madvise: %w", errno)
	}
	return nil
}

// add keeps a region's pages from children, before they are pinned.
func (u *unforkedPages) add(r *Region, address uintptr, size uint64) error {
	if u == nil {
		return nil
	}
	mask := uintptr(os.Getpagesize() - 1)
	pages := pageRange{address &^ mask, (address + uintptr(size) + mask) &^ mask}
	u.mu.Lock()
	u.ranges[r] = pages
	err := pages.advise(unix.MADV_DONTFORK)
	u.mu.Unlock()
	if err != nil {
		u.remove(r)
	}
	return err
}

// remove gives children those of a region's pages that no other region has.
func (u *unforkedPages) remove(r *Region) {
	if u == nil {
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	rest, ok := u.ranges[r]
	if !ok {
		return
	}
	delete(u.ranges, r)
	kept := []pageRange{{rest.end, rest.end}}
	for _, other := range u.ranges {
		if other.start < rest.end && rest.start < other.end {
			kept = append(kept, other)
		}
	}
	slices.SortFunc(kept, func(a, b pageRange) int { return cmp.Compare(a.start, b.start) })
	for _, other := range kept {
		if rest.start < other.start {
			_ = pageRange{rest.start, other.start}.advise(unix.MADV_DOFORK) // it may have been unmapped
		}
		rest.start = max(rest.start, other.end)
	}
}
