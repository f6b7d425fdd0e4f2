"""Tiny models, each as transformers trains it and as vLLM serves it."""

import torch
import transformers

# No size is a multiple of three, so that FSDP2's shards are uneven, and vLLM pads the vocabulary.
_COMMON = {
    "vocab_size": 250,
    "hidden_size": 256,
    "intermediate_size": 320,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 128,
}
MODELS = {
    "llama": ("LlamaForCausalLM", {}),
    "qwen2-tied": ("Qwen2ForCausalLM", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "qwen3-moe": ("Qwen3MoeForCausalLM", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}),
    "mixtral": ("MixtralForCausalLM", {"num_local_experts": 4}),
}


def config_of(name):
    architecture, options = MODELS[name]
    return getattr(transformers, architecture).config_class(**_COMMON | options, architectures=[architecture])


def trained(name, version):
    """In float32. Every element differs from one version to the next, and is the same in every process."""
    model = getattr(transformers, MODELS[name][0])(config_of(name))
    generator = torch.Generator().manual_seed(version)
    for parameter in model.parameters():
        parameter.data.normal_(generator=generator)
    return model


def renamer(name):
    """vLLM knows Mixtral's experts only by the names in its first checkpoints."""
    if name != "mixtral":
        return lambda key: key
    return lambda key: key.replace("mlp", "block_sparse_moe").replace("gate_up_proj", "w13").replace("down_proj", "w2")


def engine_config(name, directory, tp, **options):
    from vllm.engine.arg_utils import EngineArgs

    config_of(name).save_pretrained(directory)
    fixed = {"dtype": "bfloat16", "skip_tokenizer_init": True, "enforce_eager": True}
    return EngineArgs(model=directory, tensor_parallel_size=tp, **fixed, **options).create_engine_config()


def join_engine(config, store, rank):
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    tp = config.parallel_config.tensor_parallel_size
    with set_current_vllm_config(config):
        distributed.destroy_model_parallel()  # whose groups depend on the model
        distributed.init_distributed_environment(tp, rank, f"file://{store}", rank, "gloo")
        distributed.initialize_model_parallel(tp)


def served(config):
    """This rank's part of vLLM's model, in bfloat16. It is full of NaNs, which show what a load has missed."""
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    config.compilation_config.static_forward_context.clear()  # which refuses a second layer of one name
    with set_default_torch_dtype(torch.bfloat16):
        model = initialize_model(config)
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    return model
