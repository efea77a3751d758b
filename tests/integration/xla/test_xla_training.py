"""Training on torch-xla's CPU runtime. Each process has a device of its own, so gradients travel over gloo."""

import contextlib
import copy
import io
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from paceline import Accelerator, DataLoaderConfiguration, DistributedType, PartialState
from paceline._internal.core.errors import UnsupportedError, UsageError
from paceline._internal.runtime import xla
from paceline._internal.strategies.xla.replicas import XlaReplicas
from paceline.utils import set_seed, synchronize_rng_state
from tests.support.harness import Cases, paceline_warnings

cases = Cases(__file__, env={"ACCELERATE_USE_CPU": "false", "PACELINE_USE_XLA": "true"})


class Tied(nn.Module):
    def __init__(self, dropout=0.0, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.middle, self.head = nn.Embedding(7, 4), nn.Linear(4, 4), nn.Linear(4, 7)
        self.dropout = nn.Dropout(dropout)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.dropout(self.middle(self.embed(tokens).mean(1)).tanh()))


def data(count):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(torch.randint(7, (count, 3), generator=generator), torch.arange(count) % 7)


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def plain_training(samples, batch_size, epochs, optimizer_class=torch.optim.AdamW):
    model = Tied()
    optimizer = optimizer_class(model.parameters(), lr=0.05)
    for _ in range(epochs):
        for batch in DataLoader(data(samples), batch_size):
            loss_of(model, batch).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def train_epoch(accelerator, model, optimizer, loader, after_batch=lambda: None, weighted=False):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch), weight=(batch[1] >= 0).sum() if weighted else None)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
            optimizer.zero_grad()
        after_batch()


def prepared(accelerator, samples, batch_size, model=None, optimizer_class=torch.optim.AdamW, shuffle=False):
    model = model or Tied()
    optimizer = optimizer_class(model.parameters(), lr=0.05)
    return accelerator.prepare(model, optimizer, DataLoader(data(samples), batch_size, shuffle=shuffle))


@cases.on(1, 2)
def test_training_gives_plain_weights_and_stops_compiling():
    accelerator = Accelerator(gradient_accumulation_steps=2)
    assert (accelerator.distributed_type, accelerator.device.type) == (DistributedType.XLA, "xla")
    model = Tied(seed=accelerator.process_index)  # The first process's weights count.
    model, optimizer, loader = prepared(accelerator, 24, 4 // accelerator.num_processes, model)
    assert model.head.weight is model.embed.weight
    counts = []
    with mock.patch.object(
        XlaReplicas, "average_gradients", autospec=True, side_effect=XlaReplicas.average_gradients
    ) as spy:
        for _ in range(3):
            train_epoch(accelerator, model, optimizer, loader)
            counts.append(xla.count_compilations())
    assert spy.call_count == 9
    assert 0 < counts[0] == counts[2], counts
    torch.testing.assert_close(accelerator.get_state_dict(model), plain_training(24, 8, 3), atol=1e-5, rtol=0)


@cases.on(1, 2)
def test_global_batch_size_and_weights_give_plain_weights_with_a_short_last_step():
    accelerator = Accelerator(global_batch_size=8)
    model, optimizer, loader = prepared(accelerator, 19, 4, optimizer_class=torch.optim.SGD)
    for _ in range(2):
        train_epoch(accelerator, model, optimizer, loader, weighted=True)
    expected = plain_training(19, 8, 2, torch.optim.SGD)
    torch.testing.assert_close(accelerator.get_state_dict(model), expected, atol=1e-6, rtol=0)


@cases.on(1, 2)
def test_resuming_mid_epoch_continues_exactly_with_dropout(folder):
    def run(name, save_at=None, blocking=True):
        accelerator = Accelerator(project_dir=folder / name)
        set_seed(3)
        objects = prepared(accelerator, 16, 4 // accelerator.num_processes, Tied(dropout=0.5), shuffle=True)
        start, done = accelerator.resume(), []

        def after_batch():
            done.append(1)
            if len(done) == save_at:
                accelerator.save_state(blocking=blocking)

        for _ in range(start.epoch, 2):
            train_epoch(accelerator, *objects, after_batch)
        accelerator.end_training()
        return start.step, accelerator.get_state_dict(objects[0])

    _, unbroken = run("unbroken")
    for name, blocking in ("at once", True), ("background", False):
        torch.testing.assert_close(run(name, 6, blocking)[1], unbroken, atol=0, rtol=0)
        step, resumed = run(name)
        assert step == 6
        torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


@cases.on(1)
def test_saved_files_hold_cpu_tensors_and_each_tied_weight_once(folder):
    accelerator = Accelerator()
    model, optimizer, loader = prepared(accelerator, 4, 4)
    train_epoch(accelerator, model, optimizer, loader, weighted=True)
    accelerator.save_state(folder / "state")
    accelerator.save_model(model, folder / "model")
    accelerator.save(model.state_dict(), folder / "plain.pt")
    for name in "state", "model":
        assert len(load_file(folder / name / "model.safetensors")) == len(list(model.parameters()))
    for file in [folder / "plain.pt", *(folder / "state").glob("*.bin"), *(folder / "state").glob("*.pkl")]:
        assert b"xla:" not in file.read_bytes(), file
    on_cpu = Accelerator(cpu=True)
    twin, _, _ = prepared(on_cpu, 4, 4, Tied(seed=5))
    on_cpu.load_state(folder / "state")
    torch.testing.assert_close(twin.state_dict(), accelerator.get_state_dict(model), atol=0, rtol=0)
    PartialState._reset_state()


@cases.on(1, 2)
def test_the_last_batch_keeps_its_shape_and_metrics_lose_the_padding():
    accelerator = Accelerator()
    loader = accelerator.prepare(DataLoader(torch.arange(11), 4))
    gathered = []
    for batch in loader:
        assert (batch.shape, batch.device) == ((4,), accelerator.device)
        gathered += accelerator.gather_for_metrics(batch * 2).tolist()
    assert gathered == list(range(0, 22, 2))
    assert float(accelerator.mean_over(loader, lambda batch: batch.float().mean())) == pytest.approx(5)


@cases.on(1)
def test_training_on_padding_is_said_once_and_can_be_turned_off():
    accelerator = Accelerator()
    objects = prepared(accelerator, 6, 4)
    with paceline_warnings() as texts:
        train_epoch(accelerator, *objects)
        train_epoch(accelerator, *objects)
    assert len(texts) == 1 and "from 2 to 4" in texts[0] and "even_batches=False" in texts[0]
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(even_batches=False))
    objects = prepared(accelerator, 6, 4)
    train_epoch(accelerator, *objects)
    torch.testing.assert_close(accelerator.get_state_dict(objects[0]), plain_training(6, 4, 1), atol=1e-5, rtol=0)


@cases.on(1)
def test_the_next_batch_is_uploaded_before_the_loop_gets_this_one():
    with mock.patch.object(xla, "upload", side_effect=xla.upload) as spy:
        loader = Accelerator().prepare(DataLoader([{"x": torch.tensor([i]), "text": str(i)} for i in range(4)], 2))
        batches = iter(loader)
        next(batches)
    assert spy.call_args.args[0]["text"] == ["2", "3"]
    last = next(batches)
    assert (last["x"].is_xla, last["x"].tolist(), last["text"]) == (True, [[2], [3]], ["2", "3"])


@cases.on(1)
def test_a_new_shape_is_reported_once_with_the_loader_both_shapes_and_the_cure():
    accelerator = Accelerator()
    with contextlib.redirect_stderr(io.StringIO()) as said, paceline_warnings() as texts:
        model, optimizer, loader = prepared(accelerator, 8, 4)
        same, larger = accelerator.prepare(DataLoader(data(8), 4), DataLoader(data(10), 5))
        longer = accelerator.prepare(DataLoader([torch.ones(n, dtype=torch.long) for n in (8, 9, 10)], 1))
        for _ in range(2):
            train_epoch(accelerator, model, optimizer, loader)
            with torch.no_grad():
                for each in same, larger:
                    for batch in each:
                        loss_of(model, batch).item()
                for tokens in longer:
                    model(tokens).cpu()
    assert said.getvalue().count("compiles the first steps") == 1
    assert len(texts) == 3, texts
    for part in "loader 3 (over TensorDataset)", "(5, 3), (5,)", "(4, 3), (4,)", "one batch size":
        assert part in texts[0]
    for part in "loader 4", "(1, 9)", "(1, 8)", "pad_to_multiple_of":
        assert part in texts[2]


@cases.on(1)
def test_bf16_computes_in_16_bits_and_keeps_weights_in_32():
    accelerator = Accelerator(mixed_precision="bf16")
    model, optimizer, loader = prepared(accelerator, 8, 4, optimizer_class=torch.optim.SGD)
    seen = set()
    model.middle.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    train_epoch(accelerator, model, optimizer, loader)
    assert seen == {torch.bfloat16}
    torch.testing.assert_close(
        accelerator.get_state_dict(model), plain_training(8, 4, 1, torch.optim.SGD), atol=5e-4, rtol=0
    )


@cases.on(2)
def test_collectives_take_and_give_xla_tensors():
    accelerator = Accelerator()
    rank, device = accelerator.process_index, accelerator.device
    own = torch.full((rank + 1,), rank + 1.0, device=device)
    assert accelerator.gather(own).is_xla
    assert accelerator.gather(own).tolist() == [1, 2, 2]
    assert accelerator.reduce(own.sum(), "mean").item() == 2.5
    assert accelerator.pad_across_processes(own).tolist() == [[1, 0], [2, 2]][rank]
    assert accelerator.broadcast(own[:1].clone(), 1).tolist() == [2]


@cases.on(2)
def test_gradients_of_a_plain_backward_a_thawed_layer_and_an_unused_one_are_averaged():
    accelerator = Accelerator()
    rank, layers = accelerator.process_index, nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3))
    layers[1].requires_grad_(False)
    layers, optimizer = accelerator.prepare(layers, torch.optim.SGD(layers.parameters(), lr=1))
    layers[1].requires_grad_(True)
    layers[rank](torch.full((1,), 2.0 + 2 * rank, device=accelerator.device)).sum().backward()
    optimizer.step()
    assert [layer.weight.grad and layer.weight.grad.item() for layer in layers] == [1, 2, None]


@cases.on(2)
def test_gradients_of_a_closure_and_of_parameters_made_after_prepare_are_averaged():
    accelerator = Accelerator()
    layer = accelerator.prepare_model(nn.Linear(1, 1, bias=False), device_placement=False).to(accelerator.device)
    optimizer = accelerator.prepare(torch.optim.SGD(layer.parameters(), lr=1))
    inputs = torch.full((1,), 2.0 + 2 * accelerator.process_index, device=accelerator.device)
    accelerator.backward(layer(inputs).sum())
    assert layer.weight.grad.item() == 3
    optimizer.zero_grad()
    before = layer.weight.item()
    optimizer.step(lambda: layer(inputs).sum().backward())
    assert layer.weight.item() == pytest.approx(before - 3)


@cases.on(1, 2)
def test_the_devices_generator_is_seeded_and_synchronised():
    accelerator = Accelerator()

    def draw():
        return torch.rand(2, device=accelerator.device).cpu()

    set_seed(1)
    first, second = draw(), draw()
    set_seed(1)
    assert torch.equal(draw(), first) and not torch.equal(first, second)
    set_seed(1, device_specific=True)
    assert torch.equal(draw(), first) == accelerator.is_main_process
    synchronize_rng_state("xla")
    assert torch.equal(draw(), second)


@cases.on(1)
def test_a_transformers_model_is_tied_even_after_the_script_has_moved_it():
    from transformers import GPT2Config, GPT2LMHeadModel

    accelerator = Accelerator()
    config = GPT2Config(vocab_size=9, n_positions=4, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    reference, tokens = GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3, 4]])
    model = copy.deepcopy(reference).to(accelerator.device)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    assert model.lm_head.weight is model.transformer.wte.weight
    accelerator.backward(model(tokens.to(accelerator.device), labels=tokens.to(accelerator.device)).loss)
    optimizer.step()
    reference(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    torch.testing.assert_close(accelerator.get_state_dict(model), reference.state_dict(), atol=1e-4, rtol=0)


@cases.on(1)
def test_an_optimizer_that_a_move_has_left_behind_is_an_error():
    accelerator, model = Accelerator(), Tied()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    objects = accelerator.prepare(model.to(accelerator.device), optimizer, DataLoader(data(4), 4))
    with pytest.raises(UsageError, match="Leave the move to prepare"):
        train_epoch(accelerator, *objects)


@cases.on(2)
def test_what_xla_cannot_do_is_refused():
    from paceline import FullyShardedDataParallelPlugin

    with pytest.raises(UnsupportedError, match="Use bf16"):
        Accelerator(mixed_precision="fp16")
    with pytest.raises(UnsupportedError, match="FSDP does not run on XLA"):
        Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin())
    with pytest.raises(UnsupportedError, match="needs DDP"), Accelerator().join_uneven_inputs([]):
        pass
