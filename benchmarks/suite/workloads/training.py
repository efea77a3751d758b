"""Training steps, and an evaluation."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.suite.libraries import ON_CPU, connect, imported

ENCODER = "distilbert/distilbert-base-uncased"


def encoder(**config):
    from transformers import AutoModelForSequenceClassification

    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(ENCODER, **config).train()


def texts(count, tokens):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1000, 30000, (count, tokens), generator=generator), torch.arange(count) % 3 % 2


def tiny_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))


def points(count):
    inputs = torch.randn(count, 32, generator=torch.Generator().manual_seed(0))
    return TensorDataset(inputs, inputs[:, :4].argmax(1))


def encoder_step(turns, library, sequences, tokens, **options):
    side = connect(library, turns, **options)
    model, optimizer = side.trainable(encoder(), 2e-5)
    ids, labels = texts(1000 * sequences * turns.ranks, tokens)
    order = torch.arange(len(ids))
    if library in ("fabric", "torch"):  # These shard by sample, and the others by batch.
        order = order.view(-1, turns.ranks, sequences).transpose(1, 2).flatten()
    batches = iter(side.loader(TensorDataset(ids[order], labels[order]), sequences))
    for number in turns:
        with turns.timing():
            ids, labels = next(batches)
            torch.manual_seed(number * turns.ranks + turns.rank)  # For the same dropout on every side.
            with side.accumulate(model):
                loss = model(ids, labels=labels).loss
                side.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        turns.report(loss.detach())


def ragged_step(turns, library):
    """Shapes that vary, and small tensors that are kept, break the heap into pieces."""
    from transformers import AutoModelForCausalLM

    side = connect(library, turns)
    model, optimizer = side.trainable(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train(), 2e-5)
    losses = []
    for number in turns:
        torch.manual_seed(number)
        ids = torch.randint(50000, (1, int(torch.randint(32, 257, ())))).to(side.device)
        with turns.timing():
            loss = model(ids, labels=ids).loss
            side.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.detach())
        turns.report(losses[-1])


def mlp_steps(turns, library, steps, **options):
    torch.set_num_threads(1)  # Threads only slow tensors this small.
    side = connect(library, turns, **options)
    model, optimizer = side.trainable(tiny_mlp(), 1e-5)
    loader = side.loader(points(16 * steps), 16)
    for _ in turns:
        with turns.timing():
            for inputs, labels in loader:
                with side.accumulate(model):
                    loss = nn.functional.cross_entropy(model(inputs), labels)
                    side.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
        turns.report(loss.detach())


def evaluation(turns, library, batches):
    side = connect(library, turns)
    model, _ = side.trainable(tiny_mlp(), 1e-3)
    loader = side.loader(points(16 * batches * turns.ranks), 16)
    model.eval()
    for _ in turns:
        correct = seen = 0
        with turns.timing(), torch.no_grad():
            for inputs, labels in loader:
                predictions, labels = side.gather((model(inputs).argmax(1), labels))
                correct, seen = correct + (predictions == labels).sum(), seen + len(labels)
        turns.report(correct, seen)


def trainer_step(turns, library, sequences, tokens):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    imported(library)

    class TakeTurns(TrainerCallback):
        """A turn runs from one step's log to the next, so it holds all that Trainer does."""

        def on_train_begin(self, args, state, control, **_):
            turns.wait()
            turns.start()

        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                turns.stop()
                turns.report(logs["loss"])
                control.should_training_stop = turns.wait() is None
                turns.start()

    count = 1000 * sequences * turns.ranks
    dataset = [{"input_ids": ids, "labels": label} for ids, label in zip(*texts(count, tokens), strict=True)]
    arguments = TrainingArguments(
        use_cpu=ON_CPU,
        per_device_train_batch_size=sequences,
        learning_rate=2e-5,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        train_sampling_strategy="sequential",
    )
    Trainer(encoder(), arguments, train_dataset=dataset, callbacks=[TakeTurns()]).train()
