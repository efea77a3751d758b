"""Training steps in bf16, of models with random weights that are sized for a GPU."""

import contextlib

import torch
import transformers
from torch.utils.data import Subset, TensorDataset

from benchmarks.suite.libraries import connect

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
_DISTINCT_BATCHES = 16


def training_steps(turns, library, name, shape, steps, small, compiled=False, liger=False):
    """A turn is several steps with no wait between them, so that the host can run ahead of the device, as in a job.

    Args:
        shape: The batch size, and the number of tokens or the images' width.
    """
    by_hand = library == "torch"
    side = connect(library, turns, **({} if by_hand else {"mixed_precision": "bf16"}))
    torch.manual_seed(0)
    with side.device:
        model = _MODELS[name](small).train()
    if liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
    batches = iter(side.loader(_dataset(name, model.config, *shape), shape[0]))
    layout = torch.channels_last if by_hand and name == "resnet" else torch.contiguous_format
    if by_hand:
        torch.backends.cudnn.benchmark = True
        model.to(memory_format=layout)
    model, optimizer = side.trainable(model, 1e-5)
    model = torch.compile(model) if compiled else model
    for number in turns:
        torch.manual_seed(number)  # For the same dropout on every side.
        with turns.timing():
            losses = []
            for _ in range(steps):
                inputs, labels = next(batches)
                if name == "resnet":
                    inputs = inputs.to(torch.float32, memory_format=layout).div_(255)
                with side.accumulate(model):
                    with torch.autocast(side.device.type, torch.bfloat16) if by_hand else contextlib.nullcontext():
                        loss = model(inputs, labels=labels).loss
                    side.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                losses.append(loss.detach())
        turns.report(torch.stack(losses).float().mean())


def _dataset(name, config, batch_size, length):
    count, generator = _DISTINCT_BATCHES * batch_size, torch.Generator().manual_seed(0)
    if name == "resnet":
        inputs = torch.randint(256, (count, 3, length, length), generator=generator, dtype=torch.uint8)
    else:
        inputs = torch.randint(config.vocab_size, (count, length), generator=generator)
    labels = inputs if name in ("llama", "lora") else torch.randint(config.num_labels, (count,), generator=generator)
    return Subset(TensorDataset(inputs, labels), list(range(count)) * 500)


def _bert(small):
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL if small else {}))


def _resnet(small):
    """transformers' default is ResNet-50."""
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]} if small else {}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000, **sizes))


def _llama(small):
    sizes = SMALL | {"vocab_size": 128} if small else LLAMA_1B | {"vocab_size": 128256, "num_key_value_heads": 8}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(tie_word_embeddings=True, use_cache=False, **sizes))


def _lora(small):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(_llama(small).to(torch.bfloat16), LoraConfig(r=16, target_modules="all-linear"))


_MODELS = {"bert": _bert, "resnet": _resnet, "llama": _llama, "lora": _lora}
