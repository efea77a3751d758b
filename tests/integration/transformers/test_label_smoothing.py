"""A language model's smoothed labels are shifted, whatever has renamed or wrapped its class."""

import pytest
import torch
from torch.nn import functional
from transformers import default_data_collator

from tests.support.harness import Cases
from tests.support.sharding import llama, samples
from tests.support.trainer_runs import build

cases = Cases(__file__)


@cases.on(2)
def test_the_loss_is_that_of_the_next_tokens(folder):
    data, options = samples(4), {"label_smoothing_factor": 0.1, "save_strategy": "no", "learning_rate": 0.0}
    batch = default_data_collator(data)
    with torch.no_grad():
        logits = llama(num_hidden_layers=1)(batch["input_ids"]).logits
    expected = functional.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:], label_smoothing=0.1).item()
    for strategy, more in [("DDP", {}), ("FSDP", {}), ("DDP", {"torch_compile_backend": "eager"})]:
        trainer = build(folder, strategy=strategy, max_steps=1, **options, **more)
        trainer.train()
        with torch.no_grad():
            loss = trainer.compute_loss(trainer.model_wrapped.eval(), dict(batch))
        assert loss.item() == pytest.approx(expected, abs=1e-5), (strategy, more)
