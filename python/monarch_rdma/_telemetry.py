"""Reports to OpenTelemetry. It is imported only once the user's process has imported the SDK."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable

from opentelemetry import metrics, trace

from . import _native


def _observe(name: str, _: object) -> Iterable[metrics.Observation]:
    counts = _native.load().Stats()[name]
    return [metrics.Observation(value, {"transport": transport}) for transport, value in counts.items()]


_tracer, _meter = trace.get_tracer("monarch_rdma"), metrics.get_meter("monarch_rdma")
for _name, _unit in (("operations", "{operation}"), ("bytes", "By"), ("errors", "{operation}")):
    _meter.create_observable_counter(f"monarch_rdma.{_name}", [functools.partial(_observe, _name)], _unit)
_meter.create_observable_gauge(
    "monarch_rdma.buffers", [lambda _: [metrics.Observation(_native.load().Stats()["buffers"])]], "{buffer}"
)
_latency = _meter.create_histogram(
    "monarch_rdma.duration", "s", explicit_bucket_boundaries_advisory=[10 ** (step / 2) for step in range(-11, 5)]
)


def watch(name: str) -> Callable[[Exception | None, list[str]], None]:
    """Starts timing an operation. Returns what ends that, given its error and its routes."""
    started, start, context = time.time_ns(), time.perf_counter(), trace.set_span_in_context(trace.get_current_span())

    def end(error: Exception | None, transports: list[str]) -> None:
        seconds = time.perf_counter() - start
        transport = "+".join(transports) or "none"
        span = _tracer.start_span(f"monarch_rdma.{name}", context, start_time=started)
        span.set_attribute("transport", transport)
        if error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR, str(error))
        span.end()
        _latency.record(seconds, {"transport": transport})

    return end
