"""Builds the native module from bindings/: `python tools/build_core.py OUTPUT`."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class BuildError(Exception):
    """The message says what the person building has to do."""


def build(output: Path) -> None:
    include = Path(sysconfig.get_paths()["include"])
    compiler = _check_prerequisites(include)
    # gopy's output has to lie inside the module; the underscore hides it from ./...
    (ROOT / "_build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "_build", prefix="gopy") as scratch:
        work = Path(scratch)
        env = os.environ | {"CC": compiler, "CGO_ENABLED": "1", "GOWORK": "off"}

        def run(*command: str | Path, cwd: Path = work) -> None:
            done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
            if done.returncode:
                raise BuildError(f"{shlex.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")

        gopy = ("go", "tool", "gopy", "gen", "-no-make", "-dynamic-link", "-name", "core")
        run(*gopy, "-vm", sys.executable, "-output", work, "./bindings", cwd=ROOT)
        _adjust(work)
        shutil.copy(ROOT / "tools/limited_api.h", work / "Python.h")
        (work / "real").symlink_to(include)  # a flag instead would keep Go from using its cache
        for name in ("arguments.h", "monitor.c"):
            shutil.copy(ROOT / "tools" / name, work)
        (work / "exports.map").write_text("{ global: PyInit__core; local: *; };\n")
        run("go", "tool", "goimports", "-w", "core.go")
        run("go", "tool", "cgo", "-exportheader", "core_go.h", "--", "-I.", "core.go")
        run(sys.executable, "build.py")
        link = f"-s -w '-extldflags=\"-Wl,--wrap=pthread_create,--version-script={work}/exports.map\"'"
        go_build = ("go", "build", "-trimpath", "-buildvcs=false", "-buildmode=c-shared")
        run(*go_build, f"-ldflags={link}", "-o", "core.so")
        output.parent.mkdir(parents=True, exist_ok=True)
        output.unlink(missing_ok=True)  # a running process may have the old one mapped
        shutil.move(work / "core.so", output)


def _check_prerequisites(include: Path) -> str:
    """Returns the C compiler, or names everything that is missing."""
    if sys.platform != "linux":
        raise BuildError(f"monarch_rdma runs only on Linux, not on {sys.platform}")
    missing = []
    if not shutil.which("go"):
        missing.append("Go 1.26 or later, on the PATH (https://go.dev/dl/)")
    wanted = [os.environ["CC"]] if os.environ.get("CC", "").strip() else ["cc", "gcc", "clang"]
    compiler = next((c for c in wanted if shutil.which(shlex.split(c)[0])), "")
    if not compiler:
        missing.append(f"a C compiler: found none of {', '.join(wanted)} (apt install gcc)")
    if not (include / "Python.h").exists():
        missing.append(f"Python's headers: there is no Python.h in {include} (apt install python3-dev)")
    if missing:
        raise BuildError("building monarch_rdma needs:\n" + "\n".join(f"  - {what}" for what in missing))
    return compiler


def _adjust(work: Path) -> None:
    """Changes what gopy has no option for."""
    # Absolute paths and an rpath.
    _rewrite(work / "core.go", r"^#cgo .*\n", "")
    # gopy releases the GIL in every call, from inside Go. Beside a busy thread that costs
    # 5 ms to get it back, and at exit Python ends the thread there, under Go's frames.
    # So only the functions that wait release it, and they do so in C.
    _rewrite(work / "core.go", r"^.*_saved_thread.*\n", "")
    _rewrite(work / "build.py", r"^(add_checked.*'bindings_Wait.*)\)$", r"\1, unblock_threads=True)")
    # This check would run without the GIL, and no function here sets a Python error.
    _rewrite(work / "build.py", r"^.*write_error_check.*\n", "")
    _rewrite(work / "build.py", r"^(mod\.add_include\(.*)$", r"""\1; mod.add_include('"arguments.h"')""")
    # Helpers for Go objects, which nothing here uses.
    _rewrite(work / "build.py", r"^(mod\.add_function\(|add_checked\w+\(mod, '(?!bindings_)).*\n", "")
    _rewrite(work / "build.py", r"'bindings_(\w+)'(.*)\)$", r"'bindings_\1'\2, custom_name='\1')")


def _rewrite(path: Path, pattern: str, replacement: str) -> None:
    text, count = re.subn(pattern, replacement, path.read_text(), flags=re.MULTILINE)
    if not count:
        raise BuildError(f"gopy's {path.name} has changed: nothing in it matches {pattern}")
    path.write_text(text)


if __name__ == "__main__":
    try:
        build(Path(sys.argv[1]).resolve())
    except BuildError as error:
        sys.exit(str(error))
