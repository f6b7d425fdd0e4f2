package ibv

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"

	"monarch_rdma/internal/abitest"
)

func TestDeclarationsMatchTheRealHeaders(t *testing.T) {
	const headers = "#include <infiniband/verbs.h>\n#include <infiniband/efadv.h>\n"
	abitest.Need(t, headers+"int x = EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE;", "rdma-core's headers, of version 46 or later, are not installed")
	// The compiler checks each function's type, and the linker that its version exists.
	const signatures = `
#include "functions.h"
#undef ibv_query_port
#define CHECK(version, result, name, parameters) \
  _Static_assert(__builtin_types_compatible_p(__typeof__(name), result parameters), #name); \
  __asm__(".symver " #name "," #name "@" version); \
  void *use_##name = name;
#define CHECK_IBV(version, result, name, parameters, arguments) CHECK("IBVERBS_" version, result, name, parameters)
#define CHECK_EFA(version, result, name, parameters, arguments) CHECK("EFA_" version, result, name, parameters)
IBV_FUNCTIONS(CHECK_IBV)
EFA_FUNCTIONS(CHECK_EFA)`
	assert.Greater(t, abitest.Compare(t, headers+signatures, "-libverbs", "-lefa"), 250)
}

func TestGIDsThatRoutersCarryComeFirst(t *testing.T) {
	merit := func(gid string, v2 bool) int { return gidMerit(netip.MustParseAddr(gid), true, v2) }
	assert.IsDecreasing(t, []int{
		merit("::ffff:192.0.2.1", true), merit("2001:db8::1", true), merit("fe80::1", true), merit("::ffff:192.0.2.1", false), merit("::", true),
	})
	assert.Equal(t, bestGID, gidMerit(netip.MustParseAddr("fe80::1"), false, false), "InfiniBand's first GID")
}
