"""bf16, and fp16 with a real scaler."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.optim import SGD, AdamW

from paceline import Accelerator, AutocastKwargs, GradScalerKwargs
from tests.support.harness import Cases
from tests.support.toys import mlp, scalar, weights_of

cases = Cases(__file__, on_gpus=True)


def fp16(scale, growth_interval=2000, **options):
    handler = GradScalerKwargs(init_scale=scale, growth_interval=growth_interval)
    return Accelerator(mixed_precision="fp16", kwargs_handlers=[handler], **options)


@cases.on(1, 2)
def test_the_forward_pass_runs_under_autocast_and_returns_fp32():
    for mode, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        accelerator, bare, inner = Accelerator(mixed_precision=mode), mlp(), []
        handle = bare[0].register_forward_hook(lambda module, inputs, output, inner=inner: inner.append(output.dtype))
        model, ones = accelerator.prepare(bare), torch.ones(3, 3, device=accelerator.device)
        with torch.no_grad():
            assert model(ones).dtype == torch.float32
            accelerator.unwrap_model(model, keep_fp32_wrapper=False)(ones)
        handle.remove()
        assert inner == [dtype, torch.float32]
        with accelerator.autocast():
            assert (ones @ ones).dtype == dtype
            with accelerator.autocast(AutocastKwargs(enabled=False)):
                assert (ones @ ones).dtype == torch.float32


@cases.on(1)
def test_a_copy_of_a_prepared_model_runs_its_own_weights():
    model = Accelerator(mixed_precision="bf16").prepare(scalar(1.0))
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.weight.data.fill_(2)
        assert (model(torch.ones(1)), twin(torch.ones(1))) == (1, 2)


@cases.on(1, 2)
def test_an_overflow_on_one_process_skips_the_step_and_the_scheduler_on_all():
    for make in (AdamW, lambda parameters, lr: SGD(parameters, lr, momentum=0.9)):
        accelerator, model = fp16(1024.0, scheduler_unit="step"), scalar()
        optimizer = make(model.parameters(), lr=1.0)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        history = []
        for x in (1000.0 if accelerator.is_last_process else 1.0, 1.0):
            accelerator.backward(model(torch.tensor([x])).sum())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            state = weights_of(model).item(), scheduler.get_last_lr()[0], accelerator.scaler.get_scale()
            history.append((accelerator.optimizer_step_was_skipped, *state))
        assert history == [(True, 0, 1, 512), (False, pytest.approx(-1), 0.5, 512)]


@cases.on(1, 2)
def test_every_optimizer_gets_true_gradients_while_the_scale_changes():
    for clips, shares_block in ((False, True), (True, True), (True, False)):
        accelerator = fp16(4.0, growth_interval=1, gradient_accumulation_steps=2)
        models = [scalar(), scalar()]
        optimizers = accelerator.prepare(*(SGD(model.parameters(), 1.0) for model in models))
        pairs = list(zip(accelerator.prepare(*models), optimizers, strict=True))
        for block in ([pairs] if shares_block else [pairs[:1], pairs[1:]]) * 6:
            with accelerator.accumulate(*(model for model, _ in block)):
                accelerator.backward(sum(model(torch.tensor([3.0])).sum() for model, _ in block))
                for model, _ in block * clips:
                    accelerator.clip_grad_norm_(model.parameters(), 2.0)
                for _, optimizer in block:
                    optimizer.step()
                    optimizer.zero_grad()
        assert [model.weight.item() for model in models] == pytest.approx([-6 if clips else -9] * 2)
        assert accelerator.scaler.get_scale() > 4


@cases.on(1)
def test_a_loop_may_unscale_and_then_leave_out_the_step():
    accelerator, model = fp16(64.0), scalar()
    model, optimizer = accelerator.prepare(model, SGD(model.parameters(), 1.0))
    accelerator.backward(model(torch.tensor([5.0])).sum())
    accelerator.unscale_gradients()
    assert accelerator.clip_grad_norm_(model.parameters(), 100.0) == 5
    optimizer.zero_grad()
    optimizer.step()
    accelerator.backward(model(torch.tensor([2.0])).sum())
    optimizer.step()
    assert model.weight == -2


@cases.on(1, 2)
def test_fp16_weights_train_as_with_a_fused_optimizer_also_with_hooks_and_zero1():
    for has_hook, shards in [(False, False), (True, False), (False, True), (True, True)]:
        accelerator, model = fp16(64, shard_optimizer=shards), mlp().half()
        device = accelerator.device
        reference, scaler = copy.deepcopy(model).to(device), torch.amp.GradScaler(device.type, init_scale=64)
        plain, optimizer = AdamW(reference.parameters(), eps=1e-3, fused=True), AdamW(model.parameters(), eps=1e-3)
        if has_hook:
            optimizer.register_step_post_hook(lambda *_: None)
        model, optimizer = accelerator.prepare(model, optimizer)
        for size in (1.0, 60000.0, 0.5):
            inputs = torch.ones(2, 3, dtype=torch.float16, device=device)
            accelerator.backward(model(inputs).sum() * size)
            optimizer.step()
            optimizer.zero_grad()
            assert optimizer.step_was_skipped == (size > 1)
            scaler.scale(reference(inputs).float().sum() * size).backward()
            scaler.step(plain)
            scaler.update()
            plain.zero_grad()
        torch.testing.assert_close(weights_of(model), weights_of(reference))
