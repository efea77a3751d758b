"""Fine-tune a pretrained encoder to classify texts, or pairs of texts.

paceline launch examples/text_classification.py --csv reviews.csv --text_column review --label_column stars
"""

import argparse

from inputs import output_folder, positive, require

require("datasets", "sklearn", "transformers")

import torch
import transformers
from inputs.texts import add_text_arguments, load_texts, tokenize
from sklearn.metrics import accuracy_score, f1_score
from torch.utils.data import DataLoader

from paceline import Accelerator
from paceline.utils import set_seed, tqdm


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="A hub name, or a folder.")
    add_text_arguments(parser)
    parser.add_argument("--epochs", type=positive(int), default=3)
    parser.add_argument("--learning_rate", type=positive(float), default=5e-5)
    parser.add_argument("--batch_size", type=positive(int), default=8, help="Texts that a process holds at a time.")
    parser.add_argument("--global_batch_size", type=positive(int), default=32, help="Texts per optimizer step.")
    parser.add_argument("--log_with", default="jsonl", help="A tracker, such as tensorboard or wandb.")
    parser.add_argument("--output", type=output_folder, default="runs/text", help="For the model and the logs.")
    return parser.parse_args()


@torch.no_grad()
def evaluate(accelerator, model, loader):
    model.eval()
    predictions, labels = [], []
    for batch in loader:
        # Joins the results of all processes, with each text exactly once.
        predicted, true = accelerator.gather_for_metrics((model(**batch).logits.argmax(-1), batch["labels"]))
        predictions += predicted.tolist()
        labels += true.tolist()
    return {"accuracy": accuracy_score(labels, predictions), "macro_f1": f1_score(labels, predictions, average="macro")}


def main():
    args = parse_arguments()
    # A step has this many texts on any number of processes. Paceline accumulates gradients to make it so.
    accelerator = Accelerator(global_batch_size=args.global_batch_size, log_with=args.log_with, project_dir=args.output)
    set_seed(0)

    with accelerator.local_main_process_first():  # One process downloads, and the others find its cache.
        texts = load_texts(args.csv, args.text_column, args.pair_column, args.label_column)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        tokens = tokenize(texts, tokenizer)
    classes = texts["train"].features["label"].names
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        args.model, id2label=dict(enumerate(classes)), dtype=torch.float32, ignore_mismatched_sizes=True
    )
    pad = transformers.DataCollatorWithPadding(tokenizer, pad_to_multiple_of=16)  # As FP8 kernels want.
    train_loader = DataLoader(tokens["train"], args.batch_size, shuffle=True, collate_fn=pad)
    eval_loader = DataLoader(tokens["validation"], args.batch_size, collate_fn=pad)

    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    steps = args.epochs * accelerator.steps_per_epoch(train_loader)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    model, optimizer, scheduler, train_loader, eval_loader = accelerator.prepare(
        model, optimizer, scheduler, train_loader, eval_loader
    )
    accelerator.init_trackers("logs", config=vars(args))
    accelerator.print(f"{len(tokens['train'])} texts to train on, {len(tokens['validation'])} held out, in {classes}")

    for epoch in range(1, args.epochs + 1):
        model.train()
        for batch in tqdm(train_loader, leave=False):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        metrics = evaluate(accelerator, model, eval_loader)
        accelerator.log(metrics, step=epoch)
        accelerator.print(f"Epoch {epoch}: accuracy {metrics['accuracy']:.3f}, macro F1 {metrics['macro_f1']:.3f}")

    weights = accelerator.get_state_dict(model)  # Every process takes part, since the model may be sharded.
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(args.output, state_dict=weights)
        tokenizer.save_pretrained(args.output)
        print(f'Saved. Use it with transformers.pipeline("text-classification", "{args.output}")')
    accelerator.end_training()


if __name__ == "__main__":
    main()
