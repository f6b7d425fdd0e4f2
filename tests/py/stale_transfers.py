"""Runs a benchmark on a library that moves each piece of local memory once, and after that only says that it has.

A check that finds the bytes of an earlier transfer still in place passes on such a library.

    stale_transfers.py bench ...      the command itself
    stale_transfers.py ours | peers   prints, for each case, whether each of its checks passed

The benchmark spawns its other processes, so they import this file and get the same library.
"""

import json
import runpy
import sys

import monarch_rdma
from monarch_rdma import RDMAAction
from support import ROOT

seen = {}


def is_new(direction, local):
    key = direction, (local.data_ptr(), local.nbytes) if hasattr(local, "data_ptr") else id(local)
    new = key not in seen
    seen[key] = local  # kept, so that nothing else gets its address
    return new


def make_stale(handle_class, method, direction):
    real = getattr(handle_class, method)

    def stale(self, local, **options):
        return real(self, local, **options) if is_new(direction, local) else RDMAAction().submit()

    setattr(handle_class, method, stale)


def make_replica_stale(method):
    real = getattr(monarch_rdma.Replica, method)

    def stale(self, *arguments):
        return real(self, *arguments) if is_new(method, self) else RDMAAction().submit()

    setattr(monarch_rdma.Replica, method, stale)


class StaleAction:
    """Its signals and messages are always sent, or their waiters would hang."""

    def __init__(self):
        self.next, self.later = RDMAAction(), RDMAAction()

    def read_remote(self, local, remote, **options):
        if is_new("read", local):
            self.next.read_remote(local, remote, **options)
        return self

    def write_remote(self, remote, local):
        if is_new("write", local):
            self.next.write_remote(remote, local)
        return self

    def fetch_add(self, *arguments):
        self.next.fetch_add(*arguments)
        return self

    def signal(self, signal):
        self.next.signal(signal)
        self.later.signal(signal)
        return self

    def notify(self, inbox, message):
        self.next.notify(inbox, message)
        self.later.notify(inbox, message)
        return self

    def submit(self):
        action, self.next = self.next, self.later
        return action.submit()


make_stale(monarch_rdma.RDMABuffer, "write_from", "write")
for each in (monarch_rdma.RDMABuffer, monarch_rdma.TensorBuffer, monarch_rdma.StateDictBuffer):
    make_stale(each, "read_into", "read")
for method in ("pull", "fetch", "apply"):
    make_replica_stale(method)
monarch_rdma.RDMAAction = StaleAction

WITHOUT_TRANSFERS = {"lifecycle", "import", "churn", "million", "updating"}
NEEDING_DEVICES = {"gpu", "ibverbs"}


def our_cases():
    from monarch_rdma import _bench

    with _bench.owner.Owner() as owner:
        run = _bench.Run(owner, _bench.Ceilings(owner), quick=True)

        def measure(name):
            route = "tcp" if name in _bench.ON_EACH_ROUTE else ""  # which has every row
            with run.on(route):
                try:
                    list(_bench.ON_EACH_ROUTE[name](run, route) if route else _bench.ONCE[name](run))
                except monarch_rdma.RDMAError as error:
                    assert "a killed owner gave no" in str(error)

        for name in [*_bench.ON_EACH_ROUTE, *_bench.ONCE]:
            if name not in WITHOUT_TRANSFERS | NEEDING_DEVICES:
                yield name, lambda name=name: measure(name)


def peers_cases():
    sys.path.insert(0, str(ROOT))
    from benchmarks import cases

    cases.SECONDS, cases.READERS, cases.SHARE, cases.gpt2_sizes = 0, 2, 4096, lambda: [4096] * 3
    cases.WARM_MOVES, cases.WARM_BULK, cases.WARM_SMALL = 1, 0, 0
    cluster = cases.Cluster("monarch_rdma", "host")

    def measure(name):
        cluster.begin(name)
        cluster.turn()
        cluster.end()

    for name, (_, prepare) in cases.CASES.items():
        if getattr(prepare, "func", None) is not cases.plain or name.startswith("8 B"):  # the others differ in size
            yield name, lambda name=name: measure(name)


def main(benchmark):
    from monarch_rdma._bench import arrays

    passed = {}
    for name, measure in {"ours": our_cases, "peers": peers_cases}[benchmark]():
        passed[name] = []
        arrays.require_same = passed[name].append
        measure()
    print(json.dumps(passed))


if __name__ == "__main__":
    if sys.argv[1] == "bench":
        runpy.run_module("monarch_rdma", run_name="__main__")
    else:
        main(sys.argv[1])
