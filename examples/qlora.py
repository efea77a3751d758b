"""Teach a 4-bit language model to answer prompts, by training small adapters. By default it learns Python's docstrings.

paceline launch examples/qlora.py --csv answers.csv
"""

import argparse
import inspect

from inputs import InputError, output_folder, positive, require, split

import paceline

require("bitsandbytes", "peft", "transformers")
paceline.install()  # Before transformers and PEFT are imported. They then get Paceline when they ask for `accelerate`.

import peft
import torch
import transformers
from inputs.tables import read_csv
from torch.utils.data import DataLoader

from paceline import Accelerator
from paceline.utils import set_seed, tqdm

IGNORED = -100  # The label of tokens that the loss leaves out.


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A hub name, or a folder.")
    parser.add_argument("--csv", help="Your own data, with a header.")
    parser.add_argument("--prompt_column", default="prompt")
    parser.add_argument("--answer_column", default="answer")
    parser.add_argument("--max_length", type=positive(int), default=512, help="Longer answers are cut, in tokens.")
    parser.add_argument("--epochs", type=positive(int), default=1)
    parser.add_argument("--learning_rate", type=positive(float), default=1e-3)
    parser.add_argument("--batch_size", type=positive(int), default=4, help="Rows that a process holds at a time.")
    parser.add_argument("--global_batch_size", type=positive(int), default=8, help="Rows per optimizer step.")
    parser.add_argument("--output", type=output_folder, default="runs/qlora", help="For the adapters.")
    return parser.parse_args()


def python_docstrings():
    methods = [(kind, name) for kind in (str, list, dict, set) for name in dir(kind) if not name.startswith("_")]
    prompts = [f"What does Python's {kind.__name__}.{name} do?" for kind, name in methods]
    return prompts, [inspect.getdoc(getattr(kind, name)).splitlines()[0] for kind, name in methods]


def encode(tokenizer, prompt, answer, max_length):
    """The model reads the prompt and the answer, and is judged on the answer."""
    if tokenizer.chat_template:
        question = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
    else:
        question = tokenizer(prompt + "\n")
    asked = question["input_ids"]
    if len(asked) >= max_length:
        raise InputError(f"The prompt {prompt[:50]!r} leaves no room for its answer. Raise --max_length.")
    answered = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id][: max_length - len(asked)]
    return {"input_ids": asked + answered, "labels": [IGNORED] * len(asked) + answered}


def load_model(name, accelerator):
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision, torch.float32)
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=four_bits, dtype=dtype, device_map={"": accelerator.device}
    )
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))


def main():
    args = parse_arguments()
    prompts, answers = read_csv(args.csv, [args.prompt_column, args.answer_column]) if args.csv else python_docstrings()
    if len(prompts) < 2:
        raise InputError(f"{args.csv} has one row. It needs one to train on, and one to hold out.")
    accelerator = Accelerator(global_batch_size=args.global_batch_size)
    set_seed(0)
    with accelerator.local_main_process_first():
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="right")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        rows = [encode(tokenizer, *row, args.max_length) for row in zip(prompts, answers, strict=True)]
        model = load_model(args.model, accelerator)

    training, held_out = ([rows[index] for index in indices] for indices in split([None] * len(rows)))
    pad = transformers.DataCollatorForSeq2Seq(tokenizer, label_pad_token_id=IGNORED)
    model, optimizer, train_loader, eval_loader = accelerator.prepare(
        model,
        torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=args.learning_rate),
        DataLoader(training, args.batch_size, shuffle=True, collate_fn=pad),
        DataLoader(held_out, args.batch_size, collate_fn=pad),
    )

    def loss_and_tokens(batch):
        return model(**batch, use_cache=False).loss, (batch["labels"] != IGNORED).sum()

    def report(when):
        model.eval()
        accelerator.print(f"Held-out loss {when}: {accelerator.mean_over(eval_loader, loss_and_tokens):.4f}")

    report("at the start")
    for epoch in range(1, args.epochs + 1):
        model.train()
        for batch in tqdm(train_loader, leave=False):
            with accelerator.accumulate(model):
                loss, tokens = loss_and_tokens(batch)
                accelerator.backward(loss, weight=tokens)  # Each token counts the same, whichever batch it is in.
                optimizer.step()
                optimizer.zero_grad()
        report(f"after epoch {epoch}")

    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(args.output)
        print(f'Saved. Load it with peft.AutoPeftModelForCausalLM.from_pretrained("{args.output}")')


if __name__ == "__main__":
    main()
