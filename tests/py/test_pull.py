"""`monarch-rdma pull`: the file has one version's bytes, or else is as it was."""

import fcntl
import json
import os
import pty
import signal
import stat
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import numpy as np
import pytest

from commands import COMMAND, SPELLED, UNRULY, command, saved, seen
from monarch_rdma import StateDictBuffer, TensorShard, publish
from monarch_rdma._pull.saving import Destination
from support import MIB, PATIENCE, environment, pattern, run

pytestmark = pytest.mark.host_only
pytest.importorskip("safetensors", "0.8", reason="safetensors 0.8 is not installed")
pytest.importorskip("tqdm", reason="tqdm is not installed")


@pytest.fixture(autouse=True)
def _children_hear_ctrl_c():
    """A shell's background job ignores SIGINT, and passes that on unless it has a handler."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights"


@pytest.fixture
def file(tmp_path):
    """It exists already, and nothing may be left beside it."""
    (file := tmp_path / "out/model.safetensors").parent.mkdir()
    file.write_bytes(b"old")
    yield file
    assert list(file.parent.iterdir()) == [file]


@pytest.fixture
def weights(path):
    with StateDictBuffer({"w": np.frombuffer(pattern(MIB), "uint8")}) as weights:
        publish(weights, path)
        yield weights


def start(*arguments, **options):
    return subprocess.Popen(arguments, env=environment(), **{"stderr": subprocess.PIPE} | options)


def after(source):
    """The command, in an interpreter that has first run that."""
    return [sys.executable, "-c", f"{source}\nimport runpy; runpy.run_module('monarch_rdma', run_name='__main__')"]


def test_a_module_loads_from_the_file_bit_for_bit_in_every_dtype(path, file):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    from safetensors.torch import load_file

    def build():
        module = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9))
        module[2].weight = module[0].weight
        return module.bfloat16()

    def raw(tensor):
        return tensor.dtype, tensor.shape, tensor.contiguous().view(-1).view(torch.uint8).tolist()

    names = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 complex64 int64 int32 int16 int8 uint8 uint16"
    others = {name: torch.frombuffer(pattern(48), dtype=getattr(torch, name)) for name in names.split()}
    others |= {"bool": torch.tensor([True, False]), "empty": torch.zeros(0, 3), "strided": torch.rand(5, 7).t()[::2]}
    module, copy = build(), build()
    with StateDictBuffer({"module": module, **others}, version=12, snapshots=1) as weights:
        publish(weights, path)
        without_either = after("import sys; sys.modules['torch'] = sys.modules['numpy'] = None")
        assert run(*without_either, "pull", path, file).stdout.startswith(f"saved version 12 in {file}: 24 tensors")
    loaded = load_file(file)
    assert {key: raw(loaded.pop(key)) for key in others} == {key: raw(tensor) for key, tensor in others.items()}
    copy.load_state_dict({key.removeprefix("module."): tensor for key, tensor in loaded.items()})
    assert list(map(raw, copy.state_dict().values())) == list(map(raw, module.state_dict().values()))
    assert saved(file)[0]["version"] == "12"


def test_merged_ranks_give_whole_tensors_and_plain_values_go_in_the_metadata(path, file):
    whole = np.frombuffer(pattern(4 * 6 * 4), "int32").reshape(4, 6)
    parts = [TensorShard(whole[:, 3 * rank : 3 * rank + 3].copy(), (4, 6), (0, 3 * rank)) for rank in range(2)]
    states = [{"model": {"w": part}, "step": 3, UNRULY: rank} for rank, part in enumerate(parts)]
    with StateDictBuffer(states[0]) as first, StateDictBuffer(states[1]) as second:
        publish(StateDictBuffer.merge([first, second]), path)
        file.chmod(0o640)
        assert "different plain values" in command("pull", path, file, route="tcp").stderr
    metadata, tensors = saved(file)
    assert tensors == {"model.w": ("I32", [4, 6], whole.tobytes())}
    model = ["dict", [["w", ["tensor"]]]]
    assert json.loads(metadata["outline"]) == ["dict", [["model", model], ["step", 3], [UNRULY, 0]]]
    assert stat.S_IMODE(file.stat().st_mode) == 0o640


def test_it_waits_for_an_update_that_changes_the_keys_and_draws_a_bar_on_a_terminal(path, file):
    class Growing(dict):
        def state_dict(self):
            return dict(self)

        def load_state_dict(self, state):
            self.update(state)

    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with StateDictBuffer(state := Growing(a=np.zeros(4, "uint8"))) as weights:
        publish(weights, path)
        with weights.updating():
            process = start(*COMMAND, "pull", path, file, stderr=terminal)
            os.close(terminal)
            seen(path, lambda found: found["ranks"][0]["waiting_readers"])
            state["a"][:], state["b"] = 1, np.full(2, 2, "uint8")
        drawn = b""
        with suppress(OSError), open(screen, "rb", 0) as output:  # a terminal ends with an error
            while more := output.read(4096):
                drawn += more
        assert process.wait() == 0
    assert saved(file) == ({"format": "pt", "version": "1"}, {"a": ("U8", [4], b"\1" * 4), "b": ("U8", [2], b"\2" * 2)})
    assert b"reading: 100%" in drawn
    assert b"writing: 100%" in drawn


def test_ctrl_c_during_the_read_leaves_the_file_and_the_gate(path, file, weights):
    with weights.updating(), start(*COMMAND, "pull", path, file) as process:
        seen(path, lambda found: found["ranks"][0]["waiting_readers"])
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read(), process.wait()) == (b"", 130)
        seen(path, lambda found: not found["ranks"][0]["waiting_readers"])
    assert file.read_bytes() == b"old"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_write_leaves_the_file(path, file, weights, number):
    slow_write = after(f"""import os, safetensors
def write(specs, *_):
    os.kill(os.getpid(), {number})
    for _ in range(100_000):
        safetensors.serialize(specs)
safetensors.serialize_file = write""")
    assert not run(*slow_write, "pull", path, file, status=128 + number, timeout=PATIENCE).stderr
    assert file.read_bytes() == b"old"


def test_a_full_disk_is_named_and_leaves_the_file(path, tmp_path, weights):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("making a mount namespace needs root")
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=64k none "$0" && cd "$0" && echo old >model && ! "$@" && ls -A && cat model'
    done = command("pull", path, "model", wrapper=["unshare", "--mount", "sh", "-c", script, disk])
    assert done.stdout == "model\nold\n"
    assert "cannot write 1.0 MiB to 'model', which is unchanged" in done.stderr
    assert "No space left on device" in done.stderr


def test_what_the_format_cannot_hold_is_refused_by_key(path, file):
    state = {UNRULY: np.zeros(1, "complex128"), "big": np.zeros(1, ">f4"), "__metadata__": np.zeros(1)}
    with StateDictBuffer(state) as weights:
        publish(weights, path)
        lines = command("pull", path, file, status=1).stderr.splitlines()
    assert lines[1:3] == [f"  {SPELLED}: it has no dtype 'complex128'", "  big: it has no dtype '>f4'"]
    assert lines[3].startswith("  __metadata__: ")
    assert file.read_bytes() == b"old"


def test_a_frozen_or_dead_owner_is_named(path, file, spawn):
    owner = spawn()
    owner("publish(weights := StateDictBuffer({'step': 1}), path)", path=path)
    owner.freeze()
    assert "an owner is frozen" in command("pull", path, file, "--timeout", "0.1", status=1).stderr
    owner.kill()
    assert "it has exited" in command("pull", path, file, status=1).stderr
    assert file.read_bytes() == b"old"


def test_a_bad_destination_or_a_missing_extra_is_named(path, file, weights):
    for bad, cause in ((file.parent, "it is not a regular file"), (file.parent / "no/model", "No such file")):
        with pytest.raises(OSError, match=f"cannot write '{bad}': {cause}"), Destination(str(bad)):
            pass
    assert "is the published handle" in command("pull", path, path, status=1).stderr
    done = run(*after("import sys; sys.modules['safetensors'] = None"), "pull", path, file, status=1)
    assert done.stderr.endswith("pip install 'monarch_rdma[safetensors]'\n")
