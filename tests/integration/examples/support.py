"""Tiny models and data for the examples, and a way to run one in this process."""

import contextlib
import csv
import io
import itertools
import runpy
import sys
from unittest import mock

from tests.support.harness import ROOT

EXAMPLES = ROOT / "examples"
SUBJECTS = ["film", "book", "meal", "hotel", "song", "game"]
OPINIONS = {"happy": ["good", "great", "fine", "lovely"], "sad": ["bad", "awful", "dull", "poor"]}
REVIEWS = [
    (f"the {subject} was {degree}{word}", subject, label)
    for label, words in OPINIONS.items()
    for subject, degree, word in itertools.product(SUBJECTS, ["", "very, very "], words)
]


def run_script(path, *arguments):
    """As `python path arguments`. Returns what it printed."""
    with (
        mock.patch.object(sys, "argv", [str(path), *map(str, arguments)]),
        mock.patch.object(sys, "path", [str(path.parent), *sys.path]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(path), run_name="__main__")
    return output.getvalue()


def write_reviews(path, header=("text", "subject", "label")):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *REVIEWS])
    return path


def write_language_model(folder, kind):
    """`kind` is "bert" or "llama". The weights are random, and the tokenizer knows the words of the reviews."""
    import torch
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", "the", "was", "very", *SUBJECTS, *OPINIONS]
    words += [word for each in OPINIONS.values() for word in each]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}, eos_token="[SEP]")
    sizes = {"vocab_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
    sizes["initializer_range"] = 0.1
    torch.manual_seed(0)
    if kind == "bert":
        sizes |= {"num_hidden_layers": 1, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = transformers.BertModel(transformers.BertConfig(hidden_size=32, intermediate_size=32, **sizes))
    else:
        config = transformers.LlamaConfig(hidden_size=64, intermediate_size=64, **sizes)
        model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_stripes(folder, count=10):
    """An image folder of noisy stripes, whose direction is the class."""
    import numpy as np
    from PIL import Image

    random = np.random.default_rng(0)
    for name, number in itertools.product(("across", "down"), range(count)):
        pixels = (np.arange(16)[:, None] // 2 % 2 * 200 + random.integers(50, size=(16, 16))).astype(np.uint8)
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels if name == "across" else pixels.T).save(folder / name / f"{number}.png")
    return folder


def on_main(function, *arguments):
    """Calls it on the main process, while the others wait."""
    from paceline import PartialState

    if PartialState().is_main_process:
        function(*arguments)
    PartialState().wait_for_everyone()
    return arguments[0]
