"""The released commits, built from this repository's history and kept in _build/released."""

import functools
import os
import sys
import tempfile
from pathlib import Path

from support import ROOT, environment, run

# To put a release under the net, add its commit here.
COMMITS = [
    "d096f75",
]


def _cached(path, make):
    """Calls `make` with an empty directory, which becomes `path` only if it succeeds."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            (made := Path(scratch, "made")).mkdir()
            make(made)
            made.rename(path)
    return path


class Release:
    def __init__(self, commit):
        self.commit, self._cache = commit, ROOT / "_build/released" / commit

    @functools.cached_property
    def source(self):
        """The commit's files. A shallow clone needs `git fetch --unshallow` first."""

        def unpack(into):
            run("git", "archive", "--output", into.parent / "source.tar", self.commit, cwd=ROOT)
            run("tar", "-xf", into.parent / "source.tar", "-C", into)

        return _cached(self._cache / "source", unpack)

    @functools.cached_property
    def site(self):
        """The directory that its package is installed in."""
        pip = [sys.executable, "-m", "pip", "install", "--no-deps"]
        return _cached(self._cache / "site", lambda into: run(*pip, "--target", into, self.source, env=os.environ))

    @property
    def wrapper(self):
        """Before a Python command, makes it import this release instead of today's package."""
        return ["env", f"PYTHONPATH={self.site}{os.pathsep}{environment()['PYTHONPATH']}"]


RELEASES = [Release(commit) for commit in COMMITS]

if __name__ == "__main__":
    for release in RELEASES:
        print(f"{release.commit} is built in {release.site}")
