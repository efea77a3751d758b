"""Classify texts with transformers' Trainer. This script does not import Paceline: the launcher puts it underneath.

paceline launch examples/transformers_trainer.py --csv reviews.csv
"""

import argparse

from inputs import output_folder, positive, require

require("accelerate", "datasets", "transformers")

import accelerate
import torch
import transformers
from inputs.texts import add_text_arguments, load_texts, tokenize


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="A hub name, or a folder.")
    add_text_arguments(parser)
    parser.add_argument("--epochs", type=positive(int), default=3)
    parser.add_argument("--learning_rate", type=positive(float), default=5e-5)
    parser.add_argument("--batch_size", type=positive(int), default=16, help="Texts per step, on each process.")
    parser.add_argument("--output", type=output_folder, default="runs/trainer", help="For the model.")
    return parser.parse_args()


def main():
    args = parse_arguments()
    transformers.set_seed(0)
    settings = transformers.TrainingArguments(
        str(args.output),
        num_train_epochs=args.epochs,
        learning_rate=args.learning_rate,
        per_device_train_batch_size=args.batch_size,
        eval_strategy="epoch",
        save_strategy="no",
        average_tokens_across_devices=False,  # Otherwise Trainer multiplies a classifier's loss by the processes.
    )
    with settings.main_process_first():
        texts = load_texts(args.csv, args.text_column, args.pair_column, args.label_column)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        tokens = tokenize(texts, tokenizer)
    classes = texts["train"].features["label"].names
    trainer = transformers.Trainer(
        transformers.AutoModelForSequenceClassification.from_pretrained(
            args.model, id2label=dict(enumerate(classes)), dtype=torch.float32, ignore_mismatched_sizes=True
        ),
        settings,
        train_dataset=tokens["train"],
        eval_dataset=tokens["validation"],
        processing_class=tokenizer,
        compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(-1) == result.label_ids).mean()},
    )
    trainer.accelerator.print(f"Trainer runs on {accelerate.Accelerator.__module__.partition('.')[0]}")
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
