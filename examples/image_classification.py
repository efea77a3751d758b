"""Train an image classifier, by default on scikit-learn's handwritten digits.

paceline launch examples/image_classification.py --images pets --model microsoft/resnet-50
"""

import argparse
import json

from inputs import output_folder, positive, require

require("PIL")

import torch
from inputs.images import load_images
from torch import nn
from torch.utils.data import DataLoader

from paceline import Accelerator
from paceline.utils import set_seed


def build_parser(description, output):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--images", help="A folder with a subfolder for each class. Default: the digits.")
    parser.add_argument("--model", help="A pretrained model's hub name or folder. Default: a small new network.")
    parser.add_argument("--size", type=positive(int), help="In pixels. Default: 224 with --model, 64 with --images.")
    parser.add_argument("--epochs", type=positive(int), default=5)
    parser.add_argument("--learning_rate", type=positive(float), help="Default: 3e-3, or 1e-4 with --model.")
    parser.add_argument("--batch_size", type=positive(int), default=16, help="Images that a process holds at a time.")
    parser.add_argument("--global_batch_size", type=positive(int), default=32, help="Images per optimizer step.")
    parser.add_argument("--log_with", default="jsonl", help="A tracker, such as tensorboard or wandb.")
    parser.add_argument("--output", type=output_folder, default=output, help="For the model and the logs.")
    return parser


def small_network(class_count):
    """With GroupNorm, since BatchNorm's running statistics depend on which batches a process sees."""
    layers = []
    for inputs, outputs, stride in (3, 32, 1), (32, 64, 2), (64, 64, 1):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, padding=1), nn.GroupNorm(8, outputs), nn.GELU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, class_count))


class Pretrained(nn.Module):
    """A model of transformers with a new head, behind the normalisation that it was trained with."""

    def __init__(self, name, class_count):
        require("transformers")
        from transformers import AutoModelForImageClassification, ImageProcessingMixin

        super().__init__()
        self.network = AutoModelForImageClassification.from_pretrained(
            name, num_labels=class_count, dtype=torch.float32, ignore_mismatched_sizes=True
        )
        processing, _ = ImageProcessingMixin.get_image_processor_dict(name)
        self.register_buffer("mean", torch.tensor(processing.get("image_mean", 0.0)).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(processing.get("image_std", 1.0)).view(-1, 1, 1))

    def forward(self, pixels):
        return self.network((pixels - self.mean) / self.std).logits


def set_up(accelerator, args):
    """The classes' names, and the prepared model, optimizer, scheduler and two loaders."""
    set_seed(0)
    training, held_out, classes = load_images(args.images, args.size or (224 if args.model else None))
    accelerator.print(f"{len(training)} images to train on, {len(held_out)} held out, in {classes}")
    train_loader = DataLoader(training, args.batch_size, shuffle=True)
    eval_loader = DataLoader(held_out, args.batch_size)
    model = Pretrained(args.model, len(classes)) if args.model else small_network(len(classes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate or (1e-4 if args.model else 3e-3))
    steps = args.epochs * accelerator.steps_per_epoch(train_loader)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    return classes, accelerator.prepare(model, optimizer, scheduler, train_loader, eval_loader)


def evaluate(accelerator, model, loader):
    def score(batch):
        pixels, labels = batch
        logits = model(pixels)
        accuracy = (logits.argmax(-1) == labels).float().mean()
        return {"loss": nn.functional.cross_entropy(logits, labels), "accuracy": accuracy}

    model.eval()
    return accelerator.mean_over(loader, score)  # Over all processes, with each image exactly once.


def save(accelerator, model, classes, folder):
    accelerator.save_model(model, folder)
    if accelerator.is_main_process:
        (folder / "classes.json").write_text(json.dumps(classes))
        print(f"Saved model.safetensors and classes.json in {folder}")


def main():
    args = build_parser(__doc__.splitlines()[0], "runs/images").parse_args()
    # A step has this many images on any number of processes. Paceline accumulates gradients to make it so.
    accelerator = Accelerator(global_batch_size=args.global_batch_size, log_with=args.log_with, project_dir=args.output)
    classes, (model, optimizer, scheduler, train_loader, eval_loader) = set_up(accelerator, args)
    accelerator.init_trackers("logs", config=vars(args))

    for epoch in range(1, args.epochs + 1):
        model.train()
        for pixels, labels in train_loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(pixels), labels))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        metrics = evaluate(accelerator, model, eval_loader)
        accelerator.log(metrics, step=epoch)
        accelerator.print(f"Epoch {epoch}: loss {metrics['loss']:.4f}, accuracy {metrics['accuracy']:.3f}")

    save(accelerator, model, classes, args.output)
    accelerator.end_training()


if __name__ == "__main__":
    main()
