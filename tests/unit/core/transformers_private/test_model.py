import pytest
from torch import nn

from paceline._internal.core.transformers_private import model as private
from tests.support.versions import transformers_is_at_least


def test_a_llama_describes_itself():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, tie_word_embeddings=True, attn_implementation="eager"
    )
    model = transformers.LlamaForCausalLM(config)
    assert "LlamaDecoderLayer" in private.no_split_modules(model)
    assert "lm_head" in private.tp_plan(model) or not transformers_is_at_least("5")
    assert "lm_head.weight" in private.tied_weights_keys(model)
    assert private.attn_implementation(model.config) == "eager"


def test_a_mixture_names_its_experts():
    transformers = pytest.importorskip("transformers", minversion="5.27")
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    assert (
        private.ep_plan(transformers.MixtralForCausalLM(config))["model.layers.*.mlp.experts"] == "ep_dispatch_experts"
    )


def test_a_plain_module_has_nothing_to_say():
    model = nn.Linear(2, 2)
    assert not (private.no_split_modules(model) or private.tp_plan(model) or private.tied_weights_keys(model))
