"""What people run: the benchmark and the doctor."""

import json
import os
import subprocess
import sys

import pytest

from monarch_rdma import _doctor
from support import HERE, ROOT, environment, run

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(600)]

COMMAND = [sys.executable, "-m", "monarch_rdma"]
REFUSED = [
    sys.executable,
    "-c",
    "import os, sys, monarch_rdma._bench.seccomp as s; s.forbid_process_vm(); os.execv(sys.argv[1], sys.argv[1:])",
]


def test_benchmark_measures_every_case_beside_its_ceiling():
    done = run(*COMMAND, "bench", "--quick", "--json")
    results = json.loads(done.stdout)["results"]
    assert done.stderr.startswith("[1/")
    for route in ("memory", "tcp"):
        compared = [r for r in results if r["route"] == route and r["baseline"]]
        assert len(compared) >= 12
        assert all(r["baseline_value"] > 0 for r in compared)
        # A difference of two times may fall below zero on a busy machine.
        assert [r for r in compared if not (r["value"] > 0 and r["ratio"] > 0) and ", less " not in r["case"]] == []
    in_copies = {r["case"]: r["target"] for r in results if r["baseline"] == "torch's copy_ of one element"}
    assert in_copies == {
        "8 B read, less a bare process_vm_readv": 1.5,
        "shared 8 B read": 1.5,
        "add to an action of 60,000": 2,
    }
    moved = [r["ratio"] for r in results if r["case"].endswith(": moved")]
    assert len(moved) == 11
    assert all(1 <= ratio < 2 for ratio in moved)  # the whole model is four times a rank's bytes
    assert [r["value"] for r in results if r["case"].endswith("nothing is new: payload")] == [0, 0]


RELEASED_CASES = """bulk small pieces gpt2 state_dict merged columns pages strided huge idle soak failures awaited
beside readers sweep gpu add lifecycle import shared signal relay churn million encrypted ibverbs"""


def test_benchmark_takes_every_released_case_name():
    run(*COMMAND, "bench", *(f"--case={name}" for name in RELEASED_CASES.split()), "--help")


def test_benchmark_stops_at_a_transfer_that_moves_nothing():
    done = run(sys.executable, HERE / "stale_transfers.py", "bench", "--quick", "--case", "small", status=1)
    assert "WRONG BYTES" in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize("benchmark", ["ours", "peers"])
def test_every_check_of_every_benchmark_case_notices_a_transfer_that_moves_nothing(benchmark):
    passed = json.loads(run(sys.executable, HERE / "stale_transfers.py", benchmark).stdout)
    assert len(passed) >= {"ours": 28, "peers": 5}[benchmark]
    assert {case: set(checks) for case, checks in passed.items()} == {case: {False} for case in passed}


def test_benchmark_of_peers_rotates_its_rounds_and_gives_the_spread_of_their_ratios(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import report, rounds

    turns = []

    class Scripted:
        def __init__(self, name, times, end=0.0):
            self.name, self.times, self.end = name, iter(times), end

        def ask(self, step, case):
            if step != "turn":
                return self.end if step == "end" else 0.0
            turns.append(self.name[0])
            return next(self.times) / 1e6

    scripts = [("monarch_rdma", [1, 2, 4]), ("gloo", [3, 4, 2]), ("nixl", [20] * 3), ("ray", [20] * 3)]
    row = rounds.measure({name: Scripted(name, times) for name, times in scripts}, "host", "8 B read", 3)
    assert "".join(turns) == "mgnr" + "gnrm" + "nmg"  # both slow ones would stop early, but NIXL is the yardstick
    row |= rounds.measure({"mooncake": Scripted("mooncake", [1], end="WRONG BYTES")}, "host", "8 B read", 1)
    lines = list(report.table({"host": {name: {"8 B read": outcome} for name, outcome in row.items()}}))
    assert lines[3].endswith("| failed | 2.00x gloo (0.50 to 3.00) | 10.00x nixl (5.00 to 20.00) |")
    assert lines[-1] == "- mooncake, host, 8 B read: WRONG BYTES"


def bench_replicas(host, *arguments, path=(), status=0):
    variables = environment(rdma_host=None)
    variables["PYTHONPATH"] = os.pathsep.join([*map(str, path), variables["PYTHONPATH"]])
    command = [*host.wrapper, sys.executable, "-m", "benchmarks.replicas", "--quick", "--json", *arguments]
    return run(*command, env=variables, cwd=ROOT, status=status)


def test_benchmark_of_replicas_counts_bytes_on_limited_links_and_plots(new_host, tmp_path):
    pytest.importorskip("matplotlib", reason="matplotlib is not installed")
    cases = [f"--case={name}" for name in ("replicas", "killed", "sparse", "unchanged")]
    report = json.loads(bench_replicas(new_host(), *cases, "--plot", tmp_path / "a.svg").stdout)
    results = {r["case"]: r for r in report["results"]}
    assert results["1 replica, first pull"]["baseline_value"] > 0.15  # T, which its link holds to that at least
    assert 1 <= results["1 replica, later pull: the trainer sent"]["ratio"] < 2
    assert results["3 replicas, 1% changed: fewer bytes than a copy"]["value"] > 1
    assert "3 replicas, later pull, the busiest killed" in results
    assert 1 <= results["a pull when nothing is new"]["value"] < 2
    assert "Replica" in (tmp_path / "a.svg").read_text()


def test_benchmark_of_replicas_notices_a_pull_that_moves_nothing(new_host, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import stale_transfers")
    done = bench_replicas(new_host(), "--case=fast", path=[tmp_path], status=1)
    assert "fast failed: WRONG BYTES" in done.stderr
    assert json.loads(done.stdout)["results"] == []


def test_benchmark_runs_between_two_hosts_and_plots(two_hosts, tmp_path):
    pytest.importorskip("matplotlib", reason="matplotlib is not installed")
    (near, far), anywhere = two_hosts, environment(rdma_host=None)
    serve = [*far.wrapper, *COMMAND, "bench", "--serve", "--quick"]
    with subprocess.Popen(serve, env=anywhere, stdout=subprocess.PIPE, text=True) as server:
        try:
            _, *typed = server.stdout.readline().split()
            done = run(*near.wrapper, *COMMAND, *typed, "--quick", "--json", "--plot", tmp_path / "a.svg", env=anywhere)
            assert server.wait(60) == 0
        finally:
            server.kill()
    results = json.loads(done.stdout)["results"]
    assert {r["route"] for r in results} == {"tcp"}
    assert {"8 B read", "16 MiB write"} <= {r["case"] for r in results}
    assert "tcp write" in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize("token", ["", "nonsense", "TVJESAE"])
def test_benchmark_names_a_bad_token(token):
    assert "not a whole token" in run(*COMMAND, "bench", "--connect", token, status=1).stderr


def test_doctor_tries_each_route(two_hosts):
    report = json.loads(
        run(*two_hosts[0].wrapper, *COMMAND, "doctor", "--json", env=environment(rdma_host=None)).stdout
    )
    assert [peer["route"] for peer in report["peers"]] == ["memory", "tcp", "tcp"]
    assert "no usable RDMA device" in report["peers"][1]["why"]
    assert [address.rpartition(":")[0] for address in report["addresses"]] == ["198.51.100.1"]
    assert len(report["advice"]) == (report["huge_pages"] == "never")


@pytest.mark.parametrize(
    ("wrapper", "settings", "status", "shown"),
    [
        ([], {}, 0, "$ unset MONARCH_RDMA_HOST"),
        (REFUSED, {}, 0, "kernel refused process_vm_readv"),
        ([], {"rdma_allow_tcp_fallback": "No"}, 1, "$ unset MONARCH_RDMA_ALLOW_TCP_FALLBACK"),
        ([], {"rdma_port": "x"}, 1, "MONARCH_RDMA_PORT"),
        ([], {"rdma_host": "240.0.0.0/30"}, 1, "matches no address"),
    ],
)
def test_doctor_says_what_is_wrong(wrapper, settings, status, shown):
    done = run(*wrapper, *COMMAND, "doctor", env=environment(**settings), status=status)
    assert shown in done.stdout
    assert done.stderr == ""


def test_doctor_advises_on_yama_a_dead_port_a_gpu_and_locked_memory():
    report = {
        "error": None,
        "settings": {},
        "addresses": ["192.0.2.1:1"],
        "peers": [{"why": "memory: the kernel refused process_vm_readv"}],
        "yama_ptrace_scope": 1,
        "ports": [{"device": "mlx5_0", "port": 1, "state": "DOWN", "link": "InfiniBand"}],
        "ibverbs": ["mlx5_0: it is down"],
        "gpu": {"devices": [{"dma_buf": False}], "nvidia_peermem": False},
        "locked_memory_limit": 65536,
        "huge_pages": "never",
    }
    assert [fix for _, fix in _doctor.advice(report)] == [
        "sudo sysctl kernel.yama.ptrace_scope=0",
        "echo madvise | sudo tee /sys/kernel/mm/transparent_hugepage/enabled",
        "rdma link show mlx5_0/1",
        "sudo modprobe nvidia_peermem",
        "ulimit -l unlimited",
    ]


def test_doctor_finds_nvidia_peermem_and_peer_mapping_override(tmp_path):
    assert _doctor.host.peer_memory(tmp_path) == {"nvidia_peermem": False, "peer_mapping_override": False}
    (tmp_path / "modules").write_text("ib_core 1 1 nvidia_peermem, Live 0x0\n")
    (tmp_path / "driver/nvidia").mkdir(parents=True)
    (tmp_path / "driver/nvidia/params").write_text('RegistryDwords: "PeerMappingOverride=1;"\n')
    assert _doctor.host.peer_memory(tmp_path) == {"nvidia_peermem": False, "peer_mapping_override": True}
    (tmp_path / "modules").write_text("nvidia_peermem 16384 0 - Live 0x0\n")
    assert _doctor.host.peer_memory(tmp_path)["nvidia_peermem"]
