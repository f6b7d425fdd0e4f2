"""The wheel and the sdist, built once for all the tests that need them.

Runs of pytest that follow each other can share them in the directory that RDMA_TEST_DIST names.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest

from support import ROOT, environment, run

PYTHONS = os.environ.get("RDMA_TEST_PYTHONS", sys.executable).split(":")
BARE = {name: value for name, value in environment().items() if name != "PYTHONPATH"}
TOOLS = BARE | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), BARE["PATH"]])}


def build(scratch):
    """What pip can install, from a repository of the working tree with a space in its path."""
    pytest.importorskip("ziglang", reason="the extra named dist is not installed")
    scratch = Path(os.environ.get("RDMA_TEST_DIST", scratch))
    clone, out = scratch / "a clone", scratch / "dist"
    if not out.exists():
        shutil.rmtree(clone, ignore_errors=True)  # of a build that failed
        shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "_build", "*.so", "__pycache__"))
        shutil.copy(ROOT / ".gitignore", clone)
        for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m all"):
            run("git", *command.split(), cwd=clone)
        run(clone / "scripts/dist", out, env=TOOLS)
    (wheel,), (sdist,) = out.glob("*.whl"), out.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}
