import pytest

pytestmark = pytest.mark.host_only

SDK = """
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

reader, spans, tracing = InMemoryMetricReader(), InMemorySpanExporter(), TracerProvider()
tracing.add_span_processor(SimpleSpanProcessor(spans))
trace.set_tracer_provider(tracing)
metrics.set_meter_provider(MeterProvider([reader]))

def points(transport):
    (resource,) = reader.get_metrics_data().resource_metrics
    return {
        metric.name: getattr(point, "count", None) or point.value
        for scope in resource.scope_metrics if scope.scope.name == "monarch_rdma"
        for metric in scope.metrics for point in metric.data.data_points
        if point.attributes.get("transport") == transport
    }
"""


def test_counts_latency_and_spans_reach_opentelemetry(route, owner, spawn):
    pytest.importorskip("opentelemetry.sdk", reason="opentelemetry-sdk is not installed")
    holder, source = (
        spawn(route),
        """
        with trace.get_tracer("user").start_as_current_span("step") as step:
            RDMAAction().read_remote(bytearray(b.size()), b).submit().get()
        b.write_from(b"abc").get()
        b.drop().get()
        b.read_into(bytearray(b.size())).exception()
        eventually(lambda: len(spans.get_finished_spans()) == 4)
        {s.name: (dict(s.attributes), s.status.is_ok, s.parent == step.context) for s in spans.get_finished_spans()}
    """,
    )
    holder(SDK)
    seen = holder(source, b=owner.expose(1_000_000))
    assert seen["monarch_rdma.submit"] == ({"transport": route}, True, True)
    assert seen["monarch_rdma.write"] == ({"transport": route}, True, False)
    assert seen["monarch_rdma.read"] == ({"transport": route, "error.type": "BufferDroppedError"}, False, False)
    expected = {"operations": 2, "bytes": 1_000_003, "errors": 1, "duration": 3}
    assert holder("points(route)", route=route) == {f"monarch_rdma.{name}": n for name, n in expected.items()}


def test_nothing_of_it_is_loaded_unless_the_user_has(route, owner, spawn):
    source = "read(b); [name for name in sys.modules if 'telemetry' in name]"
    assert spawn(route)(source, b=owner.expose(8)) == []
