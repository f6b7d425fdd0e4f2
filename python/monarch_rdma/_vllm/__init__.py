"""The workers' side of the vLLM backend. Every vLLM process imports this file, so it only registers a name."""

from contextlib import suppress

BACKEND = "monarch_rdma"


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    try:
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    except ImportError:  # this vLLM has no such backends
        return
    with suppress(ValueError):  # it is registered already
        WeightTransferEngineFactory.register_engine(BACKEND, f"{__name__}.worker", "RDMAWeightTransferEngine")
