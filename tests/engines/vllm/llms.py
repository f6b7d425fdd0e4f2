"""Real vLLM engines on the CPU, and the checkpoints and sources that they are given."""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import requests
import torch
from models import config_of, trained
from safetensors.torch import save_file
from vllm.distributed.weight_transfer import ParamMeta, WeightSource, WeightTransferTrainerFactory

from monarch_rdma.vllm import RDMATrainerInitInfo

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = {
    "weight_transfer_config": {"backend": "monarch_rdma"},
    "worker_cls": "stand_ins.Worker",
    "dtype": "bfloat16",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": 1 << 26,
    "max_model_len": 128,
    "max_num_seqs": 2,
}
PROMPT = [3, 14, 15, 92, 65]


def make_llm(model, **options):
    """With its worker in this process."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    return LLM(str(model), skip_tokenizer_init=True, enable_prefix_caching=False, **OPTIONS | options)


def outcome(llm):
    """The tokens that it generates, and vLLM's own digest of each of its tensors."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, detokenize=False)
    (answer,) = llm.generate({"prompt_token_ids": PROMPT}, greedy, use_tqdm=False)
    return list(answer.outputs[0].token_ids), llm.collective_rpc("compute_weight_checksums")


class Client:
    """Drives the `llm` of a peer, through JSON as over HTTP."""

    def __init__(self, peer):
        self.peer = peer
        peer("from vllm.distributed.weight_transfer import LLMWeightSyncClient; import json")

    def __getattr__(self, method):
        call = f"LLMWeightSyncClient(llm).{method}(*json.loads(text))"
        return lambda *arguments: self.peer(call, text=json.dumps(arguments))


@contextlib.contextmanager
def serve(model, *arguments):
    """Runs `vllm serve`, and gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host=127.0.0.1", f"--port={port}", *arguments]
    for name, value in OPTIONS.items():
        text = value if isinstance(value, str) else json.dumps(value)
        command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={text}"))
    server = subprocess.Popen(command, env=os.environ | {"VLLM_SERVER_DEV_MODE": "1"}, start_new_session=True)
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 600
        while not _answers(url):
            assert server.poll() is None and time.monotonic() < deadline, "the server did not start"
            time.sleep(0.2)
        yield url
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _answers(url):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"{url}/health", timeout=60).ok


def tensors_of(name, version, float8=False):
    """As a checkpoint has them. With `float8`, each projection has its own scale, so vLLM requantizes fused ones."""
    tensors = {key: tensor.data for key, tensor in trained(name, version).named_parameters()}
    for key in [key for key in tensors if float8 and key.endswith("_proj.weight")]:
        tensors[f"{key}_scale"] = scale = tensors[key].abs().max() / 448
        tensors[key] = (tensors[key] / scale).to(torch.float8_e4m3fn)
    return tensors


def save(directory, name, version, float8=False):
    config = config_of(name)
    if float8:
        config.quantization_config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    config.save_pretrained(directory)
    save_file(tensors_of(name, version, float8), directory / "model.safetensors")
    return str(directory)


class Streamed(WeightSource):
    """Gives `tensors` one after another in the same memory, as a source that gathers them may."""

    def __init__(self, tensors):
        self.tensors = tensors

    @functools.cached_property
    def metadata(self):
        return [ParamMeta(key, tensor.dtype, tensor.shape) for key, tensor in self.tensors.items()]

    def iter_full(self):
        memory = torch.empty(max(tensor.nbytes for tensor in self.tensors.values()), dtype=torch.uint8)
        for key, tensor in self.tensors.items():
            yield key, memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def trainer(client, source, rank=0, **options):
    info = RDMATrainerInitInfo(rank=rank, **options)
    return WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)
