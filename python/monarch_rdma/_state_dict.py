"""The handle to a whole model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from . import _native, _runtime
from ._buffer import RDMABuffer
from ._errors import BufferDroppedError
from ._future import Future
from ._handle import SpelledHandle, unpack_state
from ._model import transfers
from ._model.in_place import InPlace
from ._model.session import Session
from ._model.snapshots import Snapshots, check_snapshots
from ._model.source import Source
from ._model.update import Update, check_version
from ._native import from_base64
from ._signal import wait_for
from ._tensor import TensorBuffer


class StateDictBuffer(SpelledHandle, Mapping[str, TensorBuffer]):
    """A model's state as one handle, whose readers never see half of an update.

    The state is a module, an optimizer or another object with `state_dict` and `load_state_dict`;
    a tensor; a plain value; or mappings, lists and tuples of those. `dtype` serves floating-point
    tensors converted: all of them, or those that it maps from their keys. `snapshots=n` serves up to
    n read-only copies in host memory instead of the tensors, so that no update waits for a reader.

        weights = StateDictBuffer(model)  # in the trainer
        with weights.updating():
            optimizer.step()

        version = weights.read_into(other_model).get()  # in any holder
    """

    __slots__ = ("__weakref__", "_forks", "_handle", "_opened", "_tensors")
    _kinds = ("model",)

    def __init__(
        self, state_dict: Any, *, readonly: bool = False, dtype: Any = None, version: int = 0, snapshots: int = 0
    ) -> None:
        version, snapshots = check_version(version), check_snapshots(snapshots)
        source = Snapshots(state_dict, dtype, snapshots) if snapshots else InPlace(state_dict, dtype, bool(readonly))
        _runtime.check_backend(source.core)
        self._set(source.open(version))

    def _set(self, handle: bytes) -> None:
        self._opened = Session(handle)
        self._tensors: dict[str, TensorBuffer | None] | None = None  # each is made when it is first asked for
        super()._set(handle)

    def _session(self) -> Session:
        _runtime.core or _runtime.start()
        if self._opened.forks != _runtime.forks:
            self._opened = Session(self._handle)
        return self._opened

    @classmethod
    def merge(cls, handles: Iterable[StateDictBuffer]) -> StateDictBuffer:
        """The handles of several ranks as one model, read at one version across all of them."""
        parts = list(handles)
        if not parts or not all(isinstance(part, StateDictBuffer) for part in parts):
            raise ValueError("merge takes one StateDictBuffer or more")
        merged = cls.__new__(cls)
        merged._set(from_base64(_native.load().MergeModels([part._session().id for part in parts])))
        return merged

    def _table(self) -> dict[str, TensorBuffer | None]:
        if self._tensors is None:
            session = self._session()
            self._tensors = dict.fromkeys(session.core.ModelKeys(session.id))
        return self._tensors

    def __getitem__(self, key: str) -> TensorBuffer:
        """One tensor, as it lay when the handle was made. Its transfers take no notice of versions.

        With snapshots it is part of the first copy, and is dropped once a later version is copied.
        """
        table, session = self._table(), self._session()
        if (tensor := table[key]) is None:
            tensor = table[key] = TensorBuffer.from_bytes(
                from_base64(session.core.ModelTensor(session.id, key.encode()))
            )
        return tensor

    def __contains__(self, key: object) -> bool:
        return key in self._table()

    def __iter__(self) -> Iterator[str]:
        return iter(self._table())

    def __len__(self) -> int:
        return len(self._table())

    @property
    def version(self) -> int:
        """That of the last update to end, or to be copied; for a merged handle, on the rank that is furthest behind."""
        return self.wait(0).get()

    def wait(self, version: int, *, timeout: float | None = 60) -> Future[int]:
        """Resolves with the version once that is `version` or more."""
        session = self._session()
        return wait_for(session.core.AwaitVersion, session.id, version, timeout)

    def read_into(self, state_dict: Any, *, strict: bool = True, timeout: float = 60) -> Future[int]:
        """Starts filling a state with one version, and resolves with its number.

        An object is left as its `load_state_dict` would leave it. With `strict=False`, only the keys
        that both sides have are read. After a failure, the contents are undefined.
        """
        return transfers.read_into(self._session(), state_dict, bool(strict), timeout)

    def read(self, *, timeout: float = 60) -> Future[tuple[int, Any]]:
        """Starts reading the whole state into new CPU tensors, and resolves with the version and that state."""
        return transfers.read(self._session(), timeout)

    def write_from(self, state_dict: Any, *, strict: bool = True, timeout: float = 60) -> Future[int]:
        """Starts an update of the owner's tensors from afar, and resolves with the new version."""
        return transfers.write_from(self._session(), state_dict, bool(strict), timeout)

    def updating(self, state_dict: Any = None, *, version: int | None = None, timeout: float = 60) -> Update:
        """In the owner, surrounds whatever changes the state. The version then goes up by one, or to `version`.

        It waits for the reads in flight; those that outstay `timeout` start again. If the body raises,
        reads wait for the next update that does not. Objects are asked for their states again as it ends.
        Given a state dict, it also raises if a tensor is no longer the one that was exposed.

        With snapshots it waits only for its copy, and a failure leaves the last copy served. If none is
        free, the version is copied once one is, unless the next update comes first.
        """
        return Update(self._source, state_dict, version, timeout)

    def _source(self) -> Source:
        session = self._session()
        if not (own := session.core.OwnModel(session.id)):
            raise ValueError("updating() is for the owner, on its own handle; a holder updates with write_from()")
        if not isinstance(source := _runtime.exposed.get(own), Source):
            raise BufferDroppedError("cannot update a StateDictBuffer that has been dropped")
        return source

    def __getstate__(self) -> tuple[Any, ...]:
        if (spelled := _native.load().SpellModel(self._handle)) is None:
            return (2,)  # which releases that know only tensors refuse
        versions, writable = spelled
        return 1, tuple(RDMABuffer.from_bytes(from_base64(v)) for v in versions), dict(self), writable

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if not (handle := getattr(self, "_handle", b"")):
            versions, tensors, writable = unpack_state(state, 3)
            entries = [{"key": key, "handle": tensor.to_bytes()} for key, tensor in tensors.items()]
            handle = from_base64(_native.load().AssembleModel([v.to_bytes() for v in versions], entries, writable))
        self._set(handle)

    def __repr__(self) -> str:
        return f"<StateDictBuffer of {len(self)} tensors on {self.owner}>"

    __eq__, __hash__ = object.__eq__, object.__hash__  # a handle, though it is a mapping too
