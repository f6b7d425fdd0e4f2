"""The test kit, on a host with no network, no Go, and a Python that has only torch and pytest."""

import base64
import importlib.metadata
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from distribution import PYTHONS, TOOLS, build
from monarch_rdma import RDMABuffer
from support import MIB, ROOT, eventually, pattern, run

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    kit = tmp_path_factory.mktemp("kit") / "a kit"
    run(ROOT / "scripts/test-kit", kit, build(tmp_path_factory.getbasetemp())["wheel"], env=TOOLS)
    return kit


def with_dependencies(*names):
    from packaging.requirements import Requirement

    wanted, seen = [(name, "") for name in names], set()
    while wanted:
        name, extra = item = wanted.pop()
        if item not in seen:
            seen.add(item)
            yield (distribution := importlib.metadata.distribution(name))
            for need in map(Requirement, distribution.requires or ()):
                if not need.marker or need.marker.evaluate({"extra": extra}):
                    wanted += [(need.name, extra) for extra in ("", *need.extras)]


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The variables of such a host."""
    home = tmp_path_factory.mktemp("bare")
    run(sys.executable, "-m", "venv", "--without-pip", home)
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    for distribution in with_dependencies("torch", "pytest"):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    for tool in ("env", "ip"):
        (home / "bin" / tool).symlink_to(shutil.which(tool))
    variables = {"PATH": str(home / "bin")}
    absent = ["monarch_rdma", "numpy", "pip", "pytest_timeout"]
    run(
        "python3",
        "-c",
        f"from importlib.util import find_spec; assert not any(map(find_spec, {absent}))",
        env=variables,
    )
    return variables


@pytest.fixture
def start(kit, bare, tmp_path):
    """Runs the kit on a host to its end, and returns what it printed and its report."""

    def start(host, *options, status=0, kit=kit):
        done = run(*host.wrapper, kit / "run", *options, cwd=tmp_path, env=bare, status=status)
        return done.stdout, (tmp_path / "monarch-rdma-report.txt").read_text()

    return start


def states(report):
    return {name: state for state, name in re.findall(r"^(\w+(?: OUT)?) +[\d.]+ s (.*)", report, re.M)}


@pytest.mark.builds
def test_kit_is_small_and_starts_on_each_python(kit):
    assert sum(path.stat().st_size for path in kit.rglob("*")) <= 40 * MIB
    for python in PYTHONS:
        assert "--connect TOKEN" in run(python, kit / "run", "--help", env={}).stdout
    assert "lacks torch and pytest" in run(sys.executable, "-S", kit / "run", env={}, status=2).stderr


@pytest.mark.builds
def test_packing_refuses_a_kit_that_is_too_large_and_a_folder_in_use(kit, tmp_path):
    (wheel := tmp_path / "large.whl").write_bytes(bytes(39 * MIB))
    assert "may have 40" in run(ROOT / "scripts/test-kit", tmp_path / "kit", wheel, env=TOOLS, status=1).stderr
    assert not (tmp_path / "kit").exists()
    assert "not an empty folder" in run(ROOT / "scripts/test-kit", kit, wheel, env=TOOLS, status=1).stderr


def test_without_a_device_it_checks_the_cpu_routes_and_says_what_it_could_not_try(start, new_host):
    printed, report = start(new_host(), "--quick", "--only", "test_action|go TestEverySize|bench bulk")
    ran = states(report)
    assert next(iter(ran)) == "doctor"
    for name in ("doctor", "cpu test_action.py", "cpu go TestEverySizeMovesWholeBothWays", "bench bulk"):
        assert ran[name] == "passed"
    assert report.count("256 MiB write") == 2
    assert "Routes, each tried between two processes" in report
    for text in (printed, report):
        not_tried = text.partition("Not tried:")[2]
        for why in ("finds no GPU", "no usable RDMA device", "numpy is not installed"):
            assert why in not_tried


PLANTED = {
    "leaks": """
import base64, pickle
from monarch_rdma import RDMABuffer
def test_it():
    buffer = RDMABuffer(bytearray(8))
    handle = buffer.to_bytes()
    open({notes!r} + "/handle", "wb").write(handle)
    print(handle, handle.hex(), list(handle), base64.urlsafe_b64encode(handle), pickle.dumps(buffer), sep="\\n")
    assert handle[16:32] == b"", "it went wrong"
""",
    "hangs": """
import subprocess, sys, time
def test_it():
    sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    open({notes!r} + "/pid", "w").write(str(sleeper.pid))
    time.sleep(600)
""",
    "lacks": """
import torch
def test_here(): torch.ones(1).numpy()
def test_in_a_peer(spawn): spawn()("import ray")
""",
    "passes": "def test_it(): assert 2 > 1",
}


@pytest.fixture
def planted(kit, tmp_path):
    """A copy of the kit whose only Python tests are those above."""
    copy = shutil.copytree(kit, tmp_path / "planted", ignore=shutil.ignore_patterns("test_*.py"))
    for name, source in PLANTED.items():
        (copy / f"tests/py/test_{name}.py").write_text(source.format(notes=str(tmp_path)))
    return copy


def forms_of(key):
    """Each way in which Python, Go or testify may print half of a key."""
    for half in (key[:8], key[8:]):
        yield from (half.hex(), half[::-1].hex().lstrip("0"), half.hex(" "), repr(half)[2:-1], str(list(half))[1:-1])
        yield from (" ".join(map(str, half)), ", ".join(map(hex, half)))


def test_failing_check_is_reported_without_its_keys_and_spoils_no_other(start, new_host, planted, tmp_path):
    printed, report = start(new_host(), "--only", "test_lacks|test_leaks|test_passes", kit=planted, status=1)
    assert (states(report)["cpu test_leaks.py"], states(report)["cpu test_passes.py"]) == ("FAILED", "passed")
    assert states(report)["cpu test_lacks.py"] == "skipped"
    assert "cpu test_lacks.py: ray is not installed" in report
    assert "AssertionError: it went wrong" in report
    handle = (tmp_path / "handle").read_bytes()
    for secret in (*forms_of(handle[16:32]), base64.urlsafe_b64encode(handle)[20:44].decode()):
        assert secret not in report + printed


def test_hanging_check_is_reported_and_fails_the_kit(start, new_host, planted):
    _, report = start(new_host(), "--only", "test_hangs", "--limit", "1", kit=planted, status=1)
    assert states(report)["cpu test_hangs.py"] == "TIMED OUT"


def is_gone(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_kit_that_is_told_to_stop_leaves_a_report_and_no_process(bare, new_host, planted, tmp_path):
    command, note = [*new_host().wrapper, planted / "run", "--only", "test_hangs|test_passes"], tmp_path / "pid"
    with subprocess.Popen(command, cwd=tmp_path, env=bare, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: note.exists() and note.read_text())
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    assert states((tmp_path / "monarch-rdma-report.txt").read_text())["cpu test_hangs.py"] == "unfinished"
    eventually(lambda: is_gone(note.read_text()))


def test_two_hosts_test_each_other_and_neither_report_has_the_token(kit, bare, start, two_hosts, tmp_path):
    near, far = two_hosts
    serve = [*far.wrapper, kit / "run", "--serve", "--quick", "--report", tmp_path / "served.txt"]
    with subprocess.Popen(serve, env=bare, stdout=subprocess.PIPE, text=True) as server:
        try:
            token = next(line for line in server.stdout if line.startswith("./run --connect")).split()[-1]
            _, report = start(near, "--connect", token, "--quick")
            server.communicate(timeout=60)
        finally:
            server.terminate()
    served = (tmp_path / "served.txt").read_text()
    assert (server.returncode, states(served)["serve"]) == (0, "passed")
    assert [states(report)[name] for name in ("tcp cpu here, cpu there", "encrypted", "bench sweep")] == ["passed"] * 3
    assert re.search(r"16 MiB write +tcp", report)
    for secret in (token[20:44], *forms_of(base64.urlsafe_b64decode(token)[16:32])):
        assert secret not in report + served

    _, report = start(near, "--connect", token, status=1)  # whose owner is gone by now
    assert states(report)["reach the other host"] == "FAILED"
    assert "PeerUnreachableError" in report
    assert token[20:44] not in report


@pytest.fixture
def parts(monkeypatch):
    """The kit's modules, from the working tree."""
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module("kit.checks"), importlib.import_module("kit.redact")


def test_key_is_removed_however_it_is_printed_and_words_stay(parts):
    redact = parts[1].redact
    with RDMABuffer(bytearray(1)) as buffer:
        real = buffer.to_bytes()
    for key in (bytes(pattern(16, seed)) for seed in range(200)):
        handle = real[:16] + key + real[32:]
        words = ", ".join(hex(int.from_bytes(half, "little")) for half in (key[:8], key[8:]))
        printed = [
            repr(handle),
            repr(bytearray(key)),
            handle.hex(),
            key.hex().upper(),
            str(list(key)),
            f"f({{{words}}})",
        ]
        printed += [f"[{' '.join(map(str, key))}]", f"[]byte{{{', '.join(map(hex, key))}}}"]
        printed += [f"00000010  {key[:8].hex(' ')}  {key[8:].hex(' ')}  |....|"]
        for line in printed:
            assert not any(form.lower() in redact(f"E got {line} here").lower() for form in forms_of(key)), line
        for shift in range(3):
            encoded = base64.urlsafe_b64encode(bytes(shift) + handle).decode()
            assert encoded[24:44] not in redact(f"--connect {encoded}")
    plain = """tests/py/test_gpu.py::test_exposed_tensor_cannot_lose_its_storage[memory-cuda:0] at 0x7f3a2c001230
    GID 1: fe80::1c2b:3aff:fe4d:5e6f; 256 MiB read  tcp  9.51 GB/s (1,204.5 µs) from trainer:4711:10111213"""
    assert redact(plain) == plain


def test_checks_that_hang_leave_time_for_later_groups_and_end_with_the_kit(parts, tmp_path):
    checks, results = parts[0], []

    def check(name, source, limit):
        return checks.Check(name, [sys.executable, "-c", source], os.environ, limit)

    hang = "import time; time.sleep(600)"
    first = checks.Group([check(f"hang {n}", hang, 0.5) for n in range(1000)])
    second = checks.Group([check("endless", hang, 600)], weight=9)
    checks.Runner(tmp_path, time.monotonic() + 6, results.append).run_groups([first, second])
    assert (results[0].state, results[-1].check.name) == (checks.State.TIMED_OUT, "endless")
    assert results[-1].state is checks.State.UNFINISHED
