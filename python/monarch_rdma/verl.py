"""monarch_rdma as a checkpoint engine of verl, which sends a trainer's weights to its rollout workers.

actor_rollout_ref.rollout.checkpoint_engine.backend=monarch_rdma
actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module=monarch_rdma.verl
"""

from __future__ import annotations

import asyncio
import itertools
import json
import math
from collections.abc import AsyncIterator, Iterable
from typing import Any, NamedTuple

try:
    import torch
    from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
except ImportError as _error:
    raise ImportError(f"monarch_rdma.verl needs verl, the extra named verl: {_error}") from _error

from . import BufferDroppedError, Future, RDMAAction, RDMABuffer, RDMAError, RDMASignal

__all__: list[str] = []  # verl finds the engine by its name

_FORMAT = 1  # of the buckets and their tables, in docs/formats.md
_MAX_BUCKET = 32 << 20  # each worker in the chain delays the next by one bucket, so they are kept small
_TABLE = 64 << 10  # for a bucket's table of contents, which is JSON
_TABLE_HEAD = 256  # the room in it for all but the pieces
_ALIGNMENT = 64  # of a piece, so that it can be viewed as any dtype


class _Piece(NamedTuple):
    """The `size` bytes from `start` of a tensor, which lie at `offset` in a bucket."""

    name: str
    dtype: str
    shape: list[int]
    start: int
    size: int
    offset: int


class _Peer(NamedTuple):
    """What a worker's neighbours know of it. Bucket n and its table lie in half n % 2 of their buffers."""

    tables: RDMABuffer
    buckets: RDMABuffer
    filled: RDMASignal
    """Counts its buckets. That tells the next worker what it can read, and the previous what it can overwrite."""


class _Link:
    """One worker's part in one update. Nothing in it is used for another, so no handle reaches stale bytes."""

    def __init__(self, size: int, device: torch.device, timeout: float) -> None:
        self._size, self._timeout = size, timeout
        self._tables = memoryview(bytearray(2 * _TABLE))
        self._buckets = torch.empty(2 * size, dtype=torch.uint8, device=device)
        self.own = _Peer(
            RDMABuffer(self._tables, readonly=True), RDMABuffer(self._buckets, readonly=True), RDMASignal()
        )
        self.previous: _Peer | None = None
        self.following: _Peer | None = None

    def drop(self) -> list[Future[None]]:
        """Whatever the neighbours wait for then fails, so a failure runs along the chain at once."""
        return [handle.drop(timeout=self._timeout) for handle in self.own]

    async def send(self, weights: Iterable[tuple[str, torch.Tensor]], step: int | None) -> None:
        number, used, room = 0, 0, _TABLE - _TABLE_HEAD
        pieces: list[_Piece] = []
        for name, tensor in weights:
            dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
            data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
            for start in range(0, len(data) or 1, self._size):
                part = data[start : start + self._size]
                piece = _Piece(name, str(tensor.dtype).removeprefix("torch."), [*tensor.shape], start, len(part), used)
                if (text := len(json.dumps(piece)) + len(", ")) > _TABLE - _TABLE_HEAD:
                    raise ValueError(f"the name of the weight {name[:100]!r} is too long")
                if used + len(part) > self._size or text > room:
                    await self._offer(number, {"step": step, "last": False, "pieces": pieces})
                    number, used, room, pieces = number + 1, 0, _TABLE - _TABLE_HEAD, []
                    await self._reached(self.following, number - 1)
                _half(self._buckets, number)[used : used + len(part)].copy_(part)
                pieces.append(piece._replace(offset=used))
                used, room = used + math.ceil(len(part) / _ALIGNMENT) * _ALIGNMENT, room - text
        await self._offer(number, {"step": step, "last": True, "pieces": pieces})
        await self._reached(self.following, number + 1)

    async def _offer(self, number: int, table: dict[str, Any]) -> None:
        _half(self._tables, number)[:] = json.dumps(table).encode().ljust(_TABLE)
        self._await_device()
        await RDMAAction().signal(self.own.filled).submit(timeout=self._timeout)

    async def receive(self, step: int | None) -> AsyncIterator[tuple[str, torch.Tensor]]:
        table, arriving = await self._start_reading(0, step)
        whole = self._buckets[:0]  # a tensor that is larger than a bucket, while it is put together
        for number in itertools.count():
            await arriving
            pieces, last = table["pieces"], table["last"]
            if not last:
                table, arriving = await self._start_reading(number + 1, step)
            for piece in pieces:
                dtype = getattr(torch, piece.dtype)
                data = _half(self._buckets, number)[piece.offset : piece.offset + piece.size]
                if (nbytes := math.prod(piece.shape) * dtype.itemsize) > piece.size:
                    whole = whole if piece.start else data.new_empty(nbytes)
                    whole[piece.start : piece.start + piece.size] = data
                    if piece.start + piece.size < nbytes:
                        continue
                    data, whole = whole, self._buckets[:0]
                yield piece.name, data.view(dtype).view(piece.shape)
            self._await_device()  # verl's copies out of the bucket do not block
            if last:
                await self._reached(self.following, number + 1)
                return

    async def _start_reading(self, number: int, step: int | None) -> tuple[dict[str, Any], Future[None]]:
        """The read, and the signal that passes its bucket on, need no event loop, which verl's adapters block."""
        assert self.previous is not None
        await self._reached(self.previous, number + 1)
        await self._reached(self.following, number - 1)
        await _half(self.previous.tables, number).read_into(_half(self._tables, number), timeout=self._timeout)
        table = json.loads(bytes(_half(self._tables, number)))
        if None not in (step, table["step"]) and step != table["step"]:
            raise RDMAError(f"asked for the weights of step {step}, but the trainer sends those of {table['step']}")
        table["pieces"] = [_Piece(*fields) for fields in table["pieces"]]
        action = RDMAAction()
        if used := max((piece.offset + piece.size for piece in table["pieces"]), default=0):
            action.read_remote(_half(self._buckets, number)[:used], _half(self.previous.buckets, number)[:used])
        return table, action.signal(self.own.filled).submit(timeout=self._timeout)

    async def _reached(self, peer: _Peer | None, count: int) -> None:
        if peer is not None and count > 0:
            try:
                await peer.filled.wait(count, timeout=self._timeout)
            except BufferDroppedError:
                raise BufferDroppedError(f"the update has failed in {peer.filled.owner}: see its error") from None

    def _await_device(self) -> None:
        if self._buckets.is_cuda:
            torch.cuda.synchronize(self._buckets.device)


def _half(memory: Any, number: int) -> Any:
    size = (memory.size() if isinstance(memory, RDMABuffer) else len(memory)) // 2
    return memory[number % 2 * size : (number % 2 + 1) * size]


class _Engine(CheckpointEngine):  # type: ignore[misc]
    """The trainer's first rank packs the weights into buckets, and each rollout worker reads them from the one before.

    `device` is where the buckets lie, and so the weights that are received. `timeout` bounds each wait for a neighbour.
    """

    def __init__(self, bucket_size: int, is_master: bool = False, device: str | None = None, timeout: float = 600):
        if bucket_size < _ALIGNMENT:
            raise ValueError(f"update_weights_bucket_megabytes has to be 1 or more, but gives {bucket_size} bytes")
        if not timeout > 0:
            raise ValueError(f"timeout has to be above zero, not {timeout}")
        self._size, self._timeout = min(bucket_size, _MAX_BUCKET) // _ALIGNMENT * _ALIGNMENT, timeout
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._link: _Link | None = None
        self._role: str | None = None  # from init_process_group until the update starts

    def prepare(self) -> dict[str, Any]:
        self.finalize()  # which verl skips after a failure
        self._link = _Link(self._size, self._device, self._timeout)
        return {"format": _FORMAT, "peer": self._link.own}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        if (formats := {worker["format"] for worker in metadata}) != {_FORMAT}:
            raise ValueError(
                f"this monarch_rdma has buckets of format {_FORMAT}, and the workers' have {sorted(formats)}: "
                "install the same release on every node"
            )
        chain = [worker["peer"] for worker in (metadata[0], *metadata[actor_wg_world_size:])]
        if len(sizes := {peer.buckets.size() // 2 for peer in chain}) > 1:
            raise ValueError(f"the workers' buckets differ in size: {sorted(sizes)} bytes")
        following, others = [*chain[1:], None], actor_wg_world_size - 1
        return (
            {"role": ["send"] + ["gather"] * others, "following": following[:1] + [None] * others},
            {"role": ["receive"] * rollout_world_size, "previous": chain[:-1], "following": following[1:]},
        )

    def init_process_group(self, role: str, previous: _Peer | None = None, following: _Peer | None = None) -> None:
        if self._link is None:
            raise RuntimeError("init_process_group has to follow prepare")
        self._role, self._link.previous, self._link.following = role, previous, following

    def finalize(self) -> None:
        link, self._link, self._role = self._link, None, None
        for dropping in link.drop() if link else ():
            dropping.get()

    def _begin(self, *roles: str) -> tuple[_Link, str]:
        role, self._role = self._role, None
        if self._link is None or role is None or role not in roles:
            raise RuntimeError(f"this worker is not set up to {roles[0]}: each update needs its own process group")
        return self._link, role

    async def send_weights(self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None) -> None:
        link, role = self._begin("send", "gather")
        stream = iter(weights)
        try:
            if role == "send":
                await link.send(stream, global_steps)
            else:
                link.drop()  # nobody reads from this rank
        except BaseException:
            link.drop()
            raise
        finally:
            for _ in stream:  # each weight may be a collective, in which the other ranks would wait for us
                pass

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, torch.Tensor]]:
        """As from verl's own engines, a tensor is valid only until the next is asked for."""
        link, _ = self._begin("receive")

        def give_up(task: asyncio.Task[Any]) -> None:
            if task.cancelled() or task.exception():
                link.drop()

        # If our consumer raises, its traceback keeps this generator suspended, and nothing is thrown into it.
        consumer = asyncio.current_task()
        assert consumer is not None
        consumer.add_done_callback(give_up)
        try:
            async for named in link.receive(global_steps):
                yield named
        except BaseException:
            link.drop()
            raise
        finally:
            consumer.remove_done_callback(give_up)


CheckpointEngineRegistry.register("monarch_rdma")(_Engine)
