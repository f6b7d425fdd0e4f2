"""Each way to install, outside the checkout. RDMA_TEST_PYTHONS names the interpreters, between colons."""

import shutil
import sys
import zipfile

import pytest

import monarch_rdma
from distribution import BARE, PYTHONS, TOOLS, build
from support import ROOT, run

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(900)]


@pytest.fixture
def built(tmp_path_factory):
    return build(tmp_path_factory.getbasetemp())


@pytest.mark.builds
def test_wheel_is_small_typed_manylinux_and_abi3(built):
    wheel = built["wheel"]
    assert wheel.name.startswith(f"monarch_rdma-{monarch_rdma.__version__}-cp310-abi3-manylinux")
    assert "manylinux_2_17" in wheel.name
    assert wheel.stat().st_size < 10_000_000
    assert "monarch_rdma/py.typed" in zipfile.ZipFile(wheel).namelist()
    run("abi3audit", "--strict", wheel, env=TOOLS)


# test_tutorial.py installs from git.
INSTALLS = [*(("wheel", python) for python in PYTHONS), ("sdist", PYTHONS[-1])]


@pytest.mark.parametrize(("kind", "python"), INSTALLS, ids=[kind for kind, _ in INSTALLS])
def test_install_needs_nothing_else_and_transfers(built, tmp_path, python, kind):
    run(python, "-m", "venv", tmp_path, env=BARE)
    without_go = BARE | {"PATH": str(tmp_path / "bin")}
    pip = [tmp_path / "bin/python", "-m", "pip"]
    run(*pip, "install", "--no-cache-dir", built[kind], cwd=tmp_path, env=without_go if kind == "wheel" else BARE)
    done = run("monarch-rdma", "bench", "--quick", "--case", "bulk", "--case", "gpt2", cwd=tmp_path, env=without_go)
    assert "torch is not installed" in done.stdout
    assert done.stdout.count("256 MiB write") == 2


@pytest.mark.builds
def test_go_builds_for_arm64():
    pytest.importorskip("ziglang", reason="the extra named dist is not installed")
    cross = {"GOARCH": "arm64", "CGO_ENABLED": "1", "CC": "python-zig cc -target aarch64-linux-gnu.2.17"}
    run("go", "build", "./bindings", cwd=ROOT, env=TOOLS | cross)


@pytest.mark.parametrize(("hidden", "named"), [("go", "Go 1.26"), ("cc", "a C compiler"), ("headers", "Python.h")])
def test_build_names_what_is_missing(tmp_path, hidden, named):
    for tool in {"go", "cc"} - {hidden}:
        (tmp_path / tool).symlink_to(shutil.which(tool))
    source = f"""import runpy, sysconfig
if {hidden == "headers"}: sysconfig.get_paths = lambda: {{"include": "/nowhere"}}
runpy.run_path("tools/build_core.py", run_name="__main__")"""
    done = run(sys.executable, "-c", source, tmp_path / "out.so", cwd=ROOT, env={"PATH": str(tmp_path)}, status=1)
    assert named in done.stderr
    assert done.stderr.count("\n  - ") == 1
