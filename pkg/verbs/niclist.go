package verbs

import (
	"errors"
	"regexp"
	"strconv"
	"strings"
)

// NICList is which NICs may be used. The zero value is all.
type NICList struct {
	// FromNCCL is set if it is NCCL_IB_HCA, which does not govern EFA.
	FromNCCL bool

	avoid, exact bool
	items        string // each NAME or NAME:PORT, between commas
}

// NCCL allows a rail and a plane after the port, which mean nothing here.
var nicItem = regexp.MustCompile(`^([\w.-]+)(?::(\d*)(?::\d*){0,2})?$`)

// ParseNICList reads "all", or a list as NCCL_IB_HCA has it.
func ParseNICList(text string) (l NICList, err error) {
	if text = strings.TrimSpace(text); text == "" || text == "all" {
		return l, nil
	}
	text, l.avoid = strings.CutPrefix(text, "^")
	text, l.exact = strings.CutPrefix(strings.TrimSpace(text), "=")
	var items []string
	for item := range strings.FieldsSeq(strings.ReplaceAll(text, ",", " ")) {
		// People repeat the marks before each name.
		if l.avoid {
			item = strings.TrimPrefix(item, "^")
		}
		if l.exact {
			item = strings.TrimPrefix(item, "=")
		}
		parts := nicItem.FindStringSubmatch(item)
		if parts == nil {
			return NICList{}, errNICList
		}
		items = append(items, parts[1]+":"+parts[2])
	}
	if l.items = strings.Join(items, ","); l.items == "" {
		return NICList{}, errNICList
	}
	return l, nil
}

var errNICList = errors.New("expected names such as mlx5_0,mlx5_1:1, after = for exact names or ^ for those to avoid")

func (l NICList) allows(n *nic) bool {
	return l.FromNCCL && n.device.IsEFA() || l.has(n.Device, n.Number)
}

func (l NICList) has(device string, port int) bool {
	if l.items == "" {
		return true
	}
	for item := range strings.SplitSeq(l.items, ",") {
		name, number, _ := strings.Cut(item, ":")
		if (device == name || !l.exact && strings.HasPrefix(device, name)) && (number == "" || number == strconv.Itoa(port)) {
			return !l.avoid
		}
	}
	return l.avoid
}

func (l NICList) source() string {
	if l.FromNCCL {
		return "NCCL_IB_HCA"
	}
	return "rdma_ibverbs_nics"
}
