"""Fine-tune a pretrained language model on text, by default Python's own reference manual.

paceline launch --num_processes 2 examples/fine_tune.py --text my_notes.txt
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

from inputs import require

require("transformers")

import torch
import transformers
from torch.utils.data import DataLoader

from paceline import Accelerator, PartialState
from paceline.utils import set_seed, tqdm

BATCH_SIZE = 2
GLOBAL_BATCH_SIZE = 4
HELD_OUT_PASSAGES = 32


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="A name on the hub, or a folder.")
    parser.add_argument("--text", type=Path, help="A UTF-8 text file to train on.")
    parser.add_argument("--steps", type=int, default=50, help="Optimizer steps.")
    parser.add_argument("--length", type=int, default=64, help="Tokens in a passage.")
    parser.add_argument("--output", type=Path, default=Path("demo-model"), help="The folder for the trained model.")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.length < 2:
        parser.error("--steps must be at least 1, and --length at least 2.")
    if arguments.output.is_file():
        parser.error(f"--output {arguments.output} is a file. Name a folder.")
    try:
        arguments.text = arguments.text.read_text(encoding="utf-8-sig") if arguments.text else python_manual()
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8 text: {error}")
    return arguments


def python_manual():
    """Some topics quote others, so repeated lines go: held-out text must be new."""
    lines = dict.fromkeys(line.strip() for topic in topics.values() for line in topic.splitlines())
    return " ".join(" ".join(lines).split())


def split_passages(tokens, length):
    """Passages for training, and others for evaluation."""
    count = len(tokens) // length
    if count < 2:
        raise SystemExit(f"The text has {len(tokens)} tokens, and needs {2 * length}. Use more, or a smaller --length.")
    passages = torch.tensor(tokens[: count * length]).view(count, length)[torch.randperm(count)]
    held_out = max(1, min(HELD_OUT_PASSAGES, count // 10))
    return passages[held_out:], passages[:held_out]


def main():
    arguments = parse_arguments()
    # With many GPUs a step grows, so that each has a batch.
    accelerator = Accelerator(global_batch_size=max(GLOBAL_BATCH_SIZE, BATCH_SIZE * PartialState().num_processes))
    set_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with accelerator.local_main_process_first():
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    training, held_out = split_passages(tokenizer(arguments.text)["input_ids"], arguments.length)

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, arguments.steps)
    model, optimizer, scheduler, train_loader, eval_loader = accelerator.prepare(
        model, optimizer, scheduler, DataLoader(training, BATCH_SIZE, shuffle=True), DataLoader(held_out, BATCH_SIZE)
    )

    def loss_of(tokens):
        return model(tokens, labels=tokens).loss

    def perplexity():
        model.eval()
        return math.exp(accelerator.mean_over(eval_loader, loss_of))

    accelerator.print(f"{accelerator.num_processes} processes on {accelerator.device.type}, {len(training)} passages")
    accelerator.print(f"Held-out perplexity before: {perplexity():.1f}")
    model.train()
    steps = 0
    with tqdm(total=arguments.steps, unit="step") as progress:
        while steps < arguments.steps:
            for tokens in train_loader:
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(tokens))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                steps += accelerator.sync_gradients
                progress.update(accelerator.sync_gradients)
                if steps == arguments.steps:
                    break
    accelerator.print(f"Held-out perplexity after: {perplexity():.1f}")

    weights = accelerator.get_state_dict(model)
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(arguments.output, state_dict=weights)
        tokenizer.save_pretrained(arguments.output)
        print(f'Saved. Load it with AutoModelForCausalLM.from_pretrained("{arguments.output}")')


if __name__ == "__main__":
    main()
