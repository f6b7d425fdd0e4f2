"""vLLM's CPU worker, with torch in place of the compiled kernels that its build for GPUs lacks."""

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker as Worker  # noqa: F401 (vLLM imports it by name)


def cache(key, value, key_cache, value_cache, slots, *_, **__):
    used = (slots >= 0).nonzero().flatten()
    block, place = slots[used] // key_cache.shape[2], slots[used] % key_cache.shape[2]
    key_cache[block, :, place], value_cache[block, :, place] = key[used], value[used]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    """Causal attention, with no window, bias or cap."""
    starts = query_start_loc.tolist()
    for start, end, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        blocks = blocks[: -(-length // key_cache.shape[2])]
        keys, values = (each[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for each in (key_cache, value_cache))
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), keys, values, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def to_float8(output, tensor, scale, _):
    largest = torch.finfo(output.dtype).max
    output.copy_((tensor.float() / scale).clamp(-largest, largest))


torch.ops._C.init_cpu_memory_env = lambda nodes: None  # which only binds memory to NUMA nodes
torch.ops._C.static_scaled_fp8_quant = to_float8
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache = cache
_cpu_ops.cpu_attention_with_kv_cache = attend
