"""What people run: the install, the benchmark and the examples."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, environment

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(600)]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_pip_install_in_a_fresh_environment_needs_nothing_else(tmp_path):
    clone, python = tmp_path / "a clone", tmp_path / "venv/bin/python"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "_build", "*.so", "__pycache__"))
    assert run(sys.executable, "-m", "venv", tmp_path / "venv").returncode == 0
    installed = run(python, "-m", "pip", "install", ".", cwd=clone)
    assert installed.returncode == 0, installed.stderr
    done = run(python, "-m", "monarch_rdma", "bench", "--quick", "--case", "bulk", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "torch is not installed" in done.stdout


@pytest.mark.parametrize(("hidden", "named"), [("go", "Go 1.26"), ("cc", "a C compiler"), ("headers", "Python.h")])
def test_build_names_what_is_missing(tmp_path, hidden, named):
    for tool in {"go", "cc"} - {hidden}:
        (tmp_path / tool).symlink_to(shutil.which(tool))
    source = f"""import runpy, sysconfig
if {hidden == "headers"}: sysconfig.get_paths = lambda: {{"include": "/nowhere"}}
runpy.run_path("tools/build_core.py", run_name="__main__")"""
    done = run(sys.executable, "-c", source, tmp_path / "out.so", cwd=ROOT, env={"PATH": str(tmp_path)})
    assert done.returncode == 1
    assert named in done.stderr
    assert done.stderr.count("\n  - ") == 1


def test_benchmark_measures_every_case_beside_its_ceiling():
    done = run(sys.executable, "-m", "monarch_rdma", "bench", "--quick", "--json", env=environment())
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)["results"]
    assert done.stderr.startswith("[1/")
    for route in ("memory", "tcp"):
        compared = [r for r in results if r["route"] == route and r["baseline"]]
        assert len(compared) >= 5
        assert all(r["value"] > 0 and r["baseline_value"] > 0 and r["ratio"] > 0 for r in compared)


def test_demo_runs_without_a_model_hub(tmp_path):
    pytest.importorskip("transformers", reason="transformers is not installed")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": os.fspath(tmp_path)}
    done = run(sys.executable, ROOT / "examples/weight_sync.py", env=environment() | offline)
    assert done.returncode == 0, done.stderr
    for shown in ("random weights", "over memory", "GB/s", "outputs are identical"):
        assert shown in done.stdout
