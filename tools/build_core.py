"""Builds the two native modules from bindings/: `python tools/build_core.py DIRECTORY`."""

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

MODULES = ("_core.abi3.so", "_hot.abi3.so")
"""gopy's, which has Go in it, and the hot path's, which has none."""

# Both include this as <Python.h>. A link and not a flag leads to the real one, so that Go can use its cache.
_PYTHON_H = '#define Py_LIMITED_API 0x030a0000\n#include "python/Python.h"\n'

# What gopy's functions need, in place of its helpers for Go objects.
_PRELUDE = """package main

// #include <Python.h>
// #include <stdbool.h>
// #include <stdlib.h>
import "C"

import (
	"unsafe"

	"monarch_rdma/bindings"
)

func main() {}

func boolPyToGo(b C.char) bool { return b != 0 }

"""

# Each is a file of gopy's or pybindgen's, a pattern that has to be found there, and what replaces it.
_PATCHES = {
    "core.go": [
        # The helpers are unused, need more than the stable ABI, and come with absolute paths.
        (r"(?s)\A.*?(?=^//export bindings_)", _PRELUDE),
        # Every call would release the GIL, from inside Go. Beside a busy thread that costs 5 ms to get
        # back, and at exit Python ends the thread there, under Go's frames. go.c releases it for waits.
        (r"^.*_saved_thread.*\n", ""),
    ],
    "build.py": [(r"^(mod\.add_function\(|add_checked\w+\(mod, '(?!bindings_)).*\n", "")],  # the helpers again
    "core.c": [(r"^typedef PyAsyncMethods.*\n", "")],  # unused, and not in the stable ABI
}


class BuildError(Exception):
    """The message says what the person building has to do."""


def build(directory: Path) -> None:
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
        (work / "Python.h").write_text(_PYTHON_H)
        (work / "python").symlink_to(include)
        _patch(work / "core.go")
        _patch(work / "build.py")
        run("go", "tool", "cgo", "-exportheader", "core_go.h", "--", "-I.", "core.go")
        run(sys.executable, "build.py")
        _patch(work / "core.c")

        shutil.copy(ROOT / "tools/monitor.c", work)
        (work / "exports.map").write_text("{ global: PyInit__core; bindings_*; local: *; };\n")
        link = f"-s -w '-extldflags=\"-Wl,--wrap=pthread_create,--version-script={work}/exports.map\"'"
        go_build = ("go", "build", "-trimpath", "-buildvcs=false", "-buildmode=c-shared")
        run(*go_build, f"-ldflags={link}", "-o", MODULES[0])

        # An exception of torch's passes through guard.c.
        flags = shlex.split("-O2 -fno-plt -s -Wall -shared -fPIC -fvisibility=hidden -fexceptions -I. -Ipython")
        sources = sorted((ROOT / "bindings/native").glob("*.c"))
        run(*shlex.split(compiler), *flags, *sources, "-ldl", "-lpthread", "-o", MODULES[1])

        directory.mkdir(parents=True, exist_ok=True)
        for name in MODULES:
            (directory / name).unlink(missing_ok=True)  # a running process may have the old one mapped
            shutil.move(work / name, directory / name)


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


def _patch(path: Path) -> None:
    text = path.read_text()
    for pattern, replacement in _PATCHES[path.name]:
        text, count = re.subn(pattern, replacement, text, flags=re.MULTILINE)
        if not count:
            raise BuildError(f"the generated {path.name} has changed: nothing in it matches {pattern}")
    path.write_text(text)


if __name__ == "__main__":
    try:
        build(Path(sys.argv[1]).resolve())
    except BuildError as error:
        sys.exit(str(error))
