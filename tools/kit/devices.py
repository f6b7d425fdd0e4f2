"""Run as a program, prints what this host can use as one line of JSON."""

from __future__ import annotations

import json
from typing import Any


def find() -> dict[str, Any]:
    import torch

    import monarch_rdma

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {"torch": torch.__version__, "gpus": gpus, "ibverbs": monarch_rdma.is_ibverbs_available()}


if __name__ == "__main__":
    print(json.dumps(find()))
