"""Small Trainers on 37 samples of varying length, which run on every supported transformers."""

import contextlib
import os
from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence

from tests.support.versions import transformers_is_at_least

SAMPLES, GLOBAL_BATCH_SIZE, WORDS = 37, 8, 32
# A step has 4 batches, which 3 ranks cannot share evenly. The last has 3, and one of those is short.
SETTINGS = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 3,
    "num_train_epochs": 2,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-3,  # Adam would magnify gradients that are only rounding noise.
    "max_grad_norm": 0.5,
    "save_strategy": "no",
    "logging_steps": 1,
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
}


@contextlib.contextmanager
def global_batch_size(size=GLOBAL_BATCH_SIZE):
    """What the launch flag does."""
    with mock.patch.dict(os.environ, PACELINE_GLOBAL_BATCH_SIZE=str(size)):
        yield


def language_model(dropout=0.1):
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, attention_dropout=dropout, initializer_range=0.3, **sizes)
    return transformers.LlamaForCausalLM(config)


def encoder(kind=transformers.BertForSequenceClassification, dropout=0.1):
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return kind(transformers.BertConfig(num_hidden_layers=1, max_position_embeddings=16, **sizes, **rates))


def sequences(count=SAMPLES, labels="tokens"):
    generator = torch.Generator().manual_seed(count)
    rows = [torch.randint(4, WORDS, (3 + index * 5 % 7,), generator=generator).tolist() for index in range(count)]
    if labels is None:
        return [{"input_ids": row} for row in rows]
    return [{"input_ids": row, "labels": row if labels == "tokens" else row[0] % 2} for row in rows]


def collate(samples):
    def padded(name, value):
        return pad_sequence([torch.tensor(sample[name]) for sample in samples], batch_first=True, padding_value=value)

    inputs, has_classes = padded("input_ids", 0), isinstance(samples[0]["labels"], int)
    labels = torch.tensor([sample["labels"] for sample in samples]) if has_classes else padded("labels", -100)
    return {"input_ids": inputs, "attention_mask": inputs.ne(0).long(), "labels": labels}


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(WORDS)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "w0", "unk_token": "w1", "eos_token": "w2", "mask_token": "w3"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_input_names=["input_ids", "attention_mask"], **special
    )


def zero(stage, **options):
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "stage3_param_persistence_threshold": 0}
    sizes = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return {"deepspeed": {"zero_optimization": {"stage": stage, **buckets}, **dict.fromkeys(sizes, "auto")}, **options}


def fsdp(**config):
    return {"fsdp": True if transformers_is_at_least("5") else "full_shard auto_wrap", "fsdp_config": config}


def build(folder, model, data, kind=transformers.Trainer, extra=None, **arguments):
    options = {"train_dataset": data, "data_collator": collate} | (extra or {})
    return kind(model, transformers.TrainingArguments(str(folder), **SETTINGS | arguments), **options)


def outcome(trainer, resume=None):
    """The weights and the log, without what measures time."""
    trainer.train(resume_from_checkpoint=resume and str(resume))
    names = ("loss", "learning_rate", "epoch", "step", "num_input_tokens_seen", "num_tokens", "total_flos")
    log = [
        {name: float(value) for name, value in entry.items() if name in (*names, "eval_loss", "eval_sum")}
        for entry in trainer.state.log_history
    ]
    weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)
    return {"weights": {name: weight.clone() for name, weight in weights.items()}, "log": log}


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, atol=1e-5, rtol=1e-5)


def sentence(seed, length):
    return "".join(f" w{4 + (seed * 7 + index * 3) % (WORDS - 4)}" for index in range(length))
