"""Tiny transformers models with any head, and padded batches for them."""

import torch
import transformers

LENGTH = 16
_SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "pad_token_id": 0}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}


def model_of(kind="llama", head="CausalLM", **changes):
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _HEADS | changes, classifier_dropout=0.0)
    config.update({name: 0.0 for name, value in vars(config).items() if "drop" in name and isinstance(value, float)})
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).train()


def batch_of(head="CausalLM", side="right"):
    """Without a head it has no labels."""
    mask = (torch.arange(LENGTH) < torch.tensor([[16], [13], [10], [6]])).long()
    mask = mask.flip(1) if side == "left" else mask
    tokens = torch.randint(3, 32, mask.shape, generator=torch.Generator().manual_seed(1)) * mask
    labels = {
        "CausalLM": {
            "labels": tokens.masked_fill(mask * mask.roll(1, 1) == 0, -100).index_fill(1, torch.tensor(0), -100)
        },
        "TokenClassification": {"labels": (tokens % 2).masked_fill(mask == 0, -100)},
        "SequenceClassification": {"labels": torch.tensor([0, 1, 1, 0])},
        "QuestionAnswering": {
            "start_positions": torch.tensor([9, 1, 5, 2]),
            "end_positions": torch.tensor([14, 6, 8, 4]),
        },
        None: {},
    }
    return {"input_ids": tokens, "attention_mask": mask} | labels[head]
