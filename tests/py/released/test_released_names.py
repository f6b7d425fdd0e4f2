"""Whatever a released program could name, in Python, in Go or on the command line, is still there."""

import argparse
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import surface
from releases import COMMITS, RELEASES
from support import ROOT, environment, run

pytestmark = [pytest.mark.host_only, pytest.mark.timeout(900)]
each_release = pytest.mark.parametrize("release", RELEASES, ids=COMMITS)

HERE = Path(__file__).parent


def inspected(*wrapper):
    return json.loads(run(*wrapper, sys.executable, HERE / "surface.py").stdout)


@pytest.mark.builds
@each_release
def test_python_names_parameters_and_commands_are_kept(release):
    pytest.importorskip("ray", reason="ray is not installed")
    old, new = inspected(*release.wrapper), inspected()
    assert Path(old["file"]).is_relative_to(release.site)
    assert not Path(new["file"]).is_relative_to(release.site)
    assert {"monarch_rdma.RDMABuffer.read_into", "monarch_rdma.ray.register"} <= old["names"].keys()
    assert "monarch_rdma.torchft.RDMATransport(snapshot=)" in new["names"]
    assert "able to take bulk" in old["names"]["monarch-rdma bench --case"]["traits"]
    assert list(surface.breaks(old["names"], new["names"])) == []


def described(source):
    scope = {"__name__": "sample"}
    exec(f"class C{source}", scope)
    return dict(surface.describe_class("C", scope["C"]))


METHOD = ":\n def f(self, a, b=1, *, c=2): ..."


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        (METHOD, ":\n def f(self, /, a, b=1.0, c=2, d=3, *more): ...\n def g(self): ...", []),
        (METHOD, ": ...", ["C.f is gone"]),
        (METHOD, ":\n def f(self, x, b=1, *, c=2): ...", ["C.f: a is gone", "C.f: x is new and required"]),
        (METHOD, ":\n def f(self, a, /, b=1, *, c=2): ...", ["C.f: a has become POSITIONAL_ONLY"]),
        (METHOD, ":\n def f(self, a, *, b=1, c=2): ...", ["C.f: b has become KEYWORD_ONLY"]),
        (METHOD, ":\n def f(self, a, c=2, b=1): ...", ["C.f: b has moved"]),
        (METHOD, ":\n def f(self, a, b=1, *, c=3): ...", ["C.f: c no longer defaults to 2"]),
        (":\n p = property()", ":\n def p(self): ...", ["C.p: its kind was 'attribute', and is 'method'"]),
        (":\n def __getitem__(self, key): ...", ": ...", ["C.__getitem__ is gone"]),
        (": ...", ":\n __slots__ = ()", ["C is no longer weakly referenceable"]),
        ("(KeyError): ...", "(LookupError): ...", ["C is no longer subclass of KeyError"]),
    ],
)
def test_python_comparison_tells_a_break_from_an_addition(old, new, found):
    assert list(surface.breaks(described(old), described(new))) == found


def test_command_comparison_notices_a_lost_flag_and_a_lost_choice():
    old, new = argparse.ArgumentParser(), argparse.ArgumentParser()
    old.add_argument("--quick", action="store_true")
    old.add_argument("--case", choices=["a", "b"])
    new.add_argument("--case", choices=["a", "c"])
    found = surface.breaks(*(dict(surface.describe_parser("x", parser)) for parser in (old, new)))
    assert list(found) == ["x --quick is gone", "x --case is no longer able to take b"]


@each_release
def test_released_settings_and_their_variables_are_accepted_without_a_warning(release):
    names = sorted(set(re.findall(r"`(rdma_\w+)`", (release.source / "docs/settings.md").read_text())))
    assert len(names) >= 18
    program = f"import monarch_rdma; monarch_rdma.configure(**dict.fromkeys({names})); monarch_rdma.stats()"
    variables = environment(**dict.fromkeys(names, "")) | {"MONARCH_DEBUG_RDMA": "0"}
    for wrapper in (release.wrapper, ()):
        assert run(*wrapper, sys.executable, "-W", "error", "-c", program, env=variables).stderr == ""


def go_breaks(release, scratch, flags=""):
    """apidiff's list of incompatible changes. Its status is 0 whatever it finds."""
    apidiff = run("go", "tool", "-n", "apidiff", cwd=HERE / "apidiff").stdout.strip()
    for tree, name, more in ((release.source, "old", flags), (ROOT, "new", "")):
        variables = os.environ | {"GOFLAGS": f"-trimpath -buildvcs=false {more}"}
        run(apidiff, "-w", scratch / name, "monarch_rdma/pkg/rdma", cwd=tree, env=variables)
    return run(apidiff, "-incompatible", scratch / "old", scratch / "new").stdout.splitlines()


@pytest.mark.builds
@each_release
def test_go_api_is_kept(release, tmp_path):
    assert go_breaks(release, tmp_path) == []


@pytest.mark.builds
def test_go_comparison_notices_a_lost_method(tmp_path):
    release = RELEASES[0]
    (tmp_path / "more.go").write_text("package rdma\n\nfunc (*Manager) NeverReleased() {}\n")
    overlay = {"Replace": {str(release.source.resolve() / "pkg/rdma/more.go"): str(tmp_path / "more.go")}}
    (tmp_path / "overlay.json").write_text(json.dumps(overlay))
    assert "- (*Manager).NeverReleased: removed" in go_breaks(release, tmp_path, f"-overlay={tmp_path}/overlay.json")


@each_release
def test_released_go_examples_run_unchanged(release):
    with tempfile.TemporaryDirectory(dir=ROOT / "_build") as inside_the_module:
        for example in release.source.glob("pkg/rdma/example*_test.go"):
            shutil.copy(example, inside_the_module)
        assert "--- PASS: Example" in run("go", "test", "-trimpath", "-vet=off", "-v", cwd=inside_the_module).stdout
