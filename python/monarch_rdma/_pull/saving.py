"""Writes a version with the safetensors library, and puts the file in place once it is whole."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from .._errors import refuse
from .._terminal import printable, size
from .bar import REDRAW, bar
from .reading import Tensor, Version


def check(tensors: dict[str, Tensor]) -> None:
    """Refuses, by key, what the format cannot hold."""
    from safetensors import SafetensorError, TensorSpec

    problems = []
    for key, tensor in tensors.items():
        try:
            TensorSpec(dtype=tensor.dtype, shape=tensor.shape, data_ptr=tensor.address, data_len=tensor.size)
        except SafetensorError:
            problems.append(f"{printable(key)}: it has no dtype {tensor.dtype!r:.200}")
    if "__metadata__" in tensors:
        problems.append("__metadata__: it keeps this key for itself")
    refuse("safetensors cannot hold this model", problems)


class Destination:
    """A file, and a scratch folder beside it. That is made first, so that a bad path costs no transfer."""

    def __init__(self, name: str) -> None:
        self._name, self._path = name, os.path.realpath(name)

    def __enter__(self) -> Destination:
        try:
            umask = os.umask(0o077)
            os.umask(umask)
            self._mode = stat.S_IFREG | (0o666 & ~umask)
            with suppress(FileNotFoundError):
                self._mode = os.stat(self._path).st_mode
            if not stat.S_ISREG(self._mode) or self._name.endswith("/"):
                raise OSError("it is not a regular file")
            self._scratch = Path(tempfile.mkdtemp(".tmp", ".pull", os.path.dirname(self._path)))
        except OSError as error:
            raise OSError(f"cannot write {self._name!r}: {error.strerror or error}") from None
        return self

    def __exit__(self, *_: object) -> None:
        for _attempt in range(3):  # after Ctrl-C, the library may yet create its file, and rename it
            shutil.rmtree(self._scratch, ignore_errors=True)

    def save(self, version: Version) -> None:
        from safetensors import SafetensorError

        file, failures = self._scratch / "model", list[BaseException]()

        def write() -> None:
            try:
                _write(version, file, stat.S_IMODE(self._mode))
            except BaseException as error:  # such as a panic in the library
                failures.append(error)

        # The library's one call would hear no Ctrl-C, and show no progress.
        writer = threading.Thread(target=write, daemon=True)
        try:
            with bar("writing", version.size) as shown:
                writer.start()
                while writer.is_alive():
                    shown.update(min(self._written(), version.size) - shown.n)
                    writer.join(REDRAW)
                if failures:
                    raise failures[0]
                shown.update(version.size - shown.n)
            os.replace(file, self._path)
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            raise OSError(f"cannot write {size(version.size)} to {self._name!r}, which is unchanged: {cause}") from None

    def _written(self) -> int:
        """By blocks, since the library sets its file's length first."""
        try:
            return sum(file.stat().st_blocks * 512 for file in self._scratch.iterdir())
        except FileNotFoundError:  # it has just been renamed
            return 0


def _write(version: Version, file: Path, mode: int) -> None:
    from safetensors import TensorSpec, serialize_file

    specs = {
        key: TensorSpec(dtype=tensor.dtype, shape=tensor.shape, data_ptr=tensor.address, data_len=tensor.size)
        for key, tensor in version.tensors.items()
    }
    metadata = {"format": "pt", "version": str(version.number)}  # some loaders refuse metadata that names no format
    serialize_file(specs, file, metadata | ({"outline": version.outline} if version.outline else {}))
    with open(file, "rb+") as written:
        os.fsync(written)  # which is also where some file systems first say that they are full
    with suppress(PermissionError):  # from one that has no modes
        file.chmod(mode)
