"""Training steps of language models, which are what `optimize` gains most on."""

import torch
import transformers

from benchmarks.suite.libraries import connect


def wide_vocabulary(turns, library):
    """Llama 3's vocabulary on a small body, so that the logits are most of the step."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=128256, tie_word_embeddings=True, **sizes)
    _steps(turns, library, transformers.LlamaForCausalLM(config), length=1024, ignored=0)


def lora_step(turns, library):
    """The first half of each sequence is a prompt, whose labels are ignored."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
    _steps(turns, library, get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")), 512, ignored=256)


def _steps(turns, library, model, length, ignored):
    side, classes = connect(library, turns), model.config.vocab_size
    model, optimizer = side.trainable(model.train(), 2e-5)
    for number in turns:
        ids = torch.randint(classes, (2, length), generator=torch.Generator().manual_seed(number))
        labels = ids.masked_fill(torch.arange(length) < ignored, -100)
        with turns.timing():
            loss = model(input_ids=ids, labels=labels).loss
            side.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        turns.report(loss.detach())
