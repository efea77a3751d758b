"""Short runs of Trainer and of TRL's trainers, whose weights depend on every part of a checkpoint."""

import contextlib
import functools
import gc
import importlib
import os
import shutil
from pathlib import Path
from unittest import mock

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from paceline._internal.checkpoint.manifest import Manifest
from paceline.utils import wait_for_everyone
from tests.support.sharding import VOCABULARY, llama, rank, samples, zero_config
from tests.support.versions import transformers_is_at_least

MANIFEST = "paceline_manifest.json"
NO_PROCESS = 2**22 + 1
STEPS = 5
# On two processes an epoch has three steps, so the run ends inside its second one.
SETTINGS = {
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "max_steps": STEPS,
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant_with_warmup",
    "warmup_steps": 3,
    "save_steps": 2,
    "logging_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
    "report_to": "none",
    "dataloader_pin_memory": False,
}
_AUTO = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")


def strategy_options(name):
    if name.startswith("ZeRO"):
        return {"deepspeed": zero_config(int(name[-1]), **dict.fromkeys(_AUTO, "auto"))}
    if name == "DDP":
        return {}
    form = "SHARDED_STATE_DICT" if name == "FSDP in shards" else "FULL_STATE_DICT"
    if transformers_is_at_least("5"):
        return {"fsdp": True, "fsdp_config": {"state_dict_type": form}}
    os.environ["FSDP_STATE_DICT_TYPE"] = form
    return {"fsdp": "full_shard auto_wrap"}


def build(folder, kind=Trainer, strategy="DDP", callbacks=None, **options):
    """`kind` is a subclass of Trainer, or "SFT" or "DPO", which train a LoRA adapter."""
    gc.freeze()  # Trainer collects garbage at every start, which would take most of a short run's time.
    unset_hf_deepspeed_config()
    for name in [
        name for name in os.environ if name.startswith(("FSDP_", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEP"))
    ]:
        del os.environ[name]  # transformers leaves these set.
    options = SETTINGS | strategy_options(strategy) | options
    model = llama(attention_dropout=0.2, num_hidden_layers=1)
    if not isinstance(kind, str):
        data = samples(12, ragged=True)
        return kind(model, TrainingArguments(str(folder), **options), None, data, data[:6], callbacks=callbacks)
    trl, peft = importlib.import_module("trl"), importlib.import_module("peft")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.2, task_type="CAUSAL_LM")
    arguments = getattr(trl, f"{kind}Config")(str(folder), bf16=False, gradient_checkpointing=False, **options)
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=arguments,
        train_dataset=texts_for(kind),
        processing_class=tokenizer(),
        peft_config=lora,
        callbacks=callbacks,
    )


def preload(kind):
    getattr(importlib.import_module("trl"), f"{kind}Trainer")
    texts_for(kind)


@functools.cache
def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w2")


@functools.cache
def texts_for(kind):
    def sentences(offset):
        return ["".join(f" w{10 + (row * 7 + offset + at * 3) % 22}" for at in range(3 + row % 3)) for row in range(12)]

    columns = ("text",) if kind == "SFT" else ("prompt", "chosen", "rejected")
    return importlib.import_module("datasets").Dataset.from_dict({n: sentences(at) for at, n in enumerate(columns)})


def train(trainer, resume=None):
    """This rank's part of the trained weights."""
    trainer.train(resume_from_checkpoint=resume)
    wait_for_everyone()
    parts = (getattr(each, "ds_tensor", each) for each in trainer.model.parameters() if each.requires_grad)
    return [(each.to_local() if hasattr(each, "to_local") else each).detach().clone() for each in parts]


def assert_same(weights, reference):
    torch.testing.assert_close(weights, reference, atol=0, rtol=0)


def listed(folder):
    return sorted(os.listdir(folder))


def assert_whole(checkpoint):
    manifest = Manifest.from_bytes((Path(checkpoint) / MANIFEST).read_bytes(), str(checkpoint))
    assert manifest.files
    assert not [name for name, digest in manifest.files.items() if digest.fault_of(Path(checkpoint) / name)]


@contextlib.contextmanager
def launched_with(checkpoint_every=None, max_restarts=0):
    """A new job with these flags, as far as saving goes."""
    importlib.import_module("paceline._internal.integrations.transformers.checkpoints")._train_calls.clear()
    variables = {
        "PACELINE_CHECKPOINT_EVERY": str(checkpoint_every or ""),
        "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
    }
    with mock.patch.dict(os.environ, variables):
        yield


def on_main(work, *arguments):
    wait_for_everyone()
    if rank() == 0:
        work(*arguments)
    wait_for_everyone()


def remove(*folders):
    on_main(lambda: [shutil.rmtree(each) for each in folders])


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def on(event, action):
    """A callback that calls `action(state)` at one event."""

    def method(self, args, state, control, **_):
        action(state)

    return type("Hook", (TrainerCallback,), {event: method})()
