package model

import (
	"fmt"
	"slices"
	"strings"

	"monarch_rdma/internal/wire"
)

// wrappers are the names that DistributedDataParallel, torch.compile, PEFT, FSDP and
// activation checkpointing put into a module's keys.
var wrappers = []string{"module", "_orig_mod", "base_layer", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}

func unwrapped(key string) string {
	parts := strings.Split(strings.TrimPrefix(key, "base_model.model."), ".")
	return strings.Join(slices.DeleteFunc(parts, func(part string) bool { return slices.Contains(wrappers, part) }), ".")
}

// Unmatched returns a warning if a read that is not strict looks like a mistake: it leaves a
// tensor as it was whose key differs only by a wrapper, or it matches nothing. Otherwise it is empty.
func Unmatched(ours, theirs []string) string {
	have, unused := map[string]bool{}, map[string]string{}
	for _, key := range ours {
		have[key] = true
	}
	shared := map[string]bool{}
	for _, key := range theirs {
		if have[key] {
			shared[key] = true
		} else {
			unused[unwrapped(key)] = key
		}
	}
	var stale Problems
	for _, key := range ours {
		if other, ok := unused[unwrapped(key)]; ok && !shared[key] {
			stale.Add(key, "the owner calls it %s", wire.Printable(other))
		}
	}
	if text := stale.Text("strict=False leaves these as they were, though their keys differ only by a wrapper"); text != "" {
		return text
	}
	if len(shared) > 0 || len(ours) == 0 || len(theirs) == 0 {
		return ""
	}
	return fmt.Sprintf("strict=False matches no key, so nothing is read: here they are like %s, and in the owner like %s",
		wire.Printable(ours[0]), wire.Printable(theirs[0]))
}
