"""A worker that is healed from another goes on training exactly as that one does."""

import pytest

from monarch_rdma import StateDictBuffer
from states import one_route, picture

pytestmark = [pytest.mark.host_only, one_route]
torch = pytest.importorskip("torch", reason="torch is not installed")
transformers = pytest.importorskip("transformers", reason="transformers is not installed")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24, "vocab_size": 40}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
ARCHITECTURES = {
    "GPT2LMHeadModel": ({"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 40}, "AdamW"),
    "LlamaForCausalLM": (SMALL | {"num_key_value_heads": 1, "tie_word_embeddings": True}, "Adafactor"),
    "BertForMaskedLM": (SMALL, "Adam"),
    "T5ForConditionalGeneration": (T5 | {"vocab_size": 40}, "transformers' Adafactor"),
    "MixtralForCausalLM": (SMALL | {"num_key_value_heads": 2, "num_local_experts": 4}, "AdamW"),
    "MambaForCausalLM": ({"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4, "vocab_size": 40}, "RAdam"),
    "ViTForImageClassification": (SMALL | {"image_size": 8, "patch_size": 4}, "RMSprop"),
    "ResNetForImageClassification": ({"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}, "SGD"),
}


class Worker:
    def __init__(self, architecture, seed):
        torch.manual_seed(seed)
        (config, optimizer), kind = ARCHITECTURES[architecture], getattr(transformers, architecture)
        self.model = kind(kind.config_class(**config))
        if optimizer.startswith("transformers"):
            self.optimizer = transformers.Adafactor(self.model.parameters(), 0.01, relative_step=False)
        else:
            options = {"momentum": 0.9} if optimizer == "SGD" else {}
            self.optimizer = getattr(torch.optim, optimizer)(self.model.named_parameters(), 0.01, **options)
        self.scheduler = transformers.get_cosine_schedule_with_warmup(self.optimizer, 1, 10)
        self.state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler, "step": 0}

    def train(self, steps):
        for _ in range(steps):
            torch.manual_seed(self.state["step"])  # for the batch, and for dropout
            if self.model.main_input_name == "pixel_values":
                batch, labels = torch.randn(2, 3, 8, 8), torch.tensor([0, 1])
            else:
                batch = labels = torch.randint(40, (2, 6))
            self.optimizer.zero_grad()
            self.model(batch, labels=labels).loss.backward()
            self.optimizer.step()
            self.scheduler.step()
            self.state["step"] += 1


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_healed_worker_trains_bit_for_bit_like_the_healthy_one(owner, architecture):
    owner.start(
        """
        from test_torch_architectures import *
        healthy = Worker(architecture, 1)
        weights = StateDictBuffer(healthy.state)
        early = weights.to_bytes()
        with weights.updating(): healthy.train(2)
        early
        """,
        architecture=architecture,
    )
    try:
        healed = Worker(architecture, 2)
    finally:
        early = owner.finish()
    with StateDictBuffer.from_bytes(early) as weights:  # which was made before the optimizer had any state
        for version in (1, 2):
            assert (weights.read_into(healed.state).get(), picture(healed.state)) == (
                version,
                owner("picture(healthy.state)"),
            )
            before = picture(healed.model)
            owner("with weights.updating(): healthy.train(2)")
            healed.train(2)
            assert picture(healed.state) == owner("picture(healthy.state)") and picture(healed.model) != before
            healed.train(1)  # it strays, and is healed again, this time in place
