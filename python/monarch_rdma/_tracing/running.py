"""Calls a loader under a recorder, and sees to it that no blank is left in the model."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from .._local.dtypes import dtype_named
from . import origins
from .attributes import Attributes
from .blank import Blank, blank
from .bypasses import Bypasses
from .dry import DryRun
from .operators import tensors_in
from .recorder import Recorder
from .records import Loader, Source, Step, Stop

_CPU = torch.device("cpu")
_VERSION_COUNTING = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)


@contextlib.contextmanager
def writing(targets: Sequence[Tensor]) -> Iterator[None]:
    """Lets a loader write to parameters, and to tensors that were made in inference mode."""
    with torch._C.DisableTorchFunction():
        inference = any(isinstance(target, Tensor) and target.is_inference() for target in targets)
    with torch.inference_mode() if inference else torch.no_grad():
        yield


def run(
    recorder: Recorder, loader: Loader, sources: Mapping[str, Source], real: Mapping[str, Tensor], plain: bool = False
) -> None:
    """Gives the loader every source, as a blank unless it is in `real`. `plain` blanks are ordinary empty tensors.

    It raises the loader's error, unless the recorder has stopped it.
    """
    attributes, dry, strays = Attributes(loader), isinstance(recorder, DryRun), Blank.strays
    failed = True
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(writing(recorder.memory.targets))
            weights = [
                (key, real[key] if key in real else _source(recorder, key, source, plain))
                for key, source in sources.items()
            ]
            if dry:
                stack.enter_context(torch._C._ExcludeDispatchKeyGuard(_VERSION_COUNTING))
                # torch.utils.swap_tensors refuses a tensor that has a weak reference.
                pins = [weakref.ref(tensor) for tensor in tensors_in(recorder.memory.targets) + attributes.tensors]
                stack.callback(pins.clear)
            with attributes.watching(), Bypasses(recorder), recorder:
                loader(weights)
            del weights
        failed = False
    except (Exception, Stop):
        if not recorder.stopped and Blank.strays == strays:
            raise
    finally:
        recorder.strayed = Blank.strays != strays
        recorder.stopped |= recorder.strayed
        with torch._C.DisableTorchFunction():
            _settle(recorder, attributes, failed)
    if not recorder.stopped:
        kept = _kept_keys(recorder)
        recorder.whole |= kept
        recorder.claimed |= kept


def _source(recorder: Recorder, key: str, source: Source, plain: bool) -> Tensor:
    dtype = dtype_named(source.dtype, False)
    tensor = torch.empty(source.shape, dtype=dtype, device=_CPU) if plain else blank(source.shape, None, dtype, _CPU)
    recorder.contents[tensor.untyped_storage()] = origins.of_source(key, dtype)
    return tensor


def _settle(recorder: Recorder, attributes: Attributes, failed: bool) -> None:
    """Records the tensors that the loader has assigned. It undoes those of a dry run, and any that hold no data."""
    changes, undone = attributes.changes(), []
    for change in changes:
        if not change.has_tensors:
            continue
        old, new = tensors_in(change.old), tensors_in(change.new)
        keys = {held.key for held in map(recorder.contents_of, new) if isinstance(held, origins.Origin)}
        recorder.whole |= keys
        parts = [[part for tensor in tensors for part in recorder.memory.parts_of(tensor)] for tensors in (new, old)]
        recorder.events.append(Step(parts[0], parts[1]))
        if keys or isinstance(recorder, DryRun):
            undone.append(change)
    if isinstance(recorder, DryRun):
        recorder.guessed |= bool(undone) and not failed
        if recorder.guessed or failed:  # Numbers may be made up too, and a real run will set them again.
            undone += [change for change in changes if change.in_module and not change.has_tensors]
    attributes.undo(undone)


def _kept_keys(recorder: Recorder) -> set[str]:
    """The keys of which the loader still holds something. Garbage is collected only if there seem to be some."""
    for generation in (0, 1, 2, None):
        keys = {held.key for held in recorder.contents.values() if isinstance(held, origins.Origin)}
        if not keys or generation is None:
            break
        gc.collect(generation)
    return keys
