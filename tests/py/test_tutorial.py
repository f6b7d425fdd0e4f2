"""docs/tutorial.md as it is written: from a wheel and from a git URL, outside the checkout, on two hosts."""

import os
import re
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

import pytest

from distribution import BARE, build
from engines import needs
from snippets import snippets
from support import PATIENCE, ROOT, eventually, run

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(900), needs("torch", "safetensors", "tqdm")]


def lend_packages(venv):
    """Lets a venv find our packages, so that it downloads no gigabytes. It gets its own pip, or ours would be run."""
    borrowed = venv / "borrowed"
    borrowed.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search(r"monarch_rdma|^pip\b", entry.name):
            (borrowed / entry.name).symlink_to(entry)
    (next(venv.glob("lib/python*/site-packages")) / "borrowed.pth").write_text(str(borrowed))


class Terminal:
    """A command that goes on running."""

    def __init__(self, command, log, **options):
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, **options)

    def answers(self):
        """The model's answer at each version that has been printed."""
        printed = self.log.read_text()
        assert self.process.poll() is None, printed
        return set(re.findall(r"version (\d+) .*answers (\S+)\n", printed))

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture
def terminals():
    opened = []
    yield opened
    for terminal in opened:
        terminal.kill()


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_tutorial(kind, tmp_path, tmp_path_factory, two_hosts, terminals):
    source = build(tmp_path_factory.getbasetemp())[kind]
    blocks = {snippet.label: snippet for snippet in snippets(ROOT / "docs/tutorial.md")}
    assert len(blocks) == len(snippets(ROOT / "docs/tutorial.md"))
    for label in [label for label, snippet in blocks.items() if snippet.is_file]:
        (tmp_path / label).write_text(blocks.pop(label).text)
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    lend_packages(tmp_path / "env")
    variables = {name: value for name, value in BARE.items() if name != "MONARCH_RDMA_HOST"} | {
        "PATH": f"{Path(sys.executable).parent}:{BARE['PATH']}",
        "SOURCE": str(source),
    }
    options = {"cwd": tmp_path, "env": variables}
    run("bash", "-ec", blocks.pop("on each host").text, **options)
    assert list(tmp_path.glob("env/lib/python*/site-packages/monarch_rdma/_core*.so"))

    def command(label):
        host = two_hosts["AB".index(label.removeprefix("on host ")[0])]
        return [*host.wrapper, "bash", "-ec", f"source env/bin/activate\n{blocks.pop(label).text}"]

    def start(typed):
        terminals.append(Terminal(typed, tmp_path / f"{len(terminals)}.log", **options))
        return terminals[-1]

    def follow(trainer):
        """Waits for each engine to give two of this trainer's answers, and checks all that they have given."""
        eventually(lambda: all(len(engine.answers() & trainer.answers()) >= 2 for engine in engines))
        given = {answer for engine in engines for answer in engine.answers()}
        eventually(lambda: given <= earlier | trainer.answers())

    assert "memory" in run(*command("on host A, to check it"), **options).stdout
    train, earlier = command("on host A"), set()
    engines = [start(command("on host A, in a second terminal")), start(command("on host B"))]
    first = start(train)
    follow(first)
    assert "over memory" in engines[0].log.read_text()
    assert "over tcp" in engines[1].log.read_text()

    shown = run(*command("on host B, in a second terminal"), timeout=PATIENCE, **options).stdout
    assert "0.weight" in shown
    assert (tmp_path / "model.safetensors").stat().st_size > 4 << 20
    assert not blocks

    os.killpg(first.process.pid, signal.SIGSTOP)  # so that it prints no more
    earlier = first.answers()
    first.kill()
    follow(start(train))
