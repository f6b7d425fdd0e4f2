"""The handle to a whole model."""

from __future__ import annotations

import itertools
from _thread import get_ident
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from . import _runtime, _shards
from ._action import RDMAAction
from ._buffer import RDMABuffer
from ._errors import BufferDroppedError, RDMAError, UnsupportedTypeError, checked, checked_text
from ._future import Future, begin
from ._handle import FORMAT, Handle, unpack_state
from ._memory import is_instance
from ._signal import wait_for
from ._source import Source, identity
from ._strided import dtype_name
from ._tensor import TensorBuffer

_updates = itertools.count(1)


class StateDictBuffer(Handle, Mapping[str, TensorBuffer]):
    """A model's tensors as one handle, whose readers never see half of an update.

    weights = StateDictBuffer(model.state_dict())  # in the trainer
    with weights.updating():
        optimizer.step()

    version = weights.read_into(other.state_dict()).get()  # in any holder
    """

    __slots__ = ("_tensors", "_versions", "_writable")

    def __init__(self, state_dict: Mapping[str, Any], *, readonly: bool = False, dtype: Any = None) -> None:
        core, source = _runtime.core or _runtime.start(), Source(_check_entries(state_dict), dtype)
        self._writable = not readonly and not source.converted
        self._tensors: dict[str, TensorBuffer] = {}
        self._versions: tuple[RDMABuffer, ...] = ()
        exposed: dict[int, TensorBuffer] = {}
        try:
            for key, tensor in source.served.items():
                if id(tensor) not in exposed:
                    remote = TensorBuffer.__new__(TensorBuffer)
                    remote._expose(tensor, readonly, immutable=not self._writable, stacklevel=4)
                    exposed[id(tensor)] = remote._with(remote.shape, remote._shards)
                self._tensors[key] = exposed[id(tensor)]
            buffer_id, handle = checked_text(core, core.NewVersions(bool(readonly))).split()
        except BaseException:
            self.drop().get()
            raise
        _runtime.exposed[buffer_id] = source
        self._versions = (RDMABuffer.from_bytes(bytes.fromhex(handle)),)

    @classmethod
    def merge(cls, handles: Iterable[StateDictBuffer]) -> StateDictBuffer:
        """The handles of several ranks as one model, read at one version across all of them."""
        parts = list(handles)
        if not parts or not all(isinstance(part, StateDictBuffer) for part in parts):
            raise ValueError("merge takes one StateDictBuffer or more")
        by_key: dict[str, list[TensorBuffer]] = {}
        for part in parts:
            for key, remote in part.items():
                by_key.setdefault(key, []).append(remote)
        tensors, problems = {}, []
        for key, remotes in by_key.items():
            shards = tuple({(s.buffer._handle, *s[1:]): s for remote in remotes for s in remote._shards}.values())
            if len(kinds := {f"{remote._dtype}{list(remote.shape)}" for remote in remotes}) > 1:
                problems.append(f"{key}: the ranks have {' and '.join(sorted(kinds))}")
            elif _shards.overlap(shards):
                problems.append(f"{key}: the ranks' shards overlap without being the same")
            tensors[key] = remotes[0]._with(remotes[0].shape, shards)
        _refuse("cannot merge", problems)
        versions = tuple({v._handle: v for part in parts for v in part._versions}.values())
        merged = cls.__new__(cls)
        merged.__setstate__((FORMAT, versions, tensors, all(part._writable for part in parts)))
        return merged

    def __getitem__(self, key: str) -> TensorBuffer:
        """One tensor, whose transfers take no notice of versions."""
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def version(self) -> int:
        """How many updates have ended; for a merged handle, on the rank that is furthest behind."""
        return self.wait(0).get()

    def wait(self, version: int, *, timeout: float | None = 60) -> Future[int]:
        """Resolves with the version once that is `version` or more."""
        return wait_for(self._versions, version, timeout)

    def read_into(self, state_dict: Mapping[str, Any], *, strict: bool = True, timeout: float = 60) -> Future[int]:
        """Starts filling a state dict with one version, and resolves with its number.

        With `strict=False`, it reads the keys that both sides have. After a failure, the contents are undefined.
        """
        return self._action(True, state_dict, strict)._submit_versioned(False, self._versions, timeout)

    def write_from(self, state_dict: Mapping[str, Any], *, timeout: float = 60) -> Future[int]:
        """Starts an update from afar, and resolves with the new version."""
        if not self._writable:
            raise ValueError("cannot write to a StateDictBuffer that is read-only, or serves a converted copy")
        return self._action(False, state_dict, True)._submit_versioned(True, self._versions, timeout)

    def _action(self, read: bool, state_dict: Mapping[str, Any], strict: bool) -> RDMAAction:
        _check_mapping(state_dict)
        shared = {key: state_dict[key] for key in self if key in state_dict}
        problems = _entry_problems(shared)
        if strict:
            problems += [f"{key}: missing here" for key in self if key not in shared]
            problems += [f"{key}: missing in the owner" for key in state_dict if key not in shared]
        for key, tensor in shared.items():
            remote = self._tensors[key]
            if problems and not _is_tensor(tensor):
                continue
            if tensor.shape != remote._shape:
                problems.append(f"{key}: shape {tuple(tensor.shape)} here, {remote.shape} in the owner")
            if dtype_name(tensor.dtype) != remote._dtype:
                problems.append(f"{key}: dtype {dtype_name(tensor.dtype)} here, {remote._dtype} in the owner")
        _refuse("the state dicts do not match", problems)

        # A tied destination is filled once: by its last key, as load_state_dict leaves it.
        def destination(key: str) -> object:
            return identity(shared[key]) if read else tuple(s.buffer._handle for s in self._tensors[key]._shards)

        action = RDMAAction()
        for key in {destination(key): key for key in shared}.values():
            try:
                action._add_tensor(read, self._tensors[key], shared[key])
            except ValueError as error:
                problems.append(f"{key}: {error}")
        _refuse("cannot transfer the state dict", problems)
        return action

    @contextmanager
    def updating(self, state_dict: Mapping[str, Any] | None = None, *, timeout: float = 60) -> Iterator[None]:
        """In the owner, surrounds whatever changes the tensors. The version then goes up by one.

        It waits for the reads in flight; those that outstay `timeout` start again. If the body raises,
        reads wait for the next update that does not. Given the model's state dict, it also raises
        if a tensor is no longer the one that was exposed.
        """
        core, update = _runtime.core or _runtime.start(), next(_updates)
        source, handle = self._source(), self._versions[0]._handle
        if source.updater == get_ident():
            raise RDMAError("updating() is not reentrant, and this thread is already inside it")
        if state_dict is not None:
            _refuse("tensors have moved since they were exposed", source.moved(state_dict))
        complete = False
        try:
            ready: Future[None] = begin(core, core.StartUpdate, timeout, (id(handle), update))
            ready.get()
            try:
                source.updater = get_ident()
                checked(core, core.BeginUpdate(update))
                yield
            finally:
                source.updater = None
            _refuse("tensors moved during the update", source.moved(state_dict))
            source.refresh()
            complete = True
        finally:
            if core is _runtime.core:  # not in a child forked by the body
                core.EndUpdate(update, complete)

    def _source(self) -> Source:
        core = _runtime.core or _runtime.start()
        buffer_id = checked_text(core, core.OwnID(id(self._versions[0]._handle)))
        if len(self._versions) > 1 or buffer_id == "0":
            raise ValueError("updating() is for the owner, on its own handle; a holder updates with write_from()")
        source = _runtime.exposed.get(buffer_id)
        if not isinstance(source, Source):
            raise BufferDroppedError("cannot update a StateDictBuffer that has been dropped")
        return source

    def _buffers(self) -> Sequence[RDMABuffer]:
        buffers = (*self._versions, *(buffer for remote in self._tensors.values() for buffer in remote._buffers()))
        return list({buffer._handle: buffer for buffer in buffers}.values())

    def _one_per_owner(self) -> Iterable[RDMABuffer]:
        return {buffer.owner: buffer for buffer in self._versions}.values()

    def __getstate__(self) -> tuple[Any, ...]:
        return FORMAT, self._versions, self._tensors, self._writable

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._versions, self._tensors, self._writable = unpack_state(state)

    def __repr__(self) -> str:
        return f"<StateDictBuffer of {len(self)} tensors on {self.owner}>"

    __eq__, __hash__ = object.__eq__, object.__hash__  # a handle, though it is a mapping too


def _is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor") or is_instance(value, "numpy", "ndarray")


def _check_mapping(state_dict: object) -> None:
    if not isinstance(state_dict, Mapping):
        raise UnsupportedTypeError(
            f"expected a state dict, such as model.state_dict(), not {type(state_dict).__name__}"
        )


def _entry_problems(state_dict: Mapping[str, Any]) -> list[str]:
    problems = []
    for key, value in state_dict.items():
        if not isinstance(key, str):
            problems.append(f"{key!r}: a key has to be a string")
        elif key.rpartition(".")[2] == "_extra_state":
            problems.append(f"{key}: a copy cannot restore extra state")
        elif not _is_tensor(value):
            problems.append(f"{key}: not a tensor but {type(value).__name__}")
    return problems


def _check_entries(state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    _check_mapping(state_dict)
    _refuse("cannot expose the state dict", _entry_problems(state_dict) or Source.problems(state_dict))
    return state_dict


def _refuse(what: str, problems: list[str]) -> None:
    if problems:
        raise ValueError(f"{what}:\n  " + "\n  ".join(problems))
