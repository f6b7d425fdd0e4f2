"""Reports to OpenTelemetry. It is imported only once the user's process has imported the SDK."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from opentelemetry import metrics, trace

from ._backend import stats

if TYPE_CHECKING:
    from ._future import Future

_TRANSPORTS = ("memory", "ibverbs", "tcp")  # in the order of a cell's bits
_SPANS = {"Read": "read", "Write": "write", "Submit": "submit", "SubmitVersioned": "submit"}


def _observe(name: str, _: object) -> Iterable[metrics.Observation]:
    return [metrics.Observation(value, {"transport": transport}) for transport, value in stats()[name].items()]


_tracer, _meter = trace.get_tracer("monarch_rdma"), metrics.get_meter("monarch_rdma")
for _name, _unit in (("operations", "{operation}"), ("bytes", "By"), ("errors", "{operation}")):
    _meter.create_observable_counter(f"monarch_rdma.{_name}", [functools.partial(_observe, _name)], _unit)
_meter.create_observable_gauge(
    "monarch_rdma.buffers", [lambda _: [metrics.Observation(stats()["buffers"])]], "{buffer}"
)
_latency = _meter.create_histogram(
    "monarch_rdma.duration", "s", explicit_bucket_boundaries_advisory=[10 ** (step / 2) for step in range(-11, 5)]
)


def watch(call: str, cell: Any) -> Callable[[Future[Any]], None] | None:
    """Starts timing a native call. Returns what ends that, for a call that moves bytes."""
    if call not in _SPANS:
        return None
    started, start, context = time.time_ns(), time.perf_counter(), trace.set_span_in_context(trace.get_current_span())

    def end(future: Future[Any]) -> None:
        seconds = time.perf_counter() - start
        transport = "+".join(name for bit, name in enumerate(_TRANSPORTS) if cell[1] >> bit & 1) or "none"
        span = _tracer.start_span(f"monarch_rdma.{_SPANS[call]}", context, start_time=started)
        span.set_attribute("transport", transport)
        if error := future._error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR, str(error))
        span.end()
        _latency.record(seconds, {"transport": transport})

    return end
